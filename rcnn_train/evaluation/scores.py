"""Scores detections against a data set. K is the number of the data set's classes, and D of detections."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from rcnn_runtime.detections import Detections
from rcnn_runtime.models.class_names import match_class_names
from rcnn_runtime.system.formatting import format_list
from rcnn_train.data import DataError, Dataset
from rcnn_train.evaluation import matching
from rcnn_train.evaluation.coco import ALL, IOU_50, IOU_75, LARGE, MEDIUM, SMALL, compute_coco_tables
from rcnn_train.evaluation.results import CURVE_RECALLS, ClassScores, Curve, Evaluation

# Computed as in the published Python evaluators, whose 0.6 is slightly above a recall of exactly 0.6.
VOC07_RECALLS = np.linspace(0, 1, 11)
SCORE_THRESHOLDS = np.arange(1, 100) / 100


def count_class_objects(dataset: Dataset, class_names: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K,) object counts, without crowds and difficult objects, and a (K,) mask of known classes.

    `class_names` are the model's; None makes every class known. If no object can be scored, this raises
    `DataError`.
    """
    object_counts = dataset.select_boxes(~(dataset.crowd | dataset.difficult)).class_counts
    is_known = np.full(len(object_counts), class_names is None)
    if class_names is not None:
        labels = match_class_names(class_names, dataset.class_names)
        is_known[labels[labels >= 0]] = True
    if not object_counts.any():
        raise DataError("these images have no labelled objects, so there is no AP to measure")
    if not object_counts[is_known].any():
        raise DataError(
            f"the model and the data share no class name: the model has {format_list(class_names or ())}; "
            f"the data has {format_list(compress(dataset.class_names, object_counts))}. "
            "Name the model's classes, in its own order, with the classes option"
        )
    return object_counts, is_known


def evaluate(
    dataset: Dataset,
    detections: Sequence[Detections],
    *,
    class_names: Sequence[str] | None = None,
    max_detections: int = 100,
    iou: float = 0.5,
) -> Evaluation:
    """Compute COCO and VOC AP, a suggested score threshold and the confusion matrix.

    Args:
        dataset: The labelled images.
        detections: One `Detections` for each image. Classes are matched by name.
        class_names: The model's classes. If given, the data set's other classes are left out, not scored 0.
        max_detections: COCO's limit on the detections of a class in an image.
        iou: The minimum IoU of a match, for all scores but COCO's.
    """
    if len(detections) != len(dataset):
        raise ValueError(f"detections has {len(detections)} results, but dataset has {len(dataset)} images")
    object_counts, is_known = count_class_objects(dataset, class_names)
    scored_labels = np.flatnonzero(is_known & (object_counts > 0))
    object_total = int(object_counts[scored_labels].sum())
    table = matching.DetectionTable.from_detections(detections, dataset.class_names)
    coco_ap, coco_ar = compute_coco_tables(dataset, table, scored_labels, max_detections)

    outcomes = matching.match_voc_detections(dataset, table, iou)
    order = np.argsort(-table.scores, kind="stable")
    order = order[outcomes[order] != matching.IGNORED]
    ranked, is_correct = table.select_rows(order), outcomes[order] == matching.TRUE_POSITIVE
    threshold = find_best_threshold(ranked.scores, is_correct, object_total)
    keep_mask = ranked.scores >= (threshold or 0)

    classes = {}
    for label, ap_by_iou in zip(scored_labels, coco_ap[:, :, ALL], strict=True):
        class_mask, count = ranked.labels == label, int(object_counts[label])
        ap, ap50, ap75 = float(ap_by_iou.mean()), float(ap_by_iou[IOU_50]), float(ap_by_iou[IOU_75])
        voc_ap, voc07_ap, curve = _compute_voc_ap(is_correct[class_mask], count)
        precision, recall, _ = _compute_precision_recall_f1(is_correct[class_mask & keep_mask], count)
        name = dataset.class_names[label]
        classes[name] = ClassScores(count, ap, ap50, ap75, voc_ap, voc07_ap, precision, recall, curve)

    confident = table.select_rows(table.scores >= (threshold or 0))
    matrix = matching.compute_confusion_matrix(dataset, confident, iou)
    matrix_labels = np.flatnonzero(is_known & (matrix.sum(axis=0) + matrix.sum(axis=1) > 0)[:-1])
    matrix[-1] += matrix[:-1][~is_known].sum(axis=0)  # For this model, an unknown class is background.
    matrix[-1, -1] = 0
    precision, recall, f1 = _compute_precision_recall_f1(is_correct[keep_mask], object_total)
    return Evaluation(
        ap=float(coco_ap[:, :, ALL].mean()),
        ap50=float(coco_ap[:, IOU_50, ALL].mean()),
        ap75=float(coco_ap[:, IOU_75, ALL].mean()),
        ap_small=_compute_mean(coco_ap[:, :, SMALL]),
        ap_medium=_compute_mean(coco_ap[:, :, MEDIUM]),
        ap_large=_compute_mean(coco_ap[:, :, LARGE]),
        ar1=float(coco_ar[:, :, ALL, 0].mean()),
        ar10=float(coco_ar[:, :, ALL, 1].mean()),
        ar=float(coco_ar[:, :, ALL, 2].mean()),
        ar_small=_compute_mean(coco_ar[:, :, SMALL, 2]),
        ar_medium=_compute_mean(coco_ar[:, :, MEDIUM, 2]),
        ar_large=_compute_mean(coco_ar[:, :, LARGE, 2]),
        voc_ap=float(np.mean([scores.voc_ap for scores in classes.values()])),
        voc07_ap=float(np.mean([scores.voc07_ap for scores in classes.values()])),
        threshold=threshold,
        precision=precision,
        recall=recall,
        f1=f1,
        images=len(dataset),
        detections=len(table.scores),
        max_detections=max_detections,
        capped_images=sum(bool(result.capped) for result in detections),
        classes=classes,
        unknown_classes=tuple(compress(dataset.class_names, ~is_known & (object_counts > 0))),
        confusion_names=tuple(dataset.class_names[label] for label in matrix_labels),
        confusion=matrix[np.ix_([*matrix_labels, -1], [*matrix_labels, -1])],
    )


