"""Match candidates (anchors or RoIs) to ground-truth boxes, and sample them. There are M and G of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from rcnn_runtime.models.config import Fraction
from rcnn_train.ops.boxes import pad_rows

BACKGROUND, IGNORED = -1, -2
MAX_CROWD_OVERLAP = 0.5
"""A candidate with a larger fraction of its area in an ignored region is not background."""
MAX_PAIRS = 1 << 22
"""IoUs are computed this many at a time, which bounds the memory that a crowded image needs."""
MIN_STATIC_ROWS = 128


class GroundTruth(NamedTuple):
    """One image's labels, with xyxy boxes in the network's input."""

    boxes: Tensor
    """(G, 4)."""
    labels: Tensor
    """(G,) columns of the box head's logits, from 1."""
    ignored: Tensor
    """(any, 4) regions that are neither objects nor background."""


class BatchGroundTruth(NamedTuple):
    """The `GroundTruth` of N images, each padded with rows of zeros."""

    boxes: Tensor
    """(N, G, 4)."""
    labels: Tensor
    """(N, G); 0 marks padding."""
    ignored: Tensor
    """(N, G, 4)."""


def pad_ground_truths(images: Sequence[GroundTruth], *, static: bool = False) -> BatchGroundTruth:
    """Stack `images`. With `static`, G is MIN_STATIC_ROWS times a power of 4, so that few shapes occur."""
    max_rows = max(len(field) for ground_truth in images for field in ground_truth)
    row_count = MIN_STATIC_ROWS if static else max(max_rows, 1)
    while row_count < max_rows:
        row_count *= 4
    return BatchGroundTruth(*(pad_rows(field, row_count) for field in zip(*images, strict=True)))


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How the RPN or the box head matches and samples the candidates of an image."""

    positive_iou: Annotated[float, Field(gt=0, le=1)]
    negative_iou: Fraction
    """Below this a candidate is background; between the two it is ignored."""
    least_iou: Fraction = 0.0
    """The minimum IoU of a background candidate with some object, in an image that has any."""
    keep_best: bool = False
    """Whether each box's best candidates are positive whatever their IoU."""
    samples: Annotated[int, Field(ge=1, le=8192)]
    positive_share: Fraction
    """The maximum fraction of the samples that is positive."""
    repeat: bool = False
    """Whether too few positives are repeated up to that fraction."""


def match_candidates(candidates: Tensor, ground_truth: GroundTruth, sampling: SamplingConfig) -> Tensor:
    """Return the (M,) matches of (M, 4) `candidates`: a row of `ground_truth`, BACKGROUND or IGNORED."""
    columns, areas, box_count = candidates.T.contiguous(), _compute_areas(candidates), len(ground_truth.boxes)
    best_ious = torch.zeros_like(areas)
    matches = torch.zeros_like(areas, dtype=torch.long)
    is_best_of_box = torch.zeros_like(areas, dtype=torch.bool)
    chunk_size = max(MAX_PAIRS // max(len(areas), 1), 1)
    for start in range(0, box_count if len(areas) else 0, chunk_size):
        boxes = ground_truth.boxes[start : start + chunk_size]
        intersections = _compute_intersections(boxes, columns)
        ious = intersections.div_((_compute_areas(boxes)[:, None] + areas).sub_(intersections))
        chunk_ious = ious.amax(0)
        if sampling.keep_best:
            # Without the minimum, a box that overlaps nothing would tie with every candidate.
            is_best_of_box[(ious == ious.amax(1, keepdim=True).clamp(min=1e-9)).nonzero()[:, 1]] = True
        # argmax is far slower than amax, so it runs only for the candidates that may be positive.
        may_be_positive = is_best_of_box | (chunk_ious >= sampling.positive_iou) | (chunk_size < box_count)
        indices = ((chunk_ious > best_ious) & may_be_positive).nonzero()[:, 0]
        matches[indices] = ious[:, indices].argmax(0) + start
        best_ious = best_ious.maximum(chunk_ious)
    is_background = best_ious < sampling.negative_iou
    if sampling.least_iou and box_count:
        is_background &= best_ious >= sampling.least_iou
    for start in range(0, len(ground_truth.ignored), chunk_size):
        intersections = _compute_intersections(ground_truth.ignored[start : start + chunk_size], columns)
        is_background &= intersections.amax(0) <= MAX_CROWD_OVERLAP * areas
    is_positive = is_best_of_box | (best_ious >= sampling.positive_iou)
    return torch.where(is_positive, matches, torch.where(is_background, BACKGROUND, IGNORED))


def match_batch(
    candidates: Tensor, valid_mask: Tensor, ground_truth: BatchGroundTruth, sampling: SamplingConfig
) -> Tensor:
    """Return the (N, M) matches of (N, M, 4) `candidates`, with IGNORED where `valid_mask` is false."""
    matches = torch.full_like(valid_mask, IGNORED, dtype=torch.long)
    for index, (boxes, labels, ignored) in enumerate(zip(*ground_truth, strict=True)):
        unpadded = GroundTruth(boxes[labels > 0], labels[labels > 0], ignored[_compute_areas(ignored) > 0])
        valid_rows = slice(None) if valid_mask[index].all() else valid_mask[index]
        matches[index, valid_rows] = match_candidates(candidates[index, valid_rows], unpadded, sampling)
    return matches


def sample_batch(matches: Tensor, sampling: SamplingConfig) -> tuple[Tensor, Tensor]:
    """Draw `sampling.samples` candidates for each row of (N, M) `matches`: positives, then background.

    Returns their (N, `sampling.samples`) indices, and a mask that is false where an image has too few.
    """
    # The members of a set that have the highest random keys are a uniform sample of it.
    random_keys = torch.rand(matches.shape, device=matches.device)
    keys = torch.where(torch.stack([matches >= 0, matches == BACKGROUND]), random_keys, -1)
    top_keys, (positives, backgrounds) = keys.topk(min(sampling.samples, matches.shape[1]))
    positive_count, background_count = (top_keys >= 0).sum(2, keepdim=True)
    quota = int(sampling.samples * sampling.positive_share)
    positive_slots = (positive_count > 0) * quota if sampling.repeat else positive_count.clamp(max=quota)

    slots = torch.arange(sampling.samples, device=matches.device)
    positives = positives.gather(1, slots % positive_count.clamp(min=1))
    backgrounds = backgrounds.gather(1, (slots - positive_slots).clamp(0, backgrounds.shape[1] - 1))
    indices = torch.where(slots < positive_slots, positives, backgrounds)
    return indices, slots < positive_slots + background_count


def _compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _compute_intersections(boxes: Tensor, columns: Tensor) -> Tensor:
    """Return (G, M) areas for (G, 4) and (4, M). torchvision's `box_iou` interleaves x and y: slower."""
    left, top, right, bottom = boxes.T[:, :, None]
    widths = right.minimum(columns[2]).sub_(left.maximum(columns[0])).clamp_(min=0)
    return widths.mul_(bottom.minimum(columns[3]).sub_(top.maximum(columns[1])).clamp_(min=0))
