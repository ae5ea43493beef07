"""Error analysis of a model's detections: the cost of each error type, thresholds and likely label errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from rcnn_runtime.detections import Detections
from rcnn_runtime.models.class_names import match_class_names
from rcnn_train.data import Dataset
from rcnn_train.evaluation import error_types
from rcnn_train.evaluation.error_types import Matches, Outcome
from rcnn_train.evaluation.label_errors import LabelError, find_label_errors
from rcnn_train.evaluation.matching import DetectionTable
from rcnn_train.evaluation.results import MIN_THRESHOLD_IMAGES
from rcnn_train.evaluation.scores import count_by_threshold, count_class_objects, find_best_threshold


class ThresholdCurves(NamedTuple):
    """One class's rates at IoU 0.5, as (99,) arrays for the score thresholds 0.01 to 0.99."""

    precision: np.ndarray
    """NaN where no detection is left."""
    recall: np.ndarray
    f1: np.ndarray
    threshold: float | None
    """That of the best F1; None if the class is in too few images or has no correct detection."""


@dataclass(frozen=True, eq=False, repr=False)
class ErrorAnalysis:
    """The errors of a model on a data set, at IoU 0.5."""

    dataset: Dataset
    """With all labels. Its classes are those of the data, followed by any others that were detected."""
    data_class_count: int
    known_dataset: Dataset
    """With only the labels of the model's classes. `matches` refers to its boxes."""
    detections: DetectionTable
    matches: Matches
    ap50: float
    costs: dict[str, float]
    """By error type, the AP50 that correcting only that type would gain. They need not sum to 1 - `ap50`."""
    curves: dict[str, ThresholdCurves]
    """By the name of each class that has an object."""

    @property
    def thresholds(self) -> dict[str, float]:
        """The suggested score of each class that has one, in the form that `Detector` takes."""
        return {name: curves.threshold for name, curves in self.curves.items() if curves.threshold}

    @cached_property
    def label_errors(self) -> list[LabelError]:
        """Confident detections without a label, and labels that the model contradicts, likeliest first."""
        is_matched = (self.matches.outcomes == Outcome.CORRECT) | self.matches.is_ignored
        return find_label_errors(self.dataset, self.detections, is_matched)

    def to_json(self) -> dict[str, Any]:
        """Return the `errors` object of the JSON report."""
        return {"costs": self.costs, "thresholds": self.thresholds}


def analyze_errors(
    dataset: Dataset, detections: Sequence[Detections], *, class_names: Sequence[str] | None = None
) -> ErrorAnalysis:
    """Classify the errors in `detections`, and measure what each type costs.

    Args:
        dataset: The labelled images.
        detections: One `Detections` for each image. Classes are matched by name.
        class_names: The model's classes. If given, objects of other classes count as background.
    """
    if len(detections) != len(dataset):
        raise ValueError(f"detections has {len(detections)} results, but dataset has {len(dataset)} images")
    data_class_count, dataset = len(dataset.class_names), _add_detected_classes(dataset, detections)
    object_counts, is_known = count_class_objects(dataset, class_names)
    known_dataset = dataset.select_boxes(is_known[dataset.labels])
    table = DetectionTable.from_detections(detections, dataset.class_names)
    matches = error_types.match_detections(known_dataset, table)
    # The data says nothing about its missing classes, except where one is detected in place of a label.
    is_unmatched = ~np.isin(matches.gt_rows, matches.gt_rows[matches.outcomes == Outcome.CORRECT])
    keep_mask = (table.labels < data_class_count) | (is_unmatched & (matches.outcomes == Outcome.WRONG_CLASS))
    table, matches = table.select_rows(keep_mask), Matches(*(column[keep_mask] for column in matches))
    ap50, costs = error_types.compute_error_costs(known_dataset, table, matches)

    order = np.lexsort((-table.scores, table.labels))
    order = order[~matches.is_ignored[order]]
    offsets = np.searchsorted(table.labels[order], np.arange(len(object_counts) + 1))
    curves, box_images = {}, dataset.image_indices
    for label in np.flatnonzero(is_known & (object_counts > 0)):
        rows = order[offsets[label] : offsets[label + 1]]
        is_correct = matches.outcomes[rows] == Outcome.CORRECT
        image_count = len(np.unique(box_images[dataset.labels == label]))
        curves[dataset.class_names[label]] = _compute_curves(
            table.scores[rows], is_correct, object_counts[label], image_count
        )
    named_costs = {error_type.name.lower(): cost for error_type, cost in costs.items()}
    return ErrorAnalysis(dataset, data_class_count, known_dataset, table, matches, ap50, named_costs, curves)


def _add_detected_classes(dataset: Dataset, detections: Sequence[Detections]) -> Dataset:
    names = sorted(set().union(*(result.class_name.tolist() for result in detections)))
    new_names = tuple(compress(names, match_class_names(names, dataset.class_names) < 0))
    class_ids = dataset.class_ids + (-1,) * len(new_names)
    return replace(dataset, class_names=dataset.class_names + new_names, class_ids=class_ids)


def _compute_curves(
    scores: np.ndarray, is_correct: np.ndarray, object_count: int, image_count: int
) -> ThresholdCurves:
    """`scores` are one class's, in descending order."""
    kept_counts, true_positives = count_by_threshold(scores, is_correct)
    has_enough_images = image_count >= MIN_THRESHOLD_IMAGES
    return ThresholdCurves(
        precision=true_positives / np.where(kept_counts, kept_counts, np.nan),
        recall=true_positives / object_count,
        f1=2 * true_positives / (kept_counts + object_count),
        threshold=find_best_threshold(scores, is_correct, object_count) if has_enough_images else None,
    )
