"""Launch code of epilogue.cu, for channels-last (N, C, H, W) tensors in which C is a multiple of 8."""

from collections.abc import Sequence
from ctypes import c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rcnn_runtime.cuda.launch import ALIGNMENT, ceil_div, define_struct
from rcnn_train.training.gpu.launch import BLOCK_THREADS, KernelFile, get_precision_code

MAX_BLOCK_COLUMNS = 32
"""As in the kernels."""
ROWS_PER_THREAD = 4
MAX_REDUCING_BLOCKS = 512
"""Enough to fill a large GPU. More would only lengthen the second stage of the reduction."""
MAX_GRID_HEIGHT = 65535

_Arguments = define_struct(
    **dict.fromkeys(["input", "residual", "activation", "gradient", "second_gradient", "output"], c_void_p),
    **dict.fromkeys(["image_mask", "partial_sums", "coefficients", "weight", "bias"], c_void_p),
    **dict.fromkeys(["weight_gradient", "bias_gradient"], c_void_p),
    **dict.fromkeys(["running_mean", "running_variance", "batch_count"], c_void_p),
    **dict.fromkeys(["row_count", "depth", "channels", "image_rows", "partial_count"], c_int),
    **dict.fromkeys(["residual_width", "relu", "precision"], c_int),
    **dict.fromkeys(["momentum", "epsilon"], c_float),
)
EPILOGUE_KERNELS = KernelFile(
    "epilogue.cu",
    _Arguments,
    *("apply_epilogue", "sum_statistics", "finish_statistics"),
    *("mask_gradient", "finish_gradient", "backpropagate_norm"),
)


class BatchStatistics(NamedTuple):
    """What the backward pass of a batch norm needs."""

    input: Tensor
    coefficients: Tensor
    image_mask: Tensor | None


def to_channels_last(tensor: Tensor) -> Tensor:
    """Return the (N, C, H, W) `tensor`, copied if it is not contiguous in NHWC order."""
    return tensor.contiguous(memory_format=torch.channels_last)


def apply_epilogue(
    values: Tensor, output: Tensor, residual: Tensor | None, *, relu: bool, **affine: Tensor | None
) -> Tensor:
    """Write and return `output`, which may be `values`. `affine` is a `bias` or a norm's `coefficients`.

    A `residual` of half the height and width is upsampled by repeating its cells.
    """
    residual_width = residual.shape[3] if residual is not None and residual.shape != values.shape else 0
    fields = {"residual": residual, "residual_width": residual_width, "relu": relu, **affine}
    _Matrix(values).launch_rows("apply_epilogue", input=values, output=output, **fields)
    return output


def compute_statistics(values: Tensor, norm: nn.BatchNorm2d, image_mask: Tensor | None) -> BatchStatistics:
    """Compute the statistics of the images in the (N,) `image_mask`, and update those that `norm` tracks."""
    matrix = _Matrix(values, reduces=True)
    statistics = BatchStatistics(values, norm.weight.new_empty(6, matrix.channels), image_mask)
    matrix.launch_rows("sum_statistics", **statistics._asdict())
    matrix.launch_channels(
        "finish_statistics",
        **statistics._asdict(),
        weight=norm.weight,
        bias=norm.bias,
        running_mean=norm.running_mean,
        running_variance=norm.running_var,
        batch_count=norm.num_batches_tracked,
        momentum=norm.momentum,
        epsilon=norm.eps,
    )
    return statistics


def mask_gradient(
    gradients: Sequence[Tensor | None],
    activation: Tensor | None,
    *,
    reduce: bool,
    statistics: BatchStatistics | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Add up to two `gradients`, and zero the sum where the ReLU's `activation` is 0.

    Returns that sum, then the gradients of the weight and the bias, or None without `reduce`. The weight is
    a batch norm's, and its gradient is written only if `statistics` are given.
    """
    first, *rest = (to_channels_last(gradient) for gradient in gradients if gradient is not None)
    output = torch.empty_like(first) if rest or activation is not None else None
    matrix, norm_fields = _Matrix(first, reduces=reduce), statistics._asdict() if statistics else {}
    if reduce or output is not None:
        fields = {"gradient": first, "second_gradient": rest[0] if rest else None, **norm_fields}
        matrix.launch_rows("mask_gradient", activation=activation, output=output, **fields)
    masked = first if output is None else output
    if not reduce:
        return masked, None, None
    weight_gradient, bias_gradient = (first.new_empty(matrix.channels, dtype=torch.float32) for _ in range(2))
    matrix.launch_channels(
        "finish_gradient", weight_gradient=weight_gradient, bias_gradient=bias_gradient, **norm_fields
    )
    return masked, weight_gradient, bias_gradient


def backpropagate_norm(gradient: Tensor, statistics: BatchStatistics) -> Tensor:
    """Return the gradient of a batch norm's input, after `mask_gradient` has reduced with `statistics`."""
    output = torch.empty_like(gradient)
    _Matrix(gradient).launch_rows(
        "backpropagate_norm", gradient=gradient, output=output, **statistics._asdict()
    )
    return output


class _Matrix:
    """The launch geometry for tensors like `tensor`. With `reduces`, it owns the partial sums."""

    def __init__(self, tensor: Tensor, *, reduces: bool = False) -> None:
        image_count, self.channels, height, width = tensor.shape
        row_count, depth = image_count * height * width, self.channels * tensor.itemsize // ALIGNMENT
        block_rows = BLOCK_THREADS // min(depth, MAX_BLOCK_COLUMNS)
        grid_width = ceil_div(depth, MAX_BLOCK_COLUMNS)
        max_height = ceil_div(MAX_REDUCING_BLOCKS, grid_width) if reduces else MAX_GRID_HEIGHT
        grid_height = min(max(ceil_div(row_count, block_rows * ROWS_PER_THREAD), 1), max_height)
        self._grid, self._device = (grid_width, grid_height), tensor.device
        sums_shape = (2, self.channels, grid_height)
        self._fields = {
            "partial_sums": tensor.new_empty(sums_shape, dtype=torch.float32) if reduces else None,
            "row_count": row_count,
            "depth": depth,
            "channels": self.channels,
            "image_rows": height * width,
            "partial_count": grid_height,
            "precision": get_precision_code(tensor.dtype),
        }

    def launch_rows(self, name: str, **fields: Any) -> None:
        EPILOGUE_KERNELS.launch_kernel(name, self._grid, self._device, **self._fields, **fields)

    def launch_channels(self, name: str, **fields: Any) -> None:
        EPILOGUE_KERNELS.launch_kernel(name, (self.channels // 8,), self._device, **self._fields, **fields)
