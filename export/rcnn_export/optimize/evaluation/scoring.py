"""The COCO AP that a candidate loses, its standard error from a paired bootstrap, and bounds on that drop.

AP is in points, from 0 to 100. Shapes use D for detections and T for COCO's ten IoU thresholds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rcnn_export.optimize.evaluation.ground_truth import GroundTruth
from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.detections import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RESAMPLE_COUNT, MAX_BLOCKS = 200, 24
PSEUDO_RATIO, DISTILLED_PSEUDO_RATIO = (1.0, 0.4), (0.5, 0.6)
"""The mean and standard deviation of the drop on good labels, as multiples of the drop on pseudo-labels.

Distillation on augmented images averages out some of the source's own errors, which pseudo-labels repeat.
"""
MARGIN = 1.645
"""In standard errors: the bound on a drop holds with a probability of 95%."""


class ApDrop(NamedTuple):
    """A candidate's AP, the points that it lost against the baseline, and the standard error of those."""

    ap: float
    points: float
    error: float

    @classmethod
    def from_aps(cls, aps: np.ndarray, baseline_aps: np.ndarray) -> "ApDrop":
        """Compare two results of `BootstrapScorer.compute_aps`."""
        drops = baseline_aps - aps
        return cls(float(aps[0]), float(drops[0]), float(drops[1:].std()))


class AccuracyResult(NamedTuple):
    """A candidate's AP drop, and the bounds on it that are compared with the budget.

    Attributes:
        pseudo: Against pseudo-labels, which are precise for a small change but misjudge a large one.
        labelled: Against the user's labels, if there are any. They have no bias, but more noise.
        labels_reliable: Whether `labelled` may count in a candidate's favour. Labels that are few, or that
            the source does not detect either, show no drop and no error even for the worst model.
        is_distilled: Whether the candidate was trained on the source's outputs.
        baseline: The `estimate` of the model that `pseudo` is measured from, if that is not the source.
        labelled_from_baseline: With `baseline`, the drop on the user's labels from that model.
    """

    pseudo: ApDrop
    labelled: ApDrop | None
    labels_reliable: bool = True
    is_distilled: bool = False
    baseline: ApDrop = ApDrop(0, 0, 0)
    labelled_from_baseline: ApDrop | None = None

    @property
    def reported(self) -> ApDrop:
        """The drop that reports show: against the user's labels if there are any."""
        return self.labelled or self.pseudo

    @property
    def estimate(self) -> ApDrop:
        """The mean of both drops, weighted by inverse variance. A gain on pseudo-labels counts as 0."""
        ratio = DISTILLED_PSEUDO_RATIO if self.is_distilled else PSEUDO_RATIO
        points, ratio_error = (max(self.pseudo.points, 0) * factor for factor in ratio)
        variance = self.pseudo.error**2 + ratio_error**2
        if (labelled := self._usable_label_drop) and variance:
            label_weight = variance / (variance + labelled.error**2)
            points += label_weight * (labelled.points - points)
            variance *= 1 - label_weight
        return ApDrop(
            self.reported.ap, self.baseline.points + points, (self.baseline.error**2 + variance) ** 0.5
        )

    @property
    def contradicts_pseudo_labels(self) -> bool:
        """Whether the user's labels show that much of the drop on pseudo-labels is of false detections."""
        labelled = self._usable_label_drop
        return (
            labelled is not None
            and labelled.points + 2 * labelled.error < self.pseudo.points > 2 * self.pseudo.error
        )

    @property
    def _usable_label_drop(self) -> ApDrop | None:
        return (self.labelled_from_baseline or self.labelled) if self.labels_reliable else None

    @property
    def search_bound(self) -> float:
        """The value that must be within the budget during the search.

        Labels that show a larger drop beyond their noise set the bound, even if they are not reliable.
        """
        _, points, error = self.estimate
        return max(points + MARGIN * error, self.reported.points - self.reported.error, 0)

    @property
    def final_bound(self) -> float:
        """The value that must be within the budget in the final check, which has no margin."""
        return max(self.estimate.points, self.reported.points)


