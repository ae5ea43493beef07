"""Launch code of hopper.cu, the half-precision convolution for sm 90."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_ubyte, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rcnn_runtime.cuda import driver
from rcnn_runtime.cuda.launch import ceil_div, check_aligned, check_limits, define_struct, load_module
from rcnn_train.backend.cuda.layers import ACTIVATIONS, Geometry, Queue

SOURCE = Path(__file__).with_name("hopper.cu")
STEP_CHANNELS, ROW_BYTES, MAX_STAGES = 64, 128, 12
SHARED_BYTES = 228 * 1024
"""Of a multiprocessor. The driver takes 1,024 of them for each block."""
LOAD_LATENCY = 1.0
"""Microseconds from the start of a tensor copy to its use."""
_OVERHEAD_BYTES = 1024 + 16 * MAX_STAGES
"""A block's alignment gap and barriers."""

_TensorMap = c_ubyte * 128
_Operand = define_struct(
    **dict.fromkeys(["chunk_count", "kernel_height", "kernel_width", "stride", "padding", "dilation"], c_int),
    is_matrix=c_int,
)
_Arguments = define_struct(
    input_maps=_TensorMap * 2,
    weight_map=_TensorMap,
    operands=_Operand * 2,
    **dict.fromkeys(["bias", "residual", "output"], c_void_p),
    **dict.fromkeys(["row_count", "height", "width", "vector_count", "step_count", "stage_count"], c_int),
    **dict.fromkeys(["tile_count", "column_tile_count", "staging_offset", "barrier_offset"], c_int),
    **dict.fromkeys(["residual_shift", "activation"], c_int),
)


class Tiling(NamedTuple):
    rows: int
    columns: int
    blocks_per_multiprocessor: int
    """Each block gets this fraction of the shared memory."""
    is_persistent: bool
    """Whether a block computes several tiles, so that their loads and stores overlap."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}/{self.blocks_per_multiprocessor}{'p' * self.is_persistent}"


TILINGS = {
    str(tiling := Tiling(rows, columns, block_count, is_persistent)): tiling
    for rows, columns, max_block_count in (
        *((64, 64, 4), (128, 64, 3), (64, 128, 3), (128, 128, 2), (192, 128, 1)),
        *((256, 128, 1), (64, 256, 2), (128, 256, 1)),
    )
    for block_count in range(1, max_block_count + 1)
    for is_persistent in (False, True)
}


def is_supported(geometry: Geometry, input_channels: int) -> bool:
    """Whether the tensor copies can address this layer's input."""
    steps_are_equal = all(
        len(set(values)) == 1
        for values in (geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)
    )
    extent = max(geometry.kernel) * geometry.dilation[0]
    is_in_range = geometry.stride[0] <= 8 and geometry.padding[0] < extent <= 127
    return geometry.groups == 1 and input_channels % 8 == 0 and steps_are_equal and is_in_range


def pack_weights(weights: Sequence[Tensor]) -> Tensor:
    """Each operand's (O, I, kH, kW) weights as one (O, 64 * steps) matrix, in the kernel's order of steps."""
    taps = [weight.permute(0, 2, 3, 1) for weight in weights]
    return torch.cat([functional.pad(tap, (0, -tap.shape[3] % STEP_CHANNELS)).flatten(1) for tap in taps], 1)


def pack_bias(bias: Tensor) -> Tensor:
    """The (O,) bias in float32, padded to whole tiles."""
    return functional.pad(bias.float(), (0, -len(bias) % 256))


class Problem(NamedTuple):
    """What decides a tiling's speed."""

    row_count: int
    column_count: int
    step_count: int
    has_residual: bool


