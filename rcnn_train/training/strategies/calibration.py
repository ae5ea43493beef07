"""Platt scaling, which turns each class's SVM output into a comparable, calibrated score.

An SVM's decision threshold is too high: it separates the ground-truth boxes from every negative, while
detections come from looser regions, and NMS has removed most of the negatives.
"""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit

from rcnn_train.evaluation.matching import IGNORED, TRUE_POSITIVE, DetectionTable, match_voc_detections
from rcnn_train.model.region_based.networks import MARGIN_SLOPE, RegionNetwork, SvmHead
from rcnn_train.training.batches import Batch
from rcnn_train.training.strategies.mining import InferenceStep, WholeImageSource
from rcnn_train.training.validation import detect_objects

MIN_IMAGES, IMAGES_PER_CLASS = 32, 10
MIN_SCORE = 0.005
SLOPE_BOUNDS = (0.01, MARGIN_SLOPE)
"""The SVMs were trained on these images, so a perfect separation there does not justify a steeper slope."""
ODDS_FACTOR = 2.0
"""Scores have this many times the true odds, so that 0.5 is a probability of a third. F1 is highest at a
probability of half its value, which for these architectures is about a third."""


class CalibrationStep(InferenceStep):
    """Appends each image's detections to `results`, as (any, 3): label, score, and 1 for a true positive."""

    def __init__(self, network: RegionNetwork, source: WholeImageSource, results: list[np.ndarray]) -> None:
        super().__init__(network, source.context)
        self._folded.config = network.config.with_changes({"box_score_thresh": MIN_SCORE})
        self._source, self._results = source, results

    def run_step(self, batch: Batch, step: int, progress: float) -> list[float]:
        """Detect the objects of one image, and match them to its ground truth. The losses are 0."""
        rows, image_indices = np.zeros((0, 3)), self._source.get_image_indices(step)
        if len(image_indices) and not batch.unreadable_indices:
            dataset = self._source.dataset.select_images(image_indices)
            detections = detect_objects(self._folded, batch.frames[0].numpy(), self._context.device)
            table = DetectionTable.from_detections([detections], dataset.class_names)
            matches = match_voc_detections(dataset, table, 0.5)
            rows = np.column_stack([table.labels + 1, table.scores, matches == TRUE_POSITIVE])
            rows = rows[matches != IGNORED]
        self._results.extend(self._context.gather_objects(rows))
        return [0.0] * 4


@torch.no_grad()
def calibrate_svms(head: SvmHead, results: np.ndarray) -> None:
    """Scale and shift each class's SVM to fit the rows of `CalibrationStep`. Its ranking is unchanged."""
    labels, scores, true_positives = results.T
    all_outputs = logit(scores.clip(1e-6, 1 - 1e-6)) / MARGIN_SLOPE
    for label in np.unique(labels).astype(int):
        outputs, is_correct = all_outputs[labels == label], true_positives[labels == label] == 1
        center, margin = _estimate_margin(outputs, is_correct)
        slope, intercept = _fit_platt_scaling((outputs - center) / margin, is_correct)
        scale, shift = slope / margin / MARGIN_SLOPE, (intercept + np.log(ODDS_FACTOR)) / MARGIN_SLOPE
        head.svm.weight[label] *= scale
        head.svm.bias[label] = (head.svm.bias[label] - center) * scale + shift


def _estimate_margin(outputs: np.ndarray, is_correct: np.ndarray) -> tuple[float, float]:
    """Return the midpoint of the mean outputs of false and true positives, and its distance from each.

    They would be 0 and 1, but with few positives all of an SVM's outputs are near -1.
    """
    if is_correct.any() and not is_correct.all():
        low, high = outputs[~is_correct].mean(), outputs[is_correct].mean()
        if high - low > 1e-3:
            return (high + low) / 2, (high - low) / 2
    return 0.0, 1.0


def _fit_platt_scaling(outputs: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return the slope and intercept of a logistic regression, regularised towards (MARGIN_SLOPE, 0)."""
    inputs, prior = np.column_stack([outputs, np.ones_like(outputs)]), np.array([MARGIN_SLOPE, 0])

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, deviation = inputs @ coefficients, coefficients - prior
        loss = np.logaddexp(0, logits).sum() - is_correct @ logits + deviation @ deviation / 2
        return loss, (expit(logits) - is_correct) @ inputs + deviation

    return minimize(compute_loss_and_gradient, prior, jac=True, bounds=[SLOPE_BOUNDS, (None, None)]).x
