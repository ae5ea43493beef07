"""Selects, aligns and merges the classes of data sets. Classes are matched by name, never by id."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, count
from typing import Any

import numpy as np

from rcnn_runtime.models.class_names import match_class_names
from rcnn_runtime.system.formatting import format_list
from rcnn_train.data.dataset import BOX_COLUMNS, IMAGE_COLUMNS, Dataset, compute_offsets
from rcnn_train.data.problems import DataError


def assign_unique_ids(preferred_ids: Sequence[int | None]) -> tuple[int, ...]:
    """Return `preferred_ids`, with an unused positive id in place of each None and each repetition."""
    reserved_ids = set(preferred_ids)
    unused_ids = (class_id for class_id in count(1) if class_id not in reserved_ids)
    assigned_ids: dict[int, None] = {}
    for class_id in preferred_ids:
        assigned_ids[next(unused_ids) if class_id is None or class_id in assigned_ids else class_id] = None
    return tuple(assigned_ids)


def with_classes(dataset: Dataset, names: Sequence[str], ids: Sequence[int] | None = None) -> Dataset:
    """Return `dataset` with exactly the classes `names`. Boxes of other classes are dropped; images stay.

    `ids` gives the id of each name. By default a class keeps its id, and a new class gets an unused one.
    """
    if ids is None:
        old_labels = match_class_names(names, dataset.class_names)
        ids = assign_unique_ids([dataset.class_ids[label] if label >= 0 else None for label in old_labels])
    labels = match_class_names(dataset.class_names, names)[dataset.labels]
    relabelled = replace(dataset, class_names=tuple(names), class_ids=tuple(ids), labels=labels)
    return relabelled.select_boxes(labels >= 0)


def align_classes(validation: Dataset, train: Dataset) -> Dataset:
    """Return `validation` with the classes of `train`. A box of any other class raises `DataError`."""
    is_unknown = match_class_names(validation.class_names, train.class_names) < 0
    if unknown_names := list(compress(validation.class_names, is_unknown & (validation.class_counts > 0))):
        raise DataError(
            f"the validation data has classes that the training data lacks: {format_list(unknown_names)}. "
            f"The training classes are {format_list(train.class_names)}"
        )
    return with_classes(validation, train.class_names, train.class_ids)


def merge(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate `datasets`, with the union of their classes. A class keeps the first id that it has."""
    names: list[str] = []
    ids: list[int] = []
    for dataset in datasets:
        is_new = match_class_names(dataset.class_names, names) < 0
        names += compress(dataset.class_names, is_new)
        ids += compress(dataset.class_ids, is_new)
    parts, video_count = [], 0
    for dataset in datasets:
        video_ids = np.where(dataset.video_ids < 0, -1, dataset.video_ids + video_count)
        parts.append(replace(with_classes(dataset, names, assign_unique_ids(ids)), video_ids=video_ids))
        video_count += int(dataset.video_ids.max(initial=-1)) + 1
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in IMAGE_COLUMNS + BOX_COLUMNS
    }
    box_counts = np.concatenate([part.box_counts for part in parts])
    return replace(parts[0], box_offsets=compute_offsets(box_counts), **columns)
