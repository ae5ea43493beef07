"""Classifies errors and measures what each type costs, as TIDE defines it (Bolya et al., ECCV 2020).

D is the number of detections, B of ground-truth (gt) boxes and K of classes.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rcnn_runtime.boxes import compute_iou
from rcnn_train.data import Dataset
from rcnn_train.evaluation.matching import DetectionTable, iterate_image_rows
from rcnn_train.evaluation.results import CURVE_RECALLS

FOREGROUND_IOU, BACKGROUND_IOU = 0.5, 0.1


class Outcome(IntEnum):
    """What a detection, or for `MISSED` an object, turned out to be. The names are the JSON report's keys."""

    WRONG_CLASS = 0
    POOR_LOCALIZATION = 1
    CLASS_AND_LOCALIZATION = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISSED = 5
    CORRECT = 6

    @property
    def title(self) -> str:
        """The name for display."""
        return self.name.lower().replace("_", " ")


ERROR_TYPES = tuple(Outcome)[:-1]


class Matches(NamedTuple):
    """The outcome of each detection at IoU 0.5."""

    outcomes: np.ndarray
    """(D,) values of `Outcome`."""
    gt_rows: np.ndarray
    """(D,) the box that a correct, misclassified or poorly localized detection aims at; else -1."""
    is_ignored: np.ndarray
    """(D,) bool: unmatched, but on a crowd or difficult object, so it is no false positive."""


def match_detections(dataset: Dataset, detections: DetectionTable) -> Matches:
    """Match `detections` greedily by score, as COCO does, and classify the unmatched ones."""
    count = len(detections.scores)
    matches = Matches(np.full(count, Outcome.BACKGROUND, np.int8), np.full(count, -1), np.zeros(count, bool))
    is_required = ~(dataset.crowd | dataset.difficult)
    for rows, gt_rows in iterate_image_rows(dataset, detections):
        is_crowd, required = dataset.crowd[gt_rows], is_required[gt_rows]
        # Rounded as for COCO's AP, so that an IoU exactly at a threshold matches in both.
        gt_boxes = dataset.boxes[gt_rows].astype(np.float64).round(3)
        iou = compute_iou(detections.boxes[rows].round(3), gt_boxes, is_crowd)
        same_iou = iou * (detections.labels[rows, None] == dataset.labels[gt_rows])
        other_iou = (iou - same_iou) * required
        matched = _match_greedily(same_iou * required, is_crowd)
        if not required.all():
            unmatched_iou = same_iou * ~required * (matched < 0)[:, None]
            matches.is_ignored[rows] = _match_greedily(unmatched_iou, is_crowd) >= 0
            same_iou *= required
        best_same, best_other = same_iou.max(axis=1), other_iou.max(axis=1)
        conditions = {  # The first that holds decides.
            Outcome.CORRECT: matched >= 0,
            Outcome.POOR_LOCALIZATION: (best_same >= BACKGROUND_IOU) & (best_same <= FOREGROUND_IOU),
            Outcome.WRONG_CLASS: best_other >= FOREGROUND_IOU,
            Outcome.DUPLICATE: best_same >= FOREGROUND_IOU,
            Outcome.CLASS_AND_LOCALIZATION: best_other > BACKGROUND_IOU,
        }
        masks, targets = list(conditions.values()), [matched, same_iou.argmax(1), other_iou.argmax(1)]
        matches.outcomes[rows] = np.select(masks, list(conditions), Outcome.BACKGROUND)
        matches.gt_rows[rows] = np.select(masks[:3], [gt_rows.start + target for target in targets], -1)
    return matches


def _match_greedily(iou: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """Return each row's best unused column of at least `FOREGROUND_IOU`, or -1. A crowd is never used up."""
    matched, is_available = np.full(len(iou), -1), np.ones(iou.shape[1], bool)
    for row in np.flatnonzero(iou.max(axis=1) >= FOREGROUND_IOU).tolist():
        available_iou = iou[row] * is_available
        if available_iou[column := available_iou.argmax()] >= FOREGROUND_IOU:
            matched[row], is_available[column] = column, is_crowd[column]
    return matched


def find_missed_objects(dataset: Dataset, gt_rows: np.ndarray) -> np.ndarray:
    """Return a (B,) mask of the required objects at which no entry of `gt_rows` aims."""
    is_missed = ~(dataset.crowd | dataset.difficult)
    is_missed[gt_rows[gt_rows >= 0]] = False
    return is_missed


def compute_error_costs(
    dataset: Dataset, detections: DetectionTable, matches: Matches
) -> tuple[float, dict[Outcome, float]]:
    """Return AP at IoU 0.5, and for each error type the AP gained if only that type were corrected.

    A misclassified or poorly localized detection becomes correct if it has the highest score among those that
    aim at an unmatched object. Any other error is removed, and a missed object leaves the ground truth.
    """
    order = np.argsort(-detections.scores, kind="stable")
    labels, (outcomes, gt_rows, is_ignored) = detections.labels[order], (column[order] for column in matches)
    is_correct = outcomes == Outcome.CORRECT
    candidates = np.flatnonzero((gt_rows >= 0) & ~np.isin(gt_rows, gt_rows[is_correct]))
    is_correctable = np.zeros(len(order), bool)
    is_correctable[candidates[np.unique(gt_rows[candidates], return_index=True)[1]]] = True

    object_counts = dataset.select_boxes(~(dataset.crowd | dataset.difficult)).class_counts
    missed_counts = dataset.select_boxes(find_missed_objects(dataset, gt_rows)).class_counts
    ap = _compute_mean_ap(labels[~is_ignored], is_correct[~is_ignored], object_counts)
    costs = {}
    for error_type in ERROR_TYPES:
        is_corrected = is_correctable & (outcomes == error_type)
        keep_mask = is_corrected | ((outcomes != error_type) & ~is_ignored)
        new_labels = np.where(is_corrected, dataset.labels[gt_rows], labels)[keep_mask]
        counts = object_counts - missed_counts * (error_type == Outcome.MISSED)
        new_ap = _compute_mean_ap(new_labels, (is_correct | is_corrected)[keep_mask], counts)
        costs[error_type] = max(new_ap - ap, 0.0)
    return ap, costs


def _compute_mean_ap(labels: np.ndarray, is_correct: np.ndarray, object_counts: np.ndarray) -> float:
    """Return COCO's 101-point AP of detections in descending score, over the classes that have objects."""
    order = np.argsort(labels.astype(np.int16), kind="stable")  # A radix sort, for this type.
    offsets = np.searchsorted(labels[order], np.arange(len(object_counts) + 1))
    class_aps = []
    for label in np.flatnonzero(object_counts):
        ranks = np.flatnonzero(is_correct[order[offsets[label] : offsets[label + 1]]]) + 1
        true_positives = np.arange(1, len(ranks) + 1)
        envelope = np.maximum.accumulate(np.append(true_positives / ranks, 0)[::-1])[::-1]
        class_aps.append(
            envelope[np.searchsorted(true_positives / object_counts[label], CURVE_RECALLS)].mean()
        )
    return float(np.mean(class_aps)) if class_aps else 1.0  # Nothing is left to find.
