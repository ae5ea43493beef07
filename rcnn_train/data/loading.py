"""Detects a data set's format and reads it."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from rcnn_runtime.log import log
from rcnn_runtime.models.class_names import normalize_class_name
from rcnn_runtime.system.garbage_collection import pause_garbage_collection
from rcnn_runtime.system.output_paths import Output, check_outputs, find_earlier_outputs
from rcnn_train.data.collector import Collector
from rcnn_train.data.file_index import FileIndex
from rcnn_train.data.format_detection import (
    Format,
    check_supported,
    detect_directory_formats,
    detect_file_format,
    find_skipped_files,
)
from rcnn_train.data.parsing import record_reads
from rcnn_train.data.paths import make_absolute
from rcnn_train.data.problems import DataError, Problem
from rcnn_train.data.split_names import NO_SPLIT
from rcnn_train.data.splits import DatasetSplits


def open_data(
    path: str | Path,
    images: str | Path | None = None,
    *,
    decode: bool = False,
    warn: bool = True,
    exclude: Iterable[Path] = (),
) -> DatasetSplits:
    """Read a labelled data set: COCO, VOC, YOLO, CVAT, LabelMe, Label Studio, KITTI, MOT or CSV.

    Args:
        path: A directory or a label file.
        images: The image directory, if it is separate from the labels.
        decode: Decode every image to check it, not only those that look truncated.
        warn: Log the problems that are found.
        exclude: Existing files to leave out when a directory is listed.

    Returns:
        The data set: `all` has every usable image, and `split(name)` selects a split. A notebook displays it
        as a table of the boxes in each class and split.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if images is not None and not Path(images).is_dir():
        raise DataError(f"the images option must be a directory, but is {images}")
    image_directory = None if images is None else make_absolute(Path(images))
    file_index = FileIndex(make_absolute(path if path.is_dir() else path.parent), image_directory, exclude)
    matches = detect_directory_formats(file_index) if path.is_dir() else [detect_file_format(path)]
    label_format, files = matches[0]

    collector = Collector(file_index)
    problems = collector.problems
    _read_labels(matches, collector, is_directory=path.is_dir())
    dataset, splits = collector.build_dataset(decode)
    _report_rejected_split_names(collector, dataset.class_names)
    splits = _normalize_splits(splits)
    for index in np.flatnonzero(np.bincount(np.concatenate(list(splits.values()))) > 1):
        problems.add(Problem.LEAK, dataset.get_path(int(index)))
    for index in splits.get(NO_SPLIT, ()) if "train" in splits else ():
        problems.add(Problem.UNSPLIT, dataset.get_path(index))
    if warn:
        for line in problems.format_lines():
            log.warning("%s: %s", path, line)
    label_files = tuple(dict.fromkeys([*files, *collector.list_label_files()]))
    return DatasetSplits(path, label_format.name, dataset, splits, problems, label_files, collector.teacher)


def open_data_for_outputs(
    path: Path,
    images: Path | None,
    outputs: Sequence[Output],
    other_inputs: Iterable[str | os.PathLike[str] | None] = (),
    **options: bool,
) -> DatasetSplits:
    """Call `open_data` with `options`, excluding earlier `outputs`, and check that they replace no input."""
    splits = open_data(path, images, exclude=find_earlier_outputs(outputs), **options)
    check_outputs(outputs, chain(other_inputs, splits.iterate_files()))
    return splits


def _read_labels(matches: list[tuple[Format, list[Path]]], collector: Collector, is_directory: bool) -> None:
    """Read the first of `matches`, and report the other formats and the label files that are not read."""
    (label_format, files), problems = matches[0], collector.problems
    with pause_garbage_collection(), record_reads() as read_log:
        try:
            label_format.read(files, collector)
        except DataError:
            check_supported(files)
            raise
    for file, encoding in read_log.code_pages.items():
        problems.add(Problem.CODE_PAGE, f"{file} ({encoding})")
    handled_files = read_log.paths | collector.reported_files
    for other, other_files in matches[1:]:
        # The text files of these formats resemble those of YOLO without a config.
        if other.name == "YOLO" and label_format.name in ("YOLO", "Darknet", "MOT", "KITTI"):
            continue
        unread_files = (file for file in other_files if file not in handled_files)
        if example := next(filter(other.matches_file, unread_files), None):
            problems.add(Problem.OTHER_FORMAT, f"{other.name} in {example}")
            handled_files.update(other_files)
    for description in find_skipped_files(collector.file_index, handled_files) if is_directory else ():
        problems.add(Problem.SKIPPED_FILE, description)


def _report_rejected_split_names(collector: Collector, class_names: Sequence[str]) -> None:
    """Report the names that may have been meant to hold images out, unless they are those of classes."""
    class_keys = set(map(normalize_class_name, class_names))
    for path, split in collector.file_index.rejected_split_names.items():
        if split in ("val", "test") and normalize_class_name(path.stem) not in class_keys:
            collector.problems.add(Problem.NOT_A_SPLIT, path)


def _normalize_splits(splits: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reduce overlapping splits, such as `trainval` or a file of all labels, to the non-empty usual ones."""
    empty = np.zeros(0, np.int64)
    if "trainval" in splits:
        splits.setdefault("train", np.setdiff1d(splits["trainval"], splits.get("val", empty)))
        splits.setdefault("val", np.setdiff1d(splits["trainval"], splits["train"]))
    named = {name: splits.get(name, empty) for name in ("train", "val", "test")}
    remainder = np.setdiff1d(np.concatenate(list(splits.values())), np.concatenate(list(named.values())))
    return {name: indices for name, indices in (named | {NO_SPLIT: remainder}).items() if len(indices)}
