"""The training forward pass of the architectures that classify selective search's regions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn_train.model.region_based.networks import RegionNetwork, SvmHead
from rcnn_train.ops.boxes import count_rows, pad_rows
from rcnn_train.training.losses import compute_head_losses
from rcnn_train.training.matching import BatchGroundTruth
from rcnn_train.training.objective import get_canvas_sizes, sample_rois
from rcnn_train.training.operators import REFERENCE_OPERATORS, TrainingOperators
from rcnn_train.training.presets import Recipe


class RegionObjective(nn.Module):
    """Fast R-CNN's multi-task loss or, where SVMs and regressors follow, the softmax loss alone."""

    is_static = False

    def __init__(
        self, network: RegionNetwork, recipe: Recipe, operators: TrainingOperators = REFERENCE_OPERATORS
    ) -> None:
        super().__init__()
        self.network, self.recipe, self._operators = network, recipe, operators

    def forward(self, images: Tensor, ground_truth: BatchGroundTruth, *regions: Tensor) -> Tensor:
        """Return the (4,) losses of normalised (N, 3, H, W) `images`, each with its (M, 4) `regions`."""
        network, recipe, head, sizes = self.network, self.recipe, self.network.head, get_canvas_sizes(images)
        proposals, counts = pad_rows(regions, max(map(len, regions))), count_rows(regions)
        rois = sample_rois(proposals, counts, ground_truth, recipe, sizes, network.config, self._operators)
        rois = rois.drop_padding()
        pooled = network.pool_regions(network.compute_shared_features(images), rois.image_indices, rois.boxes)
        zero = images.new_zeros(())
        if isinstance(head, SvmHead):
            logits = head.logits(head.extract_features(pooled)).float()
            class_loss = functional.cross_entropy(logits, rois.labels, reduction="sum") / rois.count_samples()
            return torch.stack([zero, zero, class_loss, zero])
        logits, deltas = head(pooled)
        return torch.stack([zero, zero, *compute_head_losses(logits, deltas, rois, recipe.box_beta)])
