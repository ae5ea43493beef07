"""Turns videos and images into a model-labelled COCO data set."""

from rcnn_train.labelling.pipeline import label_footage

__all__ = ["label_footage"]
