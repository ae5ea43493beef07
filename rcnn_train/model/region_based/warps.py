"""R-CNN's transformations of a region into a square network input (Girshick et al., 2014, appendix A)."""

import torch
from torch import Tensor
from torchvision.ops import roi_align

from rcnn_runtime.models.config import ModelConfig


def compute_warp_windows(boxes: Tensor, config: ModelConfig) -> Tensor:
    """Return the (S, 4) image windows, context included, that the warps of (S, 4) `boxes` sample."""
    half_sizes = _compute_half_sizes(boxes)
    if config.warp != "stretch":
        half_sizes = half_sizes.amax(1, keepdim=True)
    half_sizes = half_sizes * config.warp_size / (config.warp_size - 2 * config.warp_context)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], 1)


def warp_regions(images: Tensor, image_indices: Tensor, boxes: Tensor, config: ModelConfig) -> Tensor:
    """Warp (S, 4) `boxes` of the normalised (N, 3, H, W) `images` at (S,) `image_indices`.

    Returns (S, 3, `warp_size`, `warp_size`). Masked pixels and those outside the image are 0, the mean
    colour.
    """
    size, windows = config.warp_size, compute_warp_windows(boxes, config)
    # RoIAlign takes more samples in a larger region, so shrinking one does not alias.
    warps = roi_align(images.float(), torch.cat([image_indices[:, None], windows], 1), size, aligned=True)
    if config.warp == "square-alone":
        half_sizes = _compute_half_sizes(boxes)
        visible_radii = half_sizes / _compute_half_sizes(windows) * size / 2 + config.warp_context
        distances = (torch.arange(size, device=boxes.device) + 0.5 - size / 2).abs()
        column_mask, row_mask = (distances <= visible_radii.clamp(min=0.5)[..., None]).unbind(1)
        warps *= row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return warps.contiguous(memory_format=torch.channels_last)


def _compute_half_sizes(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]) / 2
