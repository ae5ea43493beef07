"""Labelled images in the formats that labelling tools write. Nothing here imports torch."""

from rcnn_train.data.classes import align_classes, merge, with_classes
from rcnn_train.data.dataset import Dataset, Sample
from rcnn_train.data.loading import open_data
from rcnn_train.data.problems import DataError, NoLabelsError
from rcnn_train.data.seeded_split import split_train_val
from rcnn_train.data.splits import DatasetSplits

__all__ = [
    "DataError",
    "Dataset",
    "DatasetSplits",
    "NoLabelsError",
    "Sample",
    "align_classes",
    "merge",
    "open_data",
    "split_train_val",
    "with_classes",
]
