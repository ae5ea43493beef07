"""Detects the label formats of a directory or file, and finds the label files that were not read."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rcnn_train.data.collector import Collector
from rcnn_train.data.file_index import FileIndex
from rcnn_train.data.formats import (
    coco,
    csv_table,
    cvat,
    kitti,
    label_studio,
    labelme,
    mot,
    unsupported,
    voc,
    yolo,
)
from rcnn_train.data.parsing import read_head
from rcnn_train.data.paths import make_absolute
from rcnn_train.data.problems import DataError, NoLabelsError

FORMAT_NAMES = "COCO, Pascal VOC, YOLO, CVAT, LabelMe, Label Studio, KITTI, MOT, CSV"
_SAMPLE_SIZE = 20
"""The number of files in each directory that are tested where testing all would be slow."""

_LABEL_FILE_STEM = re.compile(
    r"(?=.*[a-z])([\W_\d]|instances|annotations?|labels?|coco|train|val(id(ation)?)?|test)+", re.IGNORECASE
)
_LABEL_KEYWORD = re.compile(
    r'bbox|bndbox|x_?min|"(points|shapes|annotations)"|<annotation|\bwidth\W{1,3}height\W*\n'
)
_YOLO_ROW = r"(?m)^[ \t]*\d+(\.0+)?([ \t,;]+[-+.,\de]+){4}"
_KITTI_ROW = r'(?m)^[ \t"]*[^\s\d#.+-][^\n:]{0,80}?([ \t,;"]+[-+]?\.?\d[-+.\de]*){14}'
_LABEL_STUDIO_KEY = r'"(from_name|original_width|was_cancelled|lead_time|total_annotations)"\s*:'
# "categories" alone matches only if it may fill the head: Label Studio's YOLO export has that key too.
_COCO_KEY = r'(?s)\A(?!\s*\[).*?("(images|annotations)"\s*:\s*\[|"categories".{32768})'


class Format(NamedTuple):
    """A label format: how to detect it, and its reader."""

    name: str
    suffixes: tuple[str, ...]
    signature: str
    """A regular expression that occurs near the start of a file of this format."""
    read: Callable[[list[Path], Collector], None]
    per_image: bool = False
    """Whether each image has a label file. One match then selects every file with the suffix."""

    def matches_file(self, path: Path) -> bool:
        """Whether the start of `path` has this format's signature."""
        return bool(re.search(self.signature, read_head(path), re.IGNORECASE))


_LABEL_STUDIO = Format("Label Studio", (".json",), _LABEL_STUDIO_KEY, label_studio.read_label_studio)
_COCO = Format("COCO", (".json",), _COCO_KEY, coco.read_coco)
_MOT = Format("MOT", (".txt", ".csv", ".tsv"), r'(?m)^[ \t"]*\d+([ \t,;"]+[-+.\de]+){5}', mot.read_mot)
_KITTI = Format("KITTI", (".txt",), _KITTI_ROW, kitti.read_kitti, per_image=True)
_PLAIN_YOLO = Format("YOLO", (".txt",), _YOLO_ROW, yolo.read_without_config, per_image=True)

# If a directory has several formats, the first in this list is read.
FORMATS = (
    Format("YOLO", (".yaml", ".yml"), r"(?m)^[ {\"']*names[\"' ]*:|^nc *:", yolo.read_ultralytics),
    Format("Darknet", (".data",), r"(?m)^[ \t]*(train|valid|names) *=", yolo.read_darknet),
    _COCO,
    Format("CVAT", (".xml",), r"<annotations[\s>]", cvat.read_cvat),
    Format("Pascal VOC", (".xml",), r"<(\w+:)?annotation[\s>]", voc.read_voc, per_image=True),
    Format("LabelMe", (".json",), r'"shapes"\s*:\s*\[|"imagePath"', labelme.read_labelme, per_image=True),
    Format("CSV", (".csv", ".tsv"), r"x[ _-]?min|\bx1\b", csv_table.read_csv),
    _LABEL_STUDIO,
    _MOT,
    _KITTI,
    _PLAIN_YOLO,
)


def detect_directory_formats(file_index: FileIndex) -> list[tuple[Format, list[Path]]]:
    """Return each format that is present, with its label files."""
    matches = [(each, files) for each in FORMATS if (files := _select_files(each, file_index))]
    if not matches and yolo.has_yolo_layout(file_index):
        matches.append((_PLAIN_YOLO, file_index.list_files(".txt")))
    if not matches:
        check_supported(file_index.list_files(*unsupported.SUFFIXES))
        raise NoLabelsError(
            f"{file_index.root} has no labels in a known format ({FORMAT_NAMES})"
            + (_explain_missing_labels(file_index) or "; `rcnn label` can label images for you")
        )
    return matches


