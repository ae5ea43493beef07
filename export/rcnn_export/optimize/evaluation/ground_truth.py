"""Ground truth for the validation images: the user's labels, or pseudo-labels from the source's detections.

The source's detections cannot serve directly as labels. Any edit reorders near ties in its NMS, which costs
nothing against real labels but ten AP points or more against its own detections. Pseudo-labels therefore come
from copies of each image that are shifted by a few pixels, which reorders the ties too. Each detection in a
copy is an object with the probability of its score. Its box is the mean of the boxes that NMS merged into it,
plus the noise of a typical label. The source and the candidates are scored against the same random samples.

Shapes use S for the samples of an image's labels and G for its objects.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.detections import Detections
from rcnn_runtime.models.class_names import match_class_names
from rcnn_runtime.models.config import ModelConfig
from rcnn_train.data import DataError, Dataset
from rcnn_train.evaluation.scores import count_class_objects

SAMPLE_COUNT = 12
"""The number of label samples for each shifted copy."""
EDGE_NOISE = 0.06
"""The standard deviation of a label's edge, as a fraction of the box's side. It gives a mean IoU of 0.83."""
VOTING_IOU = 0.6
CONFIDENT_SCORE, MIN_CLASS_OBJECTS = 0.5, 5


class GroundTruth(NamedTuple):
    """One image's objects. Real labels have S = 1.

    Attributes:
        boxes: (S, G, 4) xyxy.
        required: (S, G) whether the object exists in the sample and must be detected.
        labels: (G,) the model's labels, from 1.
        ignored: (G,) whether a detection of the object is neither a true nor a false positive.
        crowd: (G,) COCO's `iscrowd`.
    """

    boxes: np.ndarray
    required: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    crowd: np.ndarray


class ShiftedResult(NamedTuple):
    """The source's detections in a shifted copy of an image, in the coordinates of the original."""

    after_nms: Detections
    before_nms: Detections


def compute_delta_costs(config: ModelConfig, dtype: type = np.float64) -> np.ndarray:
    """Return the (4,) inverse variances of the box deltas (dx, dy, dw, dh) under `EDGE_NOISE`."""
    return np.array([2, 2, 0.5, 0.5], dtype) / (EDGE_NOISE * np.array(config.bbox_reg_weights, dtype)) ** 2


def convert_labels(dataset: Dataset, class_names: Sequence[str]) -> list[GroundTruth]:
    """Return each image's labels in `dataset`. Objects outside the model's `class_names` are not required."""
    count_class_objects(dataset, class_names)  # Raises if no class matches.
    model_labels = np.zeros(len(dataset.class_names) + 1, int)
    model_labels[match_class_names(class_names, dataset.class_names)] = np.arange(len(class_names)) + 1
    ground_truths = []
    for sample in dataset:
        labels, ignored = model_labels[sample.labels], sample.crowd | sample.difficult
        boxes, required = sample.boxes.astype(float), ~ignored & (labels > 0)
        ground_truths.append(GroundTruth(boxes[None], required[None], labels, ignored, sample.crowd))
    return ground_truths


def sample_pseudo_labels(images: Sequence[Sequence[ShiftedResult]]) -> list[GroundTruth]:
    """Return pseudo-labels for `images`, each given as the detections in its shifted copies.

    Each sample follows one copy. Only the classes that the source often detects confidently are labelled.
    Raises `DataError` if it detects nothing confidently.
    """
    confident = [copies[0].after_nms[copies[0].after_nms.confidence >= CONFIDENT_SCORE] for copies in images]
    counts = np.bincount(np.concatenate([detections.class_id for detections in confident]))
    if not counts.any():
        raise DataError(f"no detection scores {CONFIDENT_SCORE} in these images, so AP cannot be measured")
    classes = np.flatnonzero(counts >= min(MIN_CLASS_OBJECTS, int(counts.max())))
    random, ground_truths = np.random.default_rng(0), []
    for copies in images:
        parts = []
        for index, (after_nms, before_nms) in enumerate(copies):
            objects = after_nms[np.isin(after_nms.class_id, classes)]
            boxes = _sample_boxes(objects, before_nms, random)
            # Stratified sampling lowers the variance between samples.
            thresholds = (np.arange(SAMPLE_COUNT)[:, None] + random.random(len(objects))) / SAMPLE_COUNT
            required = np.zeros((len(copies), SAMPLE_COUNT, len(objects)), bool)
            required[index] = thresholds < objects.confidence
            parts.append((np.tile(boxes, (len(copies), 1, 1)), np.concatenate(required), objects.class_id))
        boxes, required, labels = map(np.hstack, zip(*parts, strict=True))
        ignored = crowd = np.zeros(len(labels), bool)
        ground_truths.append(GroundTruth(boxes, required, labels, ignored, crowd))
    return ground_truths


def _sample_boxes(objects: Detections, before_nms: Detections, random: np.random.Generator) -> np.ndarray:
    """Return (`SAMPLE_COUNT`, G, 4) boxes: box voting over `before_nms`, plus noise in antithetic pairs."""
    is_overlapping = compute_iou(objects.xyxy, before_nms.xyxy) >= VOTING_IOU
    votes = (is_overlapping & (objects.class_id[:, None] == before_nms.class_id)) * before_nms.confidence
    mean_boxes = (votes @ before_nms.xyxy + 1e-6 * objects.xyxy) / (votes.sum(1, keepdims=True) + 1e-6)
    noise = random.normal(0, EDGE_NOISE, (SAMPLE_COUNT // 2, len(objects), 4))
    noise = np.stack([noise, -noise], 1).reshape(SAMPLE_COUNT, len(objects), 4)
    return mean_boxes + noise * np.tile(mean_boxes[:, 2:] - mean_boxes[:, :2], 2)
