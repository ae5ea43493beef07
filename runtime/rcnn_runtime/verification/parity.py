"""Measures whether two models give the same detections."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.detections import Detections
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS

MIN_SCORE, MIN_IOU, MAX_SCORE_DIFFERENCE, MIN_MATCH_RATE = 0.3, 0.9, 0.05, 0.98


@dataclass(frozen=True)
class MatchResult:
    """The result of `compare_detections`. It is true if the two models agree."""

    match_rate: float
    """The fraction of one model's detections that have a match in the other's, for the worse direction."""
    detection_count: int
    """The number of detections that needed a match, for the model that has more."""

    def __bool__(self) -> bool:
        return self.detection_count > 0 and self.match_rate >= MIN_MATCH_RATE

    def __str__(self) -> str:
        if not self.detection_count:
            return "there were no detections to compare, which proves nothing"
        return f"{self.match_rate:.1%} of {self.detection_count} detections agree"


def compare_detections(
    first: Iterable[Detections], second: Iterable[Detections], min_score: float = MIN_SCORE
) -> MatchResult:
    """Compare two models' detections on the same images.

    A match has the same class, an IoU of at least `MIN_IOU` and a score within `MAX_SCORE_DIFFERENCE`.

    Args:
        first, second: Each model's detections, one entry per image.
        min_score: Only detections that score higher need a match.
    """
    total_counts, unmatched_counts = np.zeros(2, int), np.zeros(2, int)
    for a, b in zip(first, second, strict=True):
        matches = np.abs(a.confidence[:, None] - b.confidence) <= MAX_SCORE_DIFFERENCE
        matches &= a.class_id[:, None] == b.class_id
        matches &= compute_iou(a.xyxy, b.xyxy) >= MIN_IOU
        for side, (detections, has_match) in enumerate(((a, matches.any(1)), (b, matches.any(0)))):
            needs_match = detections.confidence > min_score
            total_counts[side] += needs_match.sum()
            unmatched_counts[side] += (needs_match & ~has_match).sum()
    unmatched_rates = unmatched_counts / np.maximum(total_counts, 1)
    return MatchResult(float(1 - unmatched_rates.max()), int(total_counts.max()))


@dataclass(frozen=True)
class ParityReport:
    """The result of a stage-by-stage check: the largest relative layer error, and the match rates."""

    error: float
    proposals: MatchResult
    detections: MatchResult

    def __str__(self) -> str:
        proposals = f"{self.proposals.match_rate:.1%} of {self.proposals.detection_count} proposals agree"
        return f"layers are within {self.error:.1e}; {proposals}; {self.detections}"


def to_detections(outputs: Iterable[Any]) -> list[Detections]:
    """Convert padded (N, D, 4) boxes, (N, D) scores and labels and (N,) counts to N `Detections`.

    `outputs` has the four in that order, or under their names.
    """
    arrays = [outputs[name] for name in DETECTION_OUTPUTS] if isinstance(outputs, dict) else outputs
    return [
        Detections(boxes[:count], scores[:count], labels[:count], labels[:count].astype(str))
        for boxes, scores, labels, count in zip(*map(np.asarray, arrays), strict=True)
    ]


def proposals_to_detections(boxes: Any, count: Any) -> Detections:
    """Return the first frame's valid rows of (N, R, 4) `boxes`, all with the same score and class."""
    ones = np.ones(boxes.shape[:2], np.float32)
    return to_detections((boxes, ones, ones.astype(np.int32), count))[0]
