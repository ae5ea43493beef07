"""Matches detections to ground-truth (gt) boxes. D is the number of detections, and K of classes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.detections import Detections
from rcnn_runtime.models.class_names import match_class_names
from rcnn_train.data import Dataset

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1


class DetectionTable(NamedTuple):
    """The detections of a whole data set, sorted by image and then by descending score."""

    image_indices: np.ndarray
    """(D,) int64."""
    boxes: np.ndarray
    """(D, 4) float64 xyxy."""
    scores: np.ndarray
    """(D,) float64."""
    labels: np.ndarray
    """(D,) int64 indices into the data set's class names."""

    @classmethod
    def from_detections(cls, results: Sequence[Detections], class_names: Sequence[str]) -> "DetectionTable":
        """Concatenate one `Detections` for each image. Classes that are not in `class_names` are dropped."""
        detected_names = np.concatenate([result.class_name for result in results])
        unique_names, name_indices = np.unique(detected_names, return_inverse=True)
        table = cls(
            np.repeat(np.arange(len(results)), [len(result) for result in results]),
            np.concatenate([result.xyxy for result in results]).astype(np.float64),
            np.concatenate([result.confidence for result in results]).astype(np.float64),
            match_class_names(unique_names.tolist(), class_names)[name_indices],
        )
        table = table.select_rows(table.labels >= 0)
        return table.select_rows(np.lexsort((-table.scores, table.image_indices)))

    def select_rows(self, rows: np.ndarray | slice) -> "DetectionTable":
        """Return the detections that `rows`, a mask, indices or a slice, selects."""
        return DetectionTable(*(column[rows] for column in self))


def iterate_image_rows(dataset: Dataset, detections: DetectionTable) -> Iterator[tuple[slice, slice]]:
    """Yield the rows of the detections and of the ground truth, for each image that has both."""
    offsets = np.searchsorted(detections.image_indices, np.arange(len(dataset) + 1))
    for index in np.flatnonzero((np.diff(offsets) > 0) & (dataset.box_counts > 0)):
        yield slice(*offsets[index : index + 2]), slice(*dataset.box_offsets[index : index + 2])


def match_voc_detections(dataset: Dataset, detections: DetectionTable, min_iou: float) -> np.ndarray:
    """Return (D,) `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED`, by the VOC devkit's rules.

    A detection matches the box of its class with the highest IoU, if that is at least `min_iou`. A second
    match of a box is a false positive, and any match of a difficult object is ignored. VOC has no crowds:
    a false positive inside one is ignored, as in COCO.
    """
    outcomes = np.full(len(detections.scores), FALSE_POSITIVE, np.int8)
    inclusive = np.array([0.0, 0, 1, 1])  # The devkit counts a box's last row and column of pixels.
    for rows, gt_rows in iterate_image_rows(dataset, detections):
        is_crowd, image_outcomes = dataset.crowd[gt_rows], outcomes[rows]
        iou = compute_iou(detections.boxes[rows] + inclusive, dataset.boxes[gt_rows] + inclusive, is_crowd)
        iou *= detections.labels[rows, None] == dataset.labels[gt_rows]
        image_outcomes[(iou[:, is_crowd] >= min_iou).any(axis=1)] = IGNORED
        iou[:, is_crowd] = 0
        matched = np.flatnonzero(iou.max(axis=1) >= min_iou)
        gt_indices = iou.argmax(axis=1)[matched]
        _, first_matches = np.unique(gt_indices, return_index=True)
        image_outcomes[matched[first_matches]] = TRUE_POSITIVE
        image_outcomes[matched[dataset.difficult[gt_rows][gt_indices]]] = IGNORED
    return outcomes


def compute_confusion_matrix(dataset: Dataset, detections: DetectionTable, min_iou: float) -> np.ndarray:
    """Return (K + 1, K + 1) counts: the true class in rows, the detected in columns, and background last."""
    background = len(dataset.class_names)
    is_required = ~(dataset.crowd | dataset.difficult)
    detected_labels = np.full(len(dataset.labels), background)
    is_matched = np.zeros(len(detections.labels), bool)
    for rows, gt_rows in iterate_image_rows(dataset, detections):
        gt_boxes = dataset.boxes[gt_rows].astype(np.float64)
        iou = compute_iou(detections.boxes[rows], gt_boxes, dataset.crowd[gt_rows])
        overlaps, required = iou >= min_iou, is_required[gt_rows]
        same_class = overlaps & (detections.labels[rows, None] == dataset.labels[gt_rows])
        # The correct class is matched first, so that a wrong one counts only where the correct one is absent.
        for allowed in (same_class & required, same_class & ~required, overlaps & required):
            for row in np.flatnonzero(allowed.any(axis=1) & ~is_matched[rows]):
                available = allowed[row] & ((detected_labels[gt_rows] == background) | ~required)
                if available.any():
                    detected_labels[gt_rows][np.argmax(iou[row] * available)] = detections.labels[rows][row]
                    is_matched[rows][row] = True
    matrix = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(matrix, (dataset.labels[is_required], detected_labels[is_required]), 1)
    np.add.at(matrix[background], detections.labels[~is_matched], 1)
    return matrix
