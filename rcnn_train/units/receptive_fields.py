"""The receptive fields of pool5 units. Boxes are xyxy, as fractions of the tile that shows a region."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rcnn_runtime.models.config import Size
from rcnn_train.model import Network

CANVAS_SIZE = 512
"""The side in pixels of the input on which a backbone's receptive field is measured."""
UNIT_BOX = np.array([0.0, 0, 1, 1])


class Outlines(NamedTuple):
    """The (4,) boxes to draw on a tile."""

    field: np.ndarray | None
    """The receptive field, if it is known."""
    bin: np.ndarray | None
    """The RoI pooling bin, if the unit pools from a feature map of the whole image."""


class ReceptiveField:
    """The receptive field of the units in one pooling bin.

    Args:
        network: The model.
        bin_position: The bin's row and column.
        margin: The fraction of a tile that is context, on each side of the region.
    """

    def __init__(self, network: Network, bin_position: tuple[int, int], margin: float) -> None:
        self._config = config = network.config
        row, column = bin_position
        self._scale = 1 - 2 * margin
        self._bin = margin + self._scale * np.array([column, row, column + 1, row + 1]) / config.roi_size
        self._warp_field = self._cell_padding = None
        if config.system == "rcnn":
            self._warp_field = _measure_field(
                network,
                lambda features: functional.adaptive_max_pool2d(features, config.roi_size)[..., row, column],
                config.warp_size,
            )
        elif not config.pyramid:
            stride = config.trunk_strides[0]
            cell = CANVAS_SIZE // 2 // stride
            field = _measure_field(network, lambda features: features[..., cell, cell], CANVAS_SIZE)
            if field is not None:
                # The signed pixels from a cell's edges to its field's, or infinity at the canvas's edge.
                padding = field * CANVAS_SIZE - (cell + UNIT_BOX) * stride
                self._cell_padding = np.where(field == UNIT_BOX, np.copysign(np.inf, UNIT_BOX - 0.5), padding)

    def compute_outlines(self, box: np.ndarray, image_size: Size) -> Outlines:
        """Return the outlines for the region with the (4,) xyxy `box`, in pixels of an image of that size."""
        if self._config.system == "rcnn":
            return Outlines(self._warp_field, None)
        if self._cell_padding is None:
            return Outlines(None, self._bin)
        region_size = (box[2:] - box[:2]) * self._config.compute_sizes(image_size).resized / image_size
        field = self._bin + self._cell_padding * self._scale / np.tile(region_size, 2)
        return Outlines(field.clip(0, 1), self._bin)


def _measure_field(network: Network, select: Callable[[Tensor], Tensor], side: int) -> np.ndarray | None:
    """Return the bounding box of the input pixels with a non-zero gradient, or None if there are none.

    This works for any backbone: with many channels, each path passes the ReLUs in at least one.

    Args:
        network: The model whose backbone is measured.
        select: Takes the backbone's first (1, C, H, W) feature map, and returns the values to differentiate.
        side: The side in pixels of the square input. The (4,) result is in fractions of it.
    """
    noise = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    noise = noise.to(network.head.logits.weight.device).requires_grad_()
    # cuDNN's FFT convolutions would turn exact zeros into rounding errors.
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        (gradient,) = torch.autograd.grad(select(network.trunk(noise)[0]).square().sum(), noise)
    rows, columns = np.nonzero(gradient[0].any(0).cpu().numpy())
    if not len(rows):
        return None
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / side
