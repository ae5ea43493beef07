"""Faster R-CNN's training forward pass, from images and ground truth to losses."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.model import FasterRCNN
from rcnn_train.ops.boxes import clip_boxes, decode_boxes, has_min_side
from rcnn_train.ops.constants import get_constant
from rcnn_train.ops.propose import compute_anchors, split_rpn_output
from rcnn_train.ops.roi_align import pool_rois
from rcnn_train.training.losses import Targets, compute_head_losses, compute_rpn_losses, sample_targets
from rcnn_train.training.matching import BatchGroundTruth
from rcnn_train.training.operators import REFERENCE_OPERATORS, TrainingOperators
from rcnn_train.training.pooling import FlatFeatureTable
from rcnn_train.training.presets import Recipe

LOSS_NAMES = ("objectness", "rpn_box", "class", "box")
JITTER_STD = 0.15
"""The standard deviation of the deltas that turn a ground-truth box into extra RoIs."""


class Objective(nn.Module):
    """Computes the losses of the `rpn`, of the `head` or of both. The others are 0.

    The RPN of `proposer`, if one is given, makes the proposals. Approximate joint training treats them as
    constants. With `exact`, the head's losses also reach the RPN through the proposals' coordinates: by the
    positions that RoIAlign samples, and by the regression targets.

    If `is_static`, a pass has shapes that depend only on those of its inputs, and no host synchronisation.
    """

    def __init__(
        self,
        network: FasterRCNN,
        recipe: Recipe,
        operators: TrainingOperators = REFERENCE_OPERATORS,
        *,
        rpn: bool = True,
        head: bool = True,
        exact: bool = False,
        proposer: FasterRCNN | None = None,
    ) -> None:
        super().__init__()
        self.network, self.recipe, self.proposer = network, recipe, proposer
        self._trains_rpn, self._trains_head, self._is_exact = rpn, head, exact
        config, self._roi_align = network.config, network.config.roi_align
        self._propose = replace(
            config.propose, candidates=recipe.candidates, proposals=recipe.proposals, score=0.0
        )
        # The losses read few anchors. With one convolution it is cheaper to recompute those than to
        # backpropagate a gradient that is nearly all zeros through every cell.
        self._is_sparse = config.rpn_convs == 1 and not exact
        self._operators, self._layers = operators, operators.prepare_layers(network)
        self._proposer_layers = operators.prepare_layers(proposer) if proposer else None
        self._anchors_by_canvas: dict[tuple[int, ...], Tensor] = {}
        has_static_head = operators.supports_static_head(self._propose, self._roi_align, recipe.rois)
        self.is_static = has_static_head and not exact if head else operators.supports_static_rpn

    def forward(self, images: Tensor, ground_truth: BatchGroundTruth) -> Tensor:
        """Return the (4,) losses, in the order of LOSS_NAMES, of normalised (N, 3, H, W) `images`."""
        layers, proposer, sizes = self._layers, self._proposer_layers, get_canvas_sizes(images)
        features = layers.fpn(layers.backbone(images))
        table = self._operators.make_feature_table(features, static=self.is_static)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._trains_rpn and not self._is_sparse):
            rpn_inputs = proposer.fpn(proposer.backbone(images)) if proposer else features
            rpn_outputs = (proposer or layers).rpn(rpn_inputs)
        torch.clear_autocast_cache()  # The weights that it has just cast may carry no gradient.

        rpn_losses = head_losses = (images.new_zeros(()), images.new_zeros(()))
        if self._trains_rpn:
            anchors = self._get_anchors(images, rpn_outputs)
            targets = sample_anchors(anchors, ground_truth, self.recipe, sizes, self._operators)
            rpn_losses = self._run_rpn_losses(table, rpn_outputs, targets)
        if self._trains_head:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._is_exact):
                proposals, counts = self._operators.propose_boxes(self._propose, sizes, rpn_outputs)
            config, operators = self.network.config, self._operators
            rois = sample_rois(proposals, counts, ground_truth, self.recipe, sizes, config, operators)
            head_losses = self.run_head_losses(table, rois if self.is_static else rois.drop_padding())
        return torch.stack([*rpn_losses, *head_losses])

    def run_head_losses(self, table: FlatFeatureTable, rois: Targets) -> tuple[Tensor, Tensor]:
        """Pool the sampled `rois` from `table`, run the box head, and return its class and box losses."""
        spec = self._roi_align
        if spec.maximum:
            pooled = pool_rois(spec, rois.image_indices, rois.boxes, table.features[: len(spec.strides)])
        else:
            pooled = table.roi_align(spec, rois.image_indices, rois.boxes)
        logits, deltas = self._layers.box_head(pooled, rois.sample_mask)
        return compute_head_losses(logits, deltas, rois, self.recipe.box_beta)

    def _run_rpn_losses(
        self, table: FlatFeatureTable, rpn_outputs: Sequence[Tensor], targets: Targets
    ) -> tuple[Tensor, Tensor]:
        if self._is_sparse:
            objectness, deltas = self._run_sparse_rpn(table, _count_anchors(rpn_outputs), targets)
        else:
            objectness, deltas = _gather_rpn_outputs(rpn_outputs, targets)
        objectness_loss, box_loss = compute_rpn_losses(objectness, deltas, targets, self.recipe.box_beta)
        if self.recipe.rpn_lambda is None:
            return objectness_loss, box_loss
        cell_count = sum(level[:, 0].numel() for level in rpn_outputs)
        return objectness_loss, box_loss * self.recipe.rpn_lambda * targets.count_samples() / cell_count

    def _get_anchors(self, images: Tensor, rpn_outputs: Sequence[Tensor]) -> Tensor:
        """Return the (M, 4) anchors of all levels, which are computed once for each canvas."""
        canvas, sizes, anchors = tuple(images.shape[2:]), get_canvas_sizes(images), []
        if canvas not in self._anchors_by_canvas:
            for level, count in enumerate(_count_anchors(rpn_outputs)):
                grid, indices = rpn_outputs[level].shape[2:], torch.arange(count, device=sizes.device)
                anchors.append(compute_anchors(self._propose, sizes, level, grid, indices))
            self._anchors_by_canvas[canvas] = torch.cat(anchors)
        return self._anchors_by_canvas[canvas]

    def _run_sparse_rpn(
        self, table: FlatFeatureTable, anchor_counts: Sequence[int], targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """Return the RPN's (S,) objectness and (S, 4) deltas, computed only for the sampled anchors."""
        rpn, anchors_per_cell, device = self.network.rpn, self._propose.anchors_per_cell, targets.boxes.device
        level_starts = get_constant(tuple(accumulate(anchor_counts, initial=0)), torch.long, device)
        level_ids = torch.bucketize(targets.candidate_indices, level_starts, right=True) - 1
        indices = targets.candidate_indices - level_starts[level_ids]
        fpn_levels = get_constant(tuple(rpn.levels), torch.long, device)[level_ids]
        patches = table.extract_patches(fpn_levels, targets.image_indices, indices // anchors_per_cell)
        weight, bias = rpn.convs.get_parameter("0.0.weight"), rpn.convs.get_parameter("0.0.bias")
        hidden = functional.linear(_flatten_nhwc(patches), _flatten_nhwc(weight), bias)
        outputs = functional.linear(hidden.relu(), _flatten_nhwc(rpn.predict.weight), rpn.predict.bias)
        anchor_indices = (indices % anchors_per_cell)[:, None]
        delta_columns = anchors_per_cell + 4 * anchor_indices + torch.arange(4, device=device)
        return outputs.gather(1, anchor_indices)[:, 0], outputs.gather(1, delta_columns)


def get_canvas_sizes(images: Tensor) -> Tensor:
    """Return the operators' (6,) `sizes` for (N, 3, H, W) `images`, which are neither resized nor padded."""
    return get_constant(tuple(images.shape[2:]) * 3, torch.float32, images.device)


def sample_anchors(
    anchors: Tensor,
    ground_truth: BatchGroundTruth,
    recipe: Recipe,
    sizes: Tensor,
    operators: TrainingOperators = REFERENCE_OPERATORS,
) -> Targets:
    """Match and sample the (M, 4) `anchors` in each image.

    Without `recipe.border_anchors`, those that cross the border are removed before matching.
    """
    if recipe.border_anchors:
        valid_mask = anchors.new_ones(len(anchors), dtype=torch.bool)
    else:
        valid_mask = (clip_boxes(anchors, sizes) == anchors).all(1)
    candidates = anchors.expand(len(ground_truth.boxes), -1, -1)
    valid_mask = valid_mask.expand(len(candidates), -1)
    matches = operators.match_boxes(candidates, valid_mask, ground_truth, recipe.anchors)
    return sample_targets(candidates, matches, ground_truth, recipe.anchors)


def sample_rois(
    proposals: Tensor,
    counts: Tensor,
    ground_truth: BatchGroundTruth,
    recipe: Recipe,
    sizes: Tensor,
    config: ModelConfig,
    operators: TrainingOperators = REFERENCE_OPERATORS,
) -> Targets:
    """Sample each image's first `counts` of (N, R, 4) `proposals`, ground-truth boxes and jittered copies.

    The copies give the head positives before the RPN proposes any.
    """
    copies = ground_truth.boxes.repeat(1, recipe.jittered, 1)
    originals = copies.flatten(0, 1)
    jittered = clip_boxes(decode_boxes(torch.randn_like(originals) * JITTER_STD, originals), sizes)
    candidates = torch.cat([proposals, ground_truth.boxes, jittered.view_as(copies)], 1)
    proposal_mask = torch.arange(proposals.shape[1], device=counts.device) < counts[:, None]
    jittered_mask = has_min_side(jittered, 1).view(copies.shape[:2])  # A copy of padding has no area.
    valid_mask = torch.cat([proposal_mask, ground_truth.labels > 0, jittered_mask], 1)
    matches = operators.match_boxes(candidates.detach(), valid_mask, ground_truth, recipe.rois)
    return sample_targets(candidates, matches, ground_truth, recipe.rois, config.bbox_reg_weights)


def _count_anchors(rpn_outputs: Sequence[Tensor]) -> list[int]:
    return [level.shape[1:].numel() // 5 for level in rpn_outputs]


def _flatten_nhwc(values: Tensor) -> Tensor:
    """Reshape (S, C, H, W) to (S, HWC), which copies nothing in channels-last memory."""
    return values.permute(0, 2, 3, 1).flatten(1)


def _gather_rpn_outputs(rpn_outputs: Sequence[Tensor], targets: Targets) -> tuple[Tensor, Tensor]:
    levels = map(split_rpn_output, rpn_outputs)
    objectness, deltas = (torch.cat(field, 1) for field in zip(*levels, strict=True))
    indices = targets.candidate_indices.view(len(objectness), -1)
    deltas = deltas.gather(1, indices[..., None].expand(-1, -1, 4))
    return objectness.gather(1, indices).flatten(), deltas.flatten(0, 1)