def _compute_voc_ap(is_correct: np.ndarray, object_count: int) -> tuple[float, float, Curve]:
    """Return the all-point AP, the 11-point AP and the curve of one class's (D,) outcomes, best first."""
    true_positives = np.cumsum(is_correct)
    recall, precision = true_positives / object_count, true_positives / np.arange(1, len(is_correct) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    padded_envelope = np.append(envelope, 0)  # The precision at a recall that is never reached.
    voc07_ap = padded_envelope[np.searchsorted(recall, VOC07_RECALLS)].mean()
    curve = Curve(CURVE_RECALLS, padded_envelope[np.searchsorted(recall, CURVE_RECALLS)])
    return float(envelope[is_correct].sum() / object_count), float(voc07_ap), curve


def count_by_threshold(scores: np.ndarray, is_correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the detections and true positives at each of `SCORE_THRESHOLDS`, for descending `scores`."""
    kept_counts = np.searchsorted(-scores, -SCORE_THRESHOLDS, side="right")
    return kept_counts, np.append(0, np.cumsum(is_correct))[kept_counts]


def find_best_threshold(scores: np.ndarray, is_correct: np.ndarray, object_count: int) -> float | None:
    """Return the threshold with the highest F1 for descending (D,) `scores`, or None if F1 is always 0."""
    kept_counts, true_positives = count_by_threshold(scores, is_correct)
    f1 = 2 * true_positives / (kept_counts + object_count)
    best_indices = np.flatnonzero(f1 == f1.max())
    # The middle of a plateau has the largest margin on both sides.
    return float(SCORE_THRESHOLDS[best_indices[len(best_indices) // 2]]) if f1.any() else None


def _compute_precision_recall_f1(is_correct: np.ndarray, object_count: int) -> tuple[float, float, float]:
    true_positives, detection_count = int(is_correct.sum()), len(is_correct)
    f1 = 2 * true_positives / (detection_count + object_count)
    return true_positives / max(detection_count, 1), true_positives / object_count, f1


def _compute_mean(table: np.ndarray) -> float | None:
    return None if np.isnan(table).all() else float(np.nanmean(table))
