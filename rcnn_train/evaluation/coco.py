"""COCO's precision and recall tables, computed by faster-coco-eval."""

from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from rcnn_runtime.boxes import compute_areas
from rcnn_train.data import Dataset
from rcnn_train.evaluation.matching import DetectionTable

ALL, SMALL, MEDIUM, LARGE = range(4)
"""Indices of the area ranges."""
IOU_50, IOU_75 = 0, 5
"""Indices of IoU thresholds."""


def compute_coco_tables(
    dataset: Dataset, detections: DetectionTable, labels: np.ndarray, max_detections: int
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate the classes with the (K,) `labels` at COCO's 10 IoU thresholds and 4 area ranges.

    Returns:
        The (K, 10, 4) average precision, and the (K, 10, 4, 3) recall with up to 1, 10 and `max_detections`
        detections of the class in an image. Both are NaN where there is no object.
    """
    box_images = dataset.image_indices
    # COCO has no difficult objects, but it ignores an object outside the area range in the same way.
    areas = np.where(dataset.difficult, -1, dataset.areas)
    precisions, recalls = [], []
    # The library's time and memory grow with images times classes, so it gets one class and only its images.
    for label in labels:
        rows = np.flatnonzero(dataset.labels == label)
        detection_images, boxes, scores, _ = _select_best(detections, label, max_detections)
        gt_images = np.unique(box_images[rows])
        gt_groups, detection_images = (
            _group_images(gt_images, part) for part in (box_images[rows], detection_images)
        )
        images = np.union1d(gt_groups, detection_images)
        ground_truth = _build_coco_index(
            images, gt_groups, dataset.boxes[rows], area=areas[rows], iscrowd=dataset.crowd[rows]
        )
        results = _build_coco_index(images, detection_images, boxes, area=compute_areas(boxes), score=scores)
        evaluator = COCOeval_faster(ground_truth, results, "bbox")
        evaluator.params.maxDets = [min(1, max_detections), min(10, max_detections), max(len(scores), 10)]
        evaluator.evaluate()
        evaluator.accumulate()
        precisions.append(evaluator.eval["precision"][:, :, 0, :, -1].mean(axis=1))
        recalls.append(evaluator.eval["recall"][:, 0])
    precision, recall = np.array(precisions), np.array(recalls)
    return np.where(precision < 0, np.nan, precision), np.where(recall < 0, np.nan, recall)


def _select_best(detections: DetectionTable, label: int, max_detections: int) -> DetectionTable:
    """Return up to `max_detections` detections of the class in each image."""
    rows = np.flatnonzero(detections.labels == label)
    images = detections.image_indices[rows]
    return detections.select_rows(
        rows[np.arange(len(rows)) - np.searchsorted(images, images) < max_detections]
    )


def _group_images(gt_images: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Renumber `images` in order, so that consecutive ones outside the sorted `gt_images` become one.

    Their detections can match nothing, so no score changes, and the library has fewer images to visit.
    """
    return np.searchsorted(gt_images, images, "left") + np.searchsorted(gt_images, images, "right")


def _build_coco_index(images: np.ndarray, box_images: np.ndarray, boxes: np.ndarray, **fields: Any) -> Any:
    """Ids count from 1, whatever the user's were, because COCO's matching uses id 0 for no match."""
    # Rounding removes float32's error from decimals, so an IoU exactly at a threshold still matches.
    boxes = boxes.astype(np.float64).round(3)
    columns = {
        "id": np.arange(len(boxes)) + 1,
        "image_id": box_images + 1,
        "category_id": np.ones_like(box_images),
        "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(3),
        **fields,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    annotations = [dict(zip(columns, row, strict=True)) for row in rows]
    image_records = [{"id": index + 1} for index in images.tolist()]
    return COCO({"images": image_records, "categories": [{"id": 1, "name": ""}], "annotations": annotations})
