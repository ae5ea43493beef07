"""Checks a data set and writes its report: the function behind `rcnn data`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rcnn_runtime.media.image_writer import save_image
from rcnn_runtime.system.json_report import write_report
from rcnn_runtime.system.output_kinds import DATA_REPORT, IMAGE_GRID
from rcnn_train.data.classes import merge
from rcnn_train.data.combining import merge_sources, split_sources
from rcnn_train.data.image_grid import check_image_grid_suffix, draw_image_grid
from rcnn_train.data.loading import open_data_for_outputs
from rcnn_train.data.problems import DataError, Problem
from rcnn_train.data.report import summarize_dataset
from rcnn_train.data.split_checks import has_objects_to_score, report_duplicates, report_untrainable_classes
from rcnn_train.data.splits import DatasetSplits


class InspectionResult(NamedTuple):
    """The result of `inspect_data`."""

    summary: dict[str, Any]
    """The JSON report."""
    seeded_split_sizes: tuple[int, int] | None
    """The training and validation image counts, if training would have to split the data itself."""


def inspect_data(
    data: Sequence[Path],
    *,
    images: Path | None = None,
    json_path: Path | None = None,
    sheet: Path | None = None,
    examples: int = 16,
    quick: bool = False,
) -> InspectionResult:
    """Count the images, boxes and problems of one or more data sets, as if they were one.

    Args:
        data: Directories or label files.
        images: The image directory, if it is separate from the labels.
        json_path: A file for the JSON report.
        sheet: A .jpg or .png file for a grid of labelled example images.
        examples: The number of images in that grid.
        quick: Decode only the images that look truncated, and do not look for duplicates across splits.
    """
    if sheet:
        check_image_grid_suffix(sheet, "sheet")
    outputs = [(json_path, DATA_REPORT), (sheet, IMAGE_GRID)]
    sources = [open_data_for_outputs(path, images, outputs, decode=not quick, warn=False) for path in data]
    splits = merge_sources(sources)
    seeded_split_sizes = _check_training(sources, splits, find_duplicates=not quick)
    summary = summarize_dataset(splits)
    write_report(summary, json_path, DATA_REPORT)
    if sheet:
        save_image(draw_image_grid(splits.all, examples), sheet, IMAGE_GRID)
    return InspectionResult(summary, seeded_split_sizes)


def _check_training(
    sources: Sequence[DatasetSplits], merged: DatasetSplits, *, find_duplicates: bool
) -> tuple[int, int] | None:
    """Add the problems that training would have to `merged`. Returns `seeded_split_sizes`."""
    problems, location = merged.problems, ", ".join(str(source.path) for source in sources)
    try:
        train, val, roles, _ = split_sources(sources)
    except DataError as error:
        problems.add(Problem.NO_VALIDATION_BOXES, f"{location}: {error}")
        return None
    report_untrainable_classes(train, merged.all, problems)
    if train.crowd.all():
        problems.add(Problem.NO_TRAINING_BOXES, location)
    elif not has_objects_to_score(val, train):
        problems.add(Problem.NO_VALIDATION_BOXES, location)
    if find_duplicates:
        splits = {"train": train, "val": val}
        if not any(source.has_val_split for source in sources):  # The automatic split has compared them.
            splits = {"train": merge([train, val])}
        if any("test" in source.split_indices and len(source.split_indices) > 1 for source in sources):
            splits["test"] = merged.split("test")
        report_duplicates(splits, problems)
    return (len(train), len(val)) if roles else None
