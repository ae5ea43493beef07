"""Finds the labels that a model's confident detections suggest are missing or have the wrong class."""

from typing import NamedTuple

import numpy as np

from rcnn_runtime.boxes import compute_iou
from rcnn_train.data import Dataset
from rcnn_train.evaluation.error_types import FOREGROUND_IOU
from rcnn_train.evaluation.matching import DetectionTable

MIN_SCORE = 0.5
UNREPORTED_SCORE = 0.05
"""The highest score that a model with the usual `box_score_thresh` leaves out."""
MAX_UNLABELLED_IOU = 0.3
"""A detection that overlaps a label by more is taken for that object, not for an unlabelled one."""


class LabelError(NamedTuple):
    """A likely error in the labels of one image."""

    likelihood: float
    """From 0 to 1. It orders the errors, and is not a calibrated probability."""
    image_index: int
    box: tuple[float, ...]
    """xyxy of the contradicted label or, where a label is missing, of the detection."""
    labelled_class: str | None
    """None if the object has no label."""
    detected_class: str
    score: float


def find_label_errors(
    dataset: Dataset, detections: DetectionTable, is_matched: np.ndarray
) -> list[LabelError]:
    """Return the likely label errors, the likeliest first.

    Args:
        dataset: The labels.
        detections: All D detections.
        is_matched: (D,) mask of those that a label of their class accounts for.
    """
    errors = []
    is_suspect = ~is_matched & (detections.scores >= MIN_SCORE)
    offsets = np.searchsorted(detections.image_indices, np.arange(len(dataset) + 1))
    for index in np.unique(detections.image_indices[is_suspect]).tolist():
        rows = slice(*offsets[index : index + 2])
        errors += _find_in_image(dataset, index, detections.select_rows(rows), is_suspect[rows])
    return sorted(errors, key=lambda error: -error.likelihood)


def _find_in_image(
    dataset: Dataset, index: int, detections: DetectionTable, is_suspect: np.ndarray
) -> list[LabelError]:
    sample, names, (_, boxes, scores, labels) = dataset[index], dataset.class_names, detections
    iou = compute_iou(boxes, sample.boxes.astype(np.float64), sample.crowd)
    # The score that the model gives each label's own class counts against a contradiction.
    agrees = (iou >= FOREGROUND_IOU) & (labels[:, None] == sample.labels)
    own_scores = (agrees * scores[:, None]).max(axis=0)
    rows = np.flatnonzero(is_suspect)
    # Of several detections of one object, the first has the highest score.
    is_repeated = np.tril(compute_iou(boxes[rows], boxes[rows]) >= FOREGROUND_IOU, -1).any(axis=1)
    errors, reported_columns = [], set()
    for row in rows[~is_repeated].tolist():
        score, overlap, name = float(scores[row]), float(iou[row].max(initial=0)), names[labels[row]]
        if overlap <= MAX_UNLABELLED_IOU:
            errors.append(
                LabelError(score * (1 - overlap), index, tuple(boxes[row].tolist()), None, name, score)
            )
            continue
        object_iou = iou[row] * ~sample.crowd
        column = int(object_iou.argmax())
        own_score = max(float(own_scores[column]), UNREPORTED_SCORE)
        is_contradicted = (
            object_iou[column] >= FOREGROUND_IOU
            and sample.labels[column] != labels[row]
            and score > own_score
        )
        if is_contradicted and column not in reported_columns:
            reported_columns.add(column)
            box = tuple(sample.boxes[column].tolist())
            # The label shows that an object is there, so only the choice between two classes is in doubt.
            likelihood = score / (score + own_score)
            errors.append(LabelError(likelihood, index, box, names[sample.labels[column]], name, score))
    return errors
