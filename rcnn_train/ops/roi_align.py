"""The PyramidRoIAlign operator, which pools each proposal from the FPN level that matches its size."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import roi_align, roi_pool

from rcnn_runtime.models.operators import PyramidRoIAlign


def assign_fpn_levels(spec: PyramidRoIAlign, boxes: Tensor) -> Tensor:
    """Return the (M,) indices into `spec.strides` for (M, 4) `boxes`, by equation 1 of the FPN paper."""
    box_sizes = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
    levels = (spec.canonical_level + torch.log2(box_sizes / spec.canonical_size) + 1e-6).floor()
    return (levels - spec.finest_level).clamp(0, len(spec.strides) - 1).long()


def pyramid_roi_align(
    spec: PyramidRoIAlign, proposals: Tensor, counts: Tensor, features: Sequence[Tensor]
) -> Tensor:
    """Pool the first (N,) `counts` of (N, R, 4) `proposals` from the (N, C, H, W) `features` of each level.

    Returns (sum of counts, C, P, P), in the dtype of `features`.
    """
    is_valid = torch.arange(proposals.shape[1], device=counts.device) < counts[:, None]
    return pool_rois(spec, is_valid.nonzero()[:, 0], proposals[is_valid], features)


def pool_rois(
    spec: PyramidRoIAlign, image_indices: Tensor, boxes: Tensor, features: Sequence[Tensor]
) -> Tensor:
    """Pool (S, 4) `boxes` of the images at (S,) `image_indices` to (S, C, P, P), by RoIAlign or RoIPool.

    Gradients reach `features`, and not `boxes`.
    """
    rois, dtype = torch.cat([image_indices[:, None], boxes.detach()], 1), features[0].dtype

    def pool_level(level: int, rois: Tensor) -> Tensor:
        feature_map, scale = features[level].float(), 1 / spec.strides[level]
        if spec.maximum:
            return roi_pool(feature_map, rois, spec.bins, scale).to(dtype)
        return roi_align(feature_map, rois, spec.bins, scale, spec.samples, bool(spec.aligned)).to(dtype)

    if len(features) == 1:
        return pool_level(0, rois)
    level_ids = assign_fpn_levels(spec, rois[:, 1:])
    pooled = features[0].new_zeros(len(rois), features[0].shape[1], spec.bins, spec.bins)
    for level in range(len(spec.strides)):
        pooled[level_ids == level] = pool_level(level, rois[level_ids == level])
    return pooled
