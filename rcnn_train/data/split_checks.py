"""Finds what makes a training run or its scores misleading, although every label is valid."""

from collections.abc import Mapping
from itertools import combinations, compress

import numpy as np

from rcnn_train.data.dataset import Dataset
from rcnn_train.data.problems import Problem, Problems
from rcnn_train.data.similarity import compute_descriptors, find_duplicates
from rcnn_train.data.thumbnails import load_thumbnails


def report_duplicates(splits: Mapping[str, Dataset], problems: Problems) -> None:
    """Add to `problems` each image that has a duplicate at another path in an earlier one of `splits`."""
    if len(splits) < 2:
        return
    descriptors = {name: compute_descriptors(load_thumbnails(dataset)) for name, dataset in splits.items()}
    for (first_name, first), (second_name, second) in combinations(splits.items(), 2):
        matches = find_duplicates(descriptors[second_name], descriptors[first_name])
        for index in np.flatnonzero((matches >= 0) & ~np.isin(second.paths, first.paths)).tolist():
            paths = second.get_path(index), first.get_path(matches[index])
            problems.add(Problem.DUPLICATE, f"{paths[0]} ({second_name}) and {paths[1]} ({first_name})")


def find_trainable_classes(train: Dataset) -> np.ndarray:
    """Return the (K,) mask of the classes that have a box to learn from. A crowd is not one."""
    return np.bincount(train.labels[~train.crowd], minlength=len(train.class_names)) > 0


def has_objects_to_score(val: Dataset, train: Dataset) -> bool:
    """Whether `val` has an object to score of a class that can be learnt from `train`, with equal classes."""
    return bool(find_trainable_classes(train)[val.labels[~(val.crowd | val.difficult)]].any())


def report_untrainable_classes(train: Dataset, labelled: Dataset, problems: Problems) -> None:
    """Add to `problems` each class with a box in `labelled` but none to learn from in `train`."""
    trainable_names = set(compress(train.class_names, find_trainable_classes(train)))
    crowd_counts = dict(zip(train.class_names, train.class_counts.tolist(), strict=True))
    for name in compress(labelled.class_names, labelled.class_counts):
        if name not in trainable_names:
            reason = "only crowds" if crowd_counts.get(name) else "only in other splits"
            problems.add(Problem.UNTRAINABLE_CLASS, f"{name} ({reason})")
