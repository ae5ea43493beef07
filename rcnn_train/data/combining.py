"""Uses several opened data sets as one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from rcnn_train.data.classes import merge, with_classes
from rcnn_train.data.dataset import Dataset, compute_offsets
from rcnn_train.data.problems import DataError, Problems
from rcnn_train.data.seeded_split import split_train_val
from rcnn_train.data.splits import DatasetSplits

TRAIN_ROLE, VAL_ROLE, UNUSED_ROLE = "t", "v", "-"


class TrainingData(NamedTuple):
    """The images of a training run."""

    train: Dataset
    val: Dataset
    roles: str = ""
    """One character for each image that was split automatically: "t", "v", or "-" if it is in neither."""
    unused: Dataset | None = None
    """The video frames between `train` and `val`, which are near-duplicates of both."""


def split_sources(sources: Sequence[DatasetSplits], roles: str | None = None) -> TrainingData:
    """Return the training and validation images of `sources`, with the union of their classes.

    Those without a validation split are split as one, because they may have near-duplicates of each other.
    `roles` repeats the split of an earlier result.
    """
    pairs = [source.train_val() for source in sources if source.has_val_split]
    unused = None
    if undivided := [source.training() for source in sources if not source.has_val_split]:
        pool = drop_repeated_images(merge(undivided))
        if roles is None:
            train, val = split_train_val(pool)
            is_train, is_val = np.isin(pool.paths, train.paths), np.isin(pool.paths, val.paths)
            roles = "".join(np.select([is_train, is_val], [TRAIN_ROLE, VAL_ROLE], UNUSED_ROLE))
        elif len(pool) != len(roles):
            raise DataError(f"the data has changed: it had {len(roles):,} images to split, now {len(pool):,}")
        role_array = np.array(list(roles))
        pairs.append(
            (pool.select_images(role_array == TRAIN_ROLE), pool.select_images(role_array == VAL_ROLE))
        )
        unused = pool.select_images(role_array == UNUSED_ROLE)
    classes = merge([source.all.select_images(slice(0)) for source in sources])
    train, val = (
        with_classes(merge(parts), classes.class_names, classes.class_ids)
        for parts in zip(*pairs, strict=True)
    )
    return TrainingData(train, val, roles or "", unused)


def select_split(sources: Sequence[DatasetSplits], name: str | None) -> tuple[Dataset, str]:
    """Return the split `name` of all `sources`, or with None the default split of each, and its name."""
    names = [name or source.default_split for source in sources]
    if (
        name in ("train", "val")
        and len(sources) > 1
        and not any("val" in source.split_indices for source in sources)
    ):
        data = split_sources(sources)  # As training splits them.
        return data.val if name == "val" else data.train, name
    dataset = merge([source.split(split) for source, split in zip(sources, names, strict=True)])
    return drop_repeated_images(dataset), ", ".join(dict.fromkeys(names))


def select_val_by_name(sources: Sequence[DatasetSplits]) -> Dataset:
    """Return the validation images of a model of the first release, which split images by file name alone."""
    parts = [
        source.split("val")
        if "val" in source.split_indices
        else split_train_val(source.training(), by_content=False)[1]
        for source in sources
    ]
    return drop_repeated_images(merge(parts))


def drop_repeated_images(dataset: Dataset) -> Dataset:
    """Return `dataset` with only the first of the images that have the same path and the same boxes."""
    if len(np.unique(dataset.paths)) == len(dataset):
        return dataset
    first_indices: dict[object, int] = {}
    for index, sample in enumerate(dataset):
        first_indices.setdefault((sample.path, sample.boxes.tobytes(), sample.labels.tobytes()), index)
    return dataset.select_images(list(first_indices.values()))


def merge_sources(sources: Sequence[DatasetSplits]) -> DatasetSplits:
    """Return the concatenation of `sources`, in which splits of the same name are joined."""
    offsets = compute_offsets([len(source.all) for source in sources])
    split_indices, problems = defaultdict(list), Problems()
    for source, offset in zip(sources, offsets, strict=False):
        for name, indices in source.split_indices.items():
            split_indices[name].append(indices + offset)
        for kind, counts in source.problems.locations.items():
            problems.locations.setdefault(kind, Counter()).update(counts)
    return DatasetSplits(
        path=sources[0].path,
        format=", ".join(dict.fromkeys(source.format for source in sources)),
        all=merge([source.all for source in sources]),
        split_indices={name: np.concatenate(parts) for name, parts in split_indices.items()},
        problems=problems,
        label_files=tuple(chain.from_iterable(source.label_files for source in sources)),
        teacher=", ".join(dict.fromkeys(source.teacher for source in sources if source.teacher)) or None,
    )