def detect_file_format(path: Path) -> tuple[Format, list[Path]]:
    """Return the format of the label file `path`, and its absolute path in a list."""
    suffix = path.suffix.lower()
    if path.is_file() and _is_mot_file(path):
        return _MOT, [make_absolute(path)]
    candidates = [each for each in FORMATS if suffix in each.suffixes and each not in (_MOT, _PLAIN_YOLO)]
    matches = [each for each in candidates if path.is_file() and _has_format(each, path)]
    if not matches and (not candidates or suffix == ".txt" or not path.is_file()):
        check_supported([path])
        hint = "unpack it first" if suffix in (".zip", ".tar", ".gz") else "give the data set's directory"
        raise NoLabelsError(f"{path} is not a .json, .xml, .yaml, .data, .csv or gt.txt label file; {hint}")
    return (matches or candidates)[0], [make_absolute(path)]


def check_supported(files: Iterable[Path]) -> None:
    """Raise `NoLabelsError` with the format's name if a sample of `files` has one without a reader."""
    for directory_files in _group_by_directory(files):
        for file in _sample_files(directory_files):
            if name := unsupported.identify_unsupported_format(file):
                raise NoLabelsError(
                    f"{file} has a format that is not supported: {name}. Convert it to one of {FORMAT_NAMES}"
                )


def find_skipped_files(file_index: FileIndex, handled_files: Collection[Path]) -> Iterator[str]:
    """Yield a description of each file that looks like labels and is not in `handled_files`."""
    suffixes = {*unsupported.SUFFIXES, *(suffix for each in FORMATS for suffix in each.suffixes)}
    for file in file_index.list_files(*sorted(suffixes)):
        if file in handled_files:
            continue
        if name := unsupported.identify_unsupported_format(file):
            yield f"{file} ({name})"
        elif any(file.suffix.lower() in each.suffixes and each.matches_file(file) for each in FORMATS[:-3]):
            yield str(file)
        elif file.suffix.lower() == ".txt":
            if _PLAIN_YOLO.matches_file(file) or _KITTI.matches_file(file):
                yield str(file)
        elif _LABEL_KEYWORD.search(read_head(file)):
            yield str(file)


def _has_format(candidate: Format, path: Path) -> bool:
    """A Label Studio task has an "annotations" list too, so it is excluded from COCO."""
    return candidate.matches_file(path) and not (
        candidate is _COCO and _LABEL_STUDIO.matches_file(path) and '"file_name"' not in read_head(path)
    )


def _is_mot_file(path: Path) -> bool:
    """The name decides, because MOT's detections and tracking results have the rows of its ground truth."""
    if path.stem.lower() != "gt" or path.suffix.lower() not in _MOT.suffixes:
        return False
    return path.parent.name.lower() == "gt" or _MOT.matches_file(path)


def _select_files(candidate: Format, file_index: FileIndex) -> list[Path]:
    files = file_index.list_files(*candidate.suffixes)
    if candidate is _MOT:
        return list(filter(_is_mot_file, files))
    if candidate is _KITTI:
        groups = _group_by_directory(files)
        return [
            file for group in groups if any(map(_KITTI.matches_file, _sample_files(group))) for file in group
        ]
    if candidate.per_image:
        return files if any(map(candidate.matches_file, files)) else []
    label_files = {file for file in files if _has_format(candidate, file)}
    if label_files and candidate.name != "YOLO":  # Select by name too, so that a corrupt file is an error.
        rivals = [each for each in (_COCO, _LABEL_STUDIO) if each.suffixes == candidate.suffixes]
        named_files = (file for file in files if _LABEL_FILE_STEM.fullmatch(file.stem))
        label_files.update(
            file for file in named_files if not any(_has_format(each, file) for each in rivals)
        )
    return [file for file in files if file in label_files]


def _group_by_directory(files: Iterable[Path]) -> Iterable[list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.parts[:-1]].append(file)
    return groups.values()


def _sample_files(files: list[Path]) -> Iterator[Path]:
    return islice((file for file in files if file.is_file() and file.stat().st_size > 4), _SAMPLE_SIZE)


def _explain_missing_labels(file_index: FileIndex) -> str:
    """Return the error from reading the first file with a label file's suffix, or an empty string."""
    for file in file_index.list_files(".json", ".xml", ".csv", ".yaml")[:1]:
        candidate, files = detect_file_format(file)
        try:
            candidate.read(files, Collector(file_index))
        except DataError as error:
            return f": {error}"
    return ""
