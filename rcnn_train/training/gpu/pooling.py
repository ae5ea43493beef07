"""`FlatFeatureTable` on the RoIAlign kernel and on its backward kernel in pooling.cu."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from rcnn_runtime.cuda.launch import ALIGNMENT, FeatureMap, ceil_div, define_struct
from rcnn_runtime.cuda.roi_align import RoIAlignArguments, RoIAlignKernels
from rcnn_runtime.models.operators import PyramidRoIAlign
from rcnn_train.ops.constants import get_constant
from rcnn_train.training.gpu.launch import (
    BLOCK_THREADS,
    PRECISIONS,
    KernelFile,
    get_precision_code,
    use_device,
)
from rcnn_train.training.pooling import FlatFeatureTable

_Arguments = define_struct(forward=RoIAlignArguments, footprints=c_void_p, image_count=c_int, precision=c_int)
POOLING_KERNELS = KernelFile("pooling.cu", _Arguments, "find_footprints", "roi_align_backward")


class KernelFeatureTable(FlatFeatureTable):
    """The table keeps the features' dtype. No gradient reaches the boxes."""

    def __init__(self, features: Sequence[Tensor]) -> None:
        super().__init__(features, features[0].dtype)

    def roi_align(self, spec: PyramidRoIAlign, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """(S, 4) `boxes` are in the order of their images, and each image has the same number."""
        grids = [level.shape[2:] for level in self.features[: len(spec.strides)]]
        return _RoIAlign.apply(self.table, boxes.view(len(self.features[0]), -1, 4), spec, grids)

    def _read_rows(self, rows: Tensor, mask: Tensor) -> Tensor:
        self.table, values = _SelectRows.apply(self.table, rows.flatten())
        return (values.unflatten(0, rows.shape) * mask[..., None]).permute(0, 3, 1, 2)


class _SelectRows(torch.autograd.Function):
    """`index_select` that also passes the table on, so that its gradient joins RoIAlign's in place.

    Two dense gradients and their sum would be three more passes over the largest tensor of the step.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        return table.detach(), table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        table_gradient, row_gradient = gradients
        return table_gradient.index_add_(0, ctx.saved_tensors[0], row_gradient), None


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, boxes: Tensor, spec: PyramidRoIAlign, grids: list[torch.Size]
    ) -> Tensor:
        ctx.save_for_backward(boxes)
        ctx.kernels = RoIAlignKernels(spec, PRECISIONS[table.dtype])
        ctx.grids, ctx.table_shape = grids, table.shape
        shape = (boxes.shape[:2].numel(), table.shape[1], spec.bins, spec.bins)
        pooled = torch.empty(shape, dtype=table.dtype, device=table.device, memory_format=torch.channels_last)
        with use_device(table.device) as stream:
            ctx.kernels.load()
            ctx.kernels.launch(stream=stream, **_describe_operands(table, grids, boxes, pooled))
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (boxes,), gradient = ctx.saved_tensors, gradients[0].contiguous(memory_format=torch.channels_last)
        image_count, roi_count, _ = boxes.shape
        cell_count = sum(grid.numel() for grid in ctx.grids)
        table_gradient = gradient.new_empty(ctx.table_shape)
        table_gradient[image_count * cell_count :].zero_()  # The levels that only the RPN reads.
        operands = _describe_operands(table_gradient, ctx.grids, boxes, gradient)
        fields = {
            "forward": ctx.kernels.make_arguments(**operands),
            "footprints": boxes.new_empty((image_count, len(ctx.grids), roi_count), dtype=torch.long),
            "image_count": image_count,
            "precision": get_precision_code(gradient.dtype),
        }
        roi_grid = (ceil_div(roi_count, BLOCK_THREADS), image_count)
        POOLING_KERNELS.launch_kernel("find_footprints", roi_grid, boxes.device, **fields)
        warps_per_cell = ceil_div(gradient.shape[1] * gradient.itemsize, 32 * ALIGNMENT)
        cell_grid = (image_count * ceil_div(cell_count, BLOCK_THREADS // 32), warps_per_cell)
        POOLING_KERNELS.launch_kernel("roi_align_backward", cell_grid, boxes.device, **fields)
        return table_gradient, None, None, None


def _describe_operands(
    table: Tensor, grids: list[torch.Size], boxes: Tensor, pooled: Tensor
) -> dict[str, Any]:
    """Return the parameters of `RoIAlignKernels.make_arguments` for (N, R, 4) `boxes`."""
    (image_count, roi_count, _), channels = boxes.shape, table.shape[1]
    feature_maps, first_row = [], 0
    for height, width in grids:
        feature_maps.append(FeatureMap(table[first_row].data_ptr(), height, width, channels))
        first_row += image_count * height * width
    return {
        "batch": image_count,
        "rois": roi_count,
        "channels": channels,
        "proposals": boxes.data_ptr(),
        "count": get_constant((roi_count,) * image_count, torch.int32, boxes.device).data_ptr(),
        "feature_maps": feature_maps,
        "features": pooled.data_ptr(),
        "channels_last": True,
    }