def _match_detections(detections: Detections, ground_truth: GroundTruth) -> np.ndarray:
    """Match one image's `detections`, sorted by score, to the S samples of its G objects, as COCO does.

    Returns (2, T, D): the fraction of the samples in which each is a true positive, and a false positive.
    """
    boxes, required, labels, ignored, crowd = ground_truth
    present = required | ignored
    object_indices = present.nonzero()[1]
    present_iou = compute_iou(detections.xyxy.astype(float), boxes[present], crowd[object_indices])
    iou = np.zeros((len(detections), *required.shape))  # (D, S, G), and 0 between different classes
    iou[:, present] = present_iou * (detections.class_id[:, None] == labels[object_indices])

    unmatched = np.repeat(required[None], len(IOU_THRESHOLDS), axis=0)  # (T, S, G)
    is_true = np.zeros((len(detections), len(IOU_THRESHOLDS), len(required)), bool)  # (D, T, S)
    for index, is_overlapping in enumerate((iou >= IOU_THRESHOLDS[0]).any(1)):
        if len(candidates := np.flatnonzero(is_overlapping)):
            unmatched_iou = iou[index][:, candidates] * unmatched[:, :, candidates]
            is_true[index] = unmatched_iou.max(2) >= IOU_THRESHOLDS[:, None]
            matched_objects = candidates[unmatched_iou.argmax(2)[is_true[index]]]
            unmatched[(*is_true[index].nonzero(), matched_objects)] = False
    is_ignored = (iou * ignored).max(2, initial=0)[:, None] >= IOU_THRESHOLDS[:, None]
    return np.stack([is_true.mean(2).T, (~is_true & ~is_ignored).mean(2).T])


class BootstrapScorer:
    """Computes COCO AP on the images, and on bootstrap resamples that are the same for every model.

    Blocks of consecutive images are resampled together, because the frames of a video are correlated.

    Args:
        ground_truths: One for each image.
        baseline: The detections in each image that drops are relative to.
        view_count: The number of consecutive results for each image, which are from shifted copies of it.
    """

    def __init__(
        self, ground_truths: Sequence[GroundTruth], baseline: Sequence[Detections], view_count: int = 1
    ) -> None:
        block_count = min(MAX_BLOCKS, len(ground_truths))
        block_ids = (np.arange(len(ground_truths)) * block_count // len(ground_truths)).repeat(view_count)
        self._ground_truths = ground_truths = [image for image in ground_truths for _ in range(view_count)]
        probabilities = np.full(block_count, 1 / block_count)
        block_weights = np.random.default_rng(0).multinomial(block_count, probabilities, RESAMPLE_COUNT)
        # (1 + RESAMPLE_COUNT, images). Row 0 is the original set.
        self._image_weights = np.vstack([np.ones(block_count), block_weights])[:, block_ids]
        class_count = max(image.labels.max(initial=0) for image in ground_truths) + 1
        counts = [np.bincount(image.labels, image.required.mean(0), class_count) for image in ground_truths]
        self._object_counts = self._image_weights @ counts
        self.classes = np.flatnonzero(self._object_counts[0])
        self.object_count = round(self._object_counts[0].sum() / view_count)
        self.baseline_aps = self.compute_aps(baseline)
        self.baseline_ap = float(self.baseline_aps[0])

    def compute_drop(self, detections: Sequence[Detections]) -> ApDrop:
        """Return the AP of `detections`, one for each image, and its drop from the baseline."""
        return ApDrop.from_aps(self.compute_aps(detections), self.baseline_aps)

    def compute_aps(self, detections: Sequence[Detections]) -> np.ndarray:
        """Return (1 + RESAMPLE_COUNT,): the AP on the original set, then on each resample."""
        matches = np.concatenate(list(map(_match_detections, detections, self._ground_truths)), axis=2)
        image_ids = np.repeat(np.arange(len(detections)), [len(result) for result in detections])
        labels = np.concatenate([result.class_id for result in detections])
        order = np.argsort(-np.concatenate([result.confidence for result in detections]), kind="stable")
        ap_sums = np.zeros(len(self._image_weights))
        for label in self.classes:
            rows = order[labels[order] == label]
            weights = self._image_weights[:, image_ids[rows]]
            object_counts = self._object_counts[:, label, None].clip(1e-9)
            for threshold_matches in matches[:, :, rows].transpose(1, 0, 2):
                true_counts, false_counts = np.cumsum(threshold_matches[:, None] * weights, axis=2)
                precision = true_counts / (true_counts + false_counts + 1e-12)
                envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
                # The number of COCO's 101 recall points that each detection is the first to reach.
                recall_steps = np.diff(np.floor(100 * true_counts / object_counts + 1e-9), axis=1, prepend=-1)
                ap_sums += (envelope * recall_steps).sum(1) / 101
        return 100 * ap_sums / len(IOU_THRESHOLDS) / (self._object_counts > 0).sum(1).clip(1)
