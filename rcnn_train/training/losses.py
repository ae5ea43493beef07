"""The RPN and box head losses, over the S candidates sampled from a batch. They equal torchvision's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rcnn_train.ops.boxes import encode_boxes
from rcnn_train.ops.constants import get_constant
from rcnn_train.training.matching import BatchGroundTruth, SamplingConfig, sample_batch

SMOOTH_L1_BETA = 1 / 9
PADDING_LABEL = -1


class Targets(NamedTuple):
    """Every image has the same number of rows. Those that it cannot fill are padding, and have no loss."""

    image_indices: Tensor
    """(S,) each candidate's image in the batch."""
    candidate_indices: Tensor
    """(S,) its index among that image's candidates."""
    boxes: Tensor
    """(S, 4) the candidates themselves."""
    labels: Tensor
    """(S,) its class, 0 for background, or PADDING_LABEL."""
    deltas: Tensor
    """(S, 4) regression targets of the positive candidates; 0 for the others."""

    @property
    def sample_mask(self) -> Tensor:
        """(S,) false for padding."""
        return self.labels != PADDING_LABEL

    def count_samples(self) -> Tensor:
        """Return the divisor of the losses: the number of rows that are not padding, and at least 1."""
        return self.sample_mask.sum().clamp(min=1)

    def drop_padding(self) -> "Targets":
        """Return the rows that are not padding. On a GPU this synchronises with the host."""
        indices = self.sample_mask.nonzero()[:, 0]
        return Targets(*(field[indices] for field in self))


def sample_targets(
    candidates: Tensor,
    matches: Tensor,
    ground_truth: BatchGroundTruth,
    sampling: SamplingConfig,
    weights: Sequence[float] = (1, 1, 1, 1),
) -> Targets:
    """Sample (N, M, 4) `candidates` by their (N, M) `matches`, and encode the positives with `weights`."""
    indices, sample_mask = sample_batch(matches, sampling)
    image_indices = torch.arange(len(indices), device=indices.device)[:, None].expand_as(indices)
    boxes = candidates.gather(1, indices[..., None].expand(-1, -1, 4)).flatten(0, 1)
    matches = matches.gather(1, indices)
    box_indices = image_indices, matches.clamp(min=0)
    labels = ground_truth.labels[box_indices] * (matches >= 0)
    labels = torch.where(sample_mask, labels, PADDING_LABEL).flatten()

    # Other rows encode a unit box onto itself. An empty box would give NaN, which a mask does not stop
    # from reaching the gradient.
    positive_mask = labels[:, None] > 0
    unit_box = get_constant((0, 0, 1, 1), boxes.dtype, boxes.device)
    matched_boxes = ground_truth.boxes[box_indices].flatten(0, 1).where(positive_mask, unit_box)
    deltas = encode_boxes(matched_boxes, boxes.where(positive_mask, unit_box), weights)
    return Targets(image_indices.flatten(), indices.flatten(), boxes, labels, deltas)


def compute_rpn_losses(
    objectness: Tensor, deltas: Tensor, targets: Targets, beta: float = SMOOTH_L1_BETA
) -> tuple[Tensor, Tensor]:
    """Return the objectness loss and the smooth L1 box loss of (S,) logits and (S, 4) `deltas`."""
    class_loss = functional.binary_cross_entropy_with_logits(
        objectness.float(), (targets.labels > 0).float(), targets.sample_mask.float(), reduction="sum"
    )
    return _get_losses(class_loss, deltas, targets, beta)


def compute_head_losses(
    logits: Tensor, deltas: Tensor, targets: Targets, beta: float = SMOOTH_L1_BETA
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy loss and the smooth L1 box loss of (S, K) `logits` and (S, 4K) `deltas`."""
    class_loss = functional.cross_entropy(
        logits.to(targets.boxes.dtype), targets.labels, ignore_index=PADDING_LABEL, reduction="sum"
    )
    columns = 4 * targets.labels.clamp(min=0)[:, None] + torch.arange(4, device=deltas.device)
    return _get_losses(class_loss, deltas.gather(1, columns), targets, beta)


def _get_losses(class_loss: Tensor, deltas: Tensor, targets: Targets, beta: float) -> tuple[Tensor, Tensor]:
    """Return `class_loss` and the box loss of `deltas`, each divided by the number of samples."""
    deltas = deltas.to(targets.boxes.dtype).where(targets.labels[:, None] > 0, 0)
    box_loss = functional.smooth_l1_loss(deltas, targets.deltas, beta=beta, reduction="sum")
    sample_count = targets.count_samples()
    return class_loss / sample_count, box_loss / sample_count
