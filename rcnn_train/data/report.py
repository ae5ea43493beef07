"""A data set's counts, size distributions and problems, as JSON and as text."""

from typing import Any

import numpy as np

from rcnn_runtime.boxes import compute_areas
from rcnn_runtime.system.formatting import format_count, format_list
from rcnn_runtime.system.redaction import escape_unprintable
from rcnn_runtime.system.tables import format_table
from rcnn_train.data.dataset import Dataset
from rcnn_train.data.problems import Problem
from rcnn_train.data.splits import DatasetSplits

JSON_VERSION = 1
MAX_LISTED_FILES = 10
_PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}


def summarize_dataset(splits: DatasetSplits) -> dict[str, Any]:
    """Return the JSON report. Skipped images and dropped boxes are counted only under `problems`."""
    dataset, problems = splits.all, splits.problems
    box_widths, box_heights = (dataset.boxes[:, 2:].astype(np.float64) - dataset.boxes[:, :2]).T
    size_categories = np.searchsorted([32**2, 96**2], compute_areas(dataset.boxes), "right")
    small_count, medium_count, large_count = np.bincount(size_categories, minlength=3).tolist()
    return {
        "version": JSON_VERSION,
        "format": splits.format,
        "model_labelled_by": splits.teacher,
        **_count_contents(dataset),
        "class_ids": dict(zip(dataset.class_names, dataset.class_ids, strict=True)),
        "splits": {name: _count_contents(splits.split(name)) for name in splits.split_indices},
        "background_images": int((dataset.box_counts == 0).sum()),
        "crowd_boxes": int(dataset.crowd.sum()),
        "difficult_boxes": int(dataset.difficult.sum()),
        "boxes_by_size": {"small": small_count, "medium": medium_count, "large": large_count},
        "spread": {
            "image_width": _compute_percentiles(dataset.sizes[:, 0]),
            "image_height": _compute_percentiles(dataset.sizes[:, 1]),
            "boxes_per_image": _compute_percentiles(dataset.box_counts),
            "box_width": _compute_percentiles(box_widths),
            "box_height": _compute_percentiles(box_heights),
            "box_height_over_width": _compute_percentiles(box_heights / box_widths),
        },
        "problems": [
            {"kind": kind.name.lower(), "text": kind.value, "count": counts.total(), "files": list(counts)}
            for kind in Problem
            if (counts := problems.locations.get(kind))
        ],
    }


def format_summary(summary: dict[str, Any]) -> str:
    """Return the result of `summarize_dataset` as text."""
    splits, class_counts = summary["splits"], summary["classes"]
    teacher = summary["model_labelled_by"]
    origin = f", model-labelled by {escape_unprintable(teacher)}" if teacher else ""
    used_classes = [name for name, count in class_counts.items() if count]
    columns = (splits if len(splits) > 1 else {}) | {"all": summary}
    count_rows = [["", "id", *columns]]
    for key in ("images", "boxes"):
        count_rows.append([key, "", *(f"{column[key]:,}" for column in columns.values())])
    for name in used_classes:
        cells = [f"{column['classes'][name]:,}" for column in columns.values()]
        count_rows.append([f"  {name}", str(summary["class_ids"][name]), *cells])
    percentile_rows = [["", "min", "5%", "median", "95%", "max"]] + [
        [name.replace("_", " "), *(f"{value:,.{2 if 'over' in name else 0}f}" for value in values.values())]
        for name, values in summary["spread"].items()
        if values
    ]
    size_template = "{small:,} small (under 32x32), {medium:,} medium, {large:,} large (96x96 or more)"
    lines = [
        f"{summary['format']}: {format_count(summary['images'], 'image')}, "
        f"{format_count(summary['boxes'], 'box')}, {format_count(len(class_counts), 'class')}{origin}",
        "",
        *format_table(count_rows, align_right=True),
        "",
        *format_table(percentile_rows, align_right=True),
        "",
        f"Boxes: {size_template.format(**summary['boxes_by_size'])}; "
        f"{format_count(summary['crowd_boxes'], 'crowd')}, {summary['difficult_boxes']:,} difficult",
        f"Images with no objects: {summary['background_images']:,}",
    ]
    if empty_classes := [name for name, count in class_counts.items() if not count]:
        lines.append(f"Classes with no boxes: {format_list(empty_classes)}")
    lines += ["", "Problems:" if summary["problems"] else "No problems found."]
    for problem in summary["problems"]:
        lines.append(f"  {problem['text']} ({problem['count']:,}):")
        lines += [f"    {escape_unprintable(file)}" for file in problem["files"][:MAX_LISTED_FILES]]
        if (omitted_count := len(problem["files"]) - MAX_LISTED_FILES) > 0:
            lines.append(f"    and {omitted_count:,} more; the JSON report lists them all")
    return "\n".join(lines)


def _count_contents(dataset: Dataset) -> dict[str, Any]:
    class_counts = dict(zip(dataset.class_names, dataset.class_counts.tolist(), strict=True))
    return {"images": len(dataset), "boxes": len(dataset.boxes), "classes": class_counts}


def _compute_percentiles(values: np.ndarray) -> dict[str, float]:
    if not len(values):
        return {}
    percentiles = np.percentile(values, list(_PERCENTILES.values())).round(2).tolist()
    return dict(zip(_PERCENTILES, percentiles, strict=True))