def describe_problem(output_shape: Sequence[int], weights: Tensor, residual: Tensor | None) -> Problem:
    """The matrix product behind a convolution with this (N, C, H, W) output and these packed weights."""
    batch, channels, height, width = output_shape
    return Problem(batch * height * width, channels, weights.shape[1] // STEP_CHANNELS, residual is not None)


class _Layout(NamedTuple):
    block_count: int
    tile_count: int
    stage_count: int
    staging_offset: int
    barrier_offset: int


@lru_cache(maxsize=4096)
def _plan_layout(problem: Problem, tiling: Tiling, multiprocessor_count: int) -> _Layout | None:
    """None if the tiling does not fit in shared memory, or is the same as another one."""
    tile_count = ceil_div(problem.row_count, tiling.rows) * ceil_div(problem.column_count, tiling.columns)
    resident_count = multiprocessor_count * tiling.blocks_per_multiprocessor
    if tiling.is_persistent and tile_count <= resident_count:
        return None
    stage_bytes, staging_bytes = (tiling.rows + tiling.columns) * ROW_BYTES, 2 * tiling.rows * tiling.columns
    has_separate_staging = tiling.is_persistent or problem.has_residual
    free_bytes = SHARED_BYTES // tiling.blocks_per_multiprocessor - 1024 - _OVERHEAD_BYTES
    stage_count = min((free_bytes - has_separate_staging * staging_bytes) // stage_bytes, MAX_STAGES)
    if not tiling.is_persistent:
        stage_count = min(stage_count, problem.step_count)
    if stage_count < min(problem.step_count, 2):
        return None
    staging_offset = stage_count * stage_bytes if has_separate_staging else 0
    barrier_offset = max(stage_count * stage_bytes, staging_offset + staging_bytes)
    block_count = resident_count if tiling.is_persistent else tile_count
    return _Layout(block_count, tile_count, stage_count, staging_offset, barrier_offset)


@lru_cache(maxsize=4096)
def _rank_tilings(problem: Problem, multiprocessor_count: int) -> list[Tiling]:
    times = {
        tiling: _estimate_microseconds(problem, tiling, layout, multiprocessor_count)
        for tiling in TILINGS.values()
        if tiling.columns < 2 * max(problem.column_count, 64)
        and (layout := _plan_layout(problem, tiling, multiprocessor_count))
    }
    return sorted(times, key=times.__getitem__)


def _estimate_microseconds(
    problem: Problem, tiling: Tiling, layout: _Layout, multiprocessor_count: int
) -> float:
    """The time of the busiest multiprocessor, from the H100's rates."""
    tile_count, tile_area = ceil_div(layout.tile_count, multiprocessor_count), tiling.rows * tiling.columns
    resident_count = min(tile_count, tiling.blocks_per_multiprocessor)
    product_time, copy_time = tile_area / 50_000, (tiling.rows + tiling.columns) / 800
    step_time = max(product_time, copy_time, LOAD_LATENCY / (layout.stage_count * resident_count))
    # Resident blocks hide one another's first loads and last stores.
    exposed_time = tile_area / 25_000 + (0 if tiling.is_persistent else LOAD_LATENCY)
    return tile_count * (problem.step_count * step_time + exposed_time / resident_count)


@lru_cache(maxsize=4096)
def _encode_matrix(pointer: int, row_count: int, column_count: int, tile_rows: int) -> ctypes.Array:
    api = driver.import_bindings()
    dimensions = [api.cuuint64_t(column_count), api.cuuint64_t(row_count)]
    box = [api.cuuint32_t(STEP_CHANNELS), api.cuuint32_t(tile_rows)]
    strides, steps = [api.cuuint64_t(2 * column_count)], [api.cuuint32_t(1)] * 2
    return _encode_tensor_map("cuTensorMapEncodeTiled", 2, pointer, dimensions, strides, box, steps)


@lru_cache(maxsize=4096)
def _encode_windows(pointer: int, shape: Sequence[int], geometry: Geometry, tile_rows: int) -> ctypes.Array:
    api, (batch, channels, height, width) = driver.import_bindings(), shape
    padding, stride, dilation = geometry.padding[0], geometry.stride[0], geometry.dilation[0]
    dimensions = list(map(api.cuuint64_t, (channels, width, height, batch)))
    strides = [api.cuuint64_t(2 * channels * cell_count) for cell_count in (1, width, width * height)]
    # These bound the windows' top left corners, relative to the map's first and last cell.
    corners = [-padding] * 2, [padding - (side - 1) * dilation for side in reversed(geometry.kernel)]
    steps = list(map(api.cuuint32_t, (1, stride, stride, 1)))
    box = STEP_CHANNELS, tile_rows
    return _encode_tensor_map(
        "cuTensorMapEncodeIm2col", 4, pointer, dimensions, strides, *corners, *box, steps
    )


def _encode_tensor_map(function: str, *arguments: object) -> ctypes.Array:
    api = driver.import_bindings()
    tensor_map = driver.call(
        function,
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        *arguments,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return _TensorMap.from_buffer_copy(_TensorMap.from_address(tensor_map.getPtr()))


class HopperKernels:
    """The kernels, loaded on the current GPU."""

    def __init__(self) -> None:
        self._module = load_module(SOURCE, "convolve_64", "convolve_128", "convolve_256")
        self._module.allow_shared_bytes(SHARED_BYTES - 1024)
        self._multiprocessor_count = driver.get_current_gpu().multiprocessor_count

    def list_tilings(self, problem: Problem) -> list[Tiling]:
        """The tilings that can compute `problem`, by rising estimated time."""
        return _rank_tilings(problem, self._multiprocessor_count)

    def convolve(
        self,
        operands: Sequence[tuple[Tensor, Geometry]],
        weights: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        activation: str | None,
        output: Tensor,
        tiling: Tiling | None,
        queue: Queue,
    ) -> None:
        """output = activation(the sum of the operands' convolutions + bias + residual).

        The maps are channels-last (N, C, H, W), and `weights` and `bias` are packed. A `residual` of half the
        output's height and width is enlarged by repeating its cells. Without a `tiling`, it takes the first
        of `list_tilings`.
        """
        (_, channels, height, width), problem = (
            output.shape,
            describe_problem(output.shape, weights, residual),
        )
        tiling = tiling or self.list_tilings(problem)[0]
        layout = _plan_layout(problem, tiling, self._multiprocessor_count)
        assert layout
        check_limits(cells_in_a_map=(problem.row_count, 2**30))
        pointers = bias.data_ptr(), 0 if residual is None else residual.data_ptr(), output.data_ptr()
        check_aligned(*pointers)
        arguments = _Arguments(
            *((), _encode_matrix(weights.data_ptr(), *weights.shape, tiling.columns), (), *pointers),
            *(problem.row_count, height, width, channels // 8, problem.step_count, layout.stage_count),
            *(
                layout.tile_count,
                ceil_div(channels, tiling.columns),
                layout.staging_offset,
                layout.barrier_offset,
            ),
            residual_shift=residual is not None and residual.shape != output.shape,
            activation=ACTIVATIONS.index(activation),
        )
        for index, (features, geometry) in enumerate(operands):
            arguments.input_maps[index] = (
                _encode_matrix(features.data_ptr(), problem.row_count, features.shape[1], tiling.rows)
                if geometry.is_pointwise
                else _encode_windows(features.data_ptr(), features.shape, geometry, tiling.rows)
            )
            arguments.operands[index] = _Operand(
                *(ceil_div(features.shape[1], STEP_CHANNELS), *geometry.kernel, geometry.stride[0]),
                *(geometry.padding[0], geometry.dilation[0], geometry.is_pointwise),
            )
        shape = (layout.block_count,), 2 * tiling.rows + 32
        shared_bytes = layout.barrier_offset + _OVERHEAD_BYTES
        self._module.launch(
            f"convolve_{tiling.columns}", *shape, arguments, queue.stream, shared_bytes, overlap=queue.overlap
        )
