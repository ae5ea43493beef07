"""The implementations of a fused convolution: the project's kernels where they apply, else the libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rcnn_train.backend.cuda import hopper
from rcnn_train.backend.cuda.layers import (
    MAX_STEM_CHANNELS,
    LayerKernels,
    Queue,
    allocate_features,
    pack_stem_weights,
)
from rcnn_train.backend.cuda.lowering import Convolution, is_depthwise

MAX_TIMED_TILINGS = 10
MIN_CUBLAS_INPUTS = 4096
"""A fully connected layer with so many inputs is faster in cuBLAS, which splits its sums among blocks."""


class Toolkit(NamedTuple):
    """What the implementations are built with."""

    kernels: LayerKernels
    hopper_kernels: hopper.HopperKernels | None
    upload: Callable[[np.ndarray], Tensor]
    """Copies an array to the GPU, in the network's type."""


def to_channels_last(features: Tensor) -> Tensor:
    """Return (N, C, H, W) `features` in channels-last memory, without a copy if it is already."""
    return features.contiguous(memory_format=torch.channels_last)


class FusedConvolution(ABC):
    """One `Convolution` with its weights on the GPU. `inputs` are the tensors that `layer.inputs` names."""

    def __init__(self, layer: Convolution, weights: Sequence[Tensor], toolkit: Toolkit) -> None:
        self._geometries = [operand.geometry for operand in layer.operands]
        self._activation, self._is_pooled = layer.activation, layer.is_pooled
        self._flattens_input, self._enlarges_residual = layer.flattens_input, layer.enlarges_residual
        self._kernels, self._bias = toolkit.kernels, toolkit.upload(layer.bias)
        self._channel_count = len(layer.bias)
        self.signature = type(self), *self._geometries, self._activation
        """Layers with the same signature and shapes run equally fast."""
        self._prepare_weights(layer, weights, toolkit)

    @abstractmethod
    def _prepare_weights(self, layer: Convolution, weights: Sequence[Tensor], toolkit: Toolkit) -> None: ...

    @abstractmethod
    def _compute_output(self, inputs: Sequence[Tensor], method: str | None, queue: Queue) -> Tensor: ...

    def _list_methods(self, inputs: Sequence[Tensor], queue: Queue) -> list[str]:
        return []

    def __call__(self, inputs: Sequence[Tensor], method: str | None, queue: Queue) -> Tensor:
        """`method` is one of `list_methods`, or None for a choice that needs no timing."""
        return self._compute_output(self._arrange_inputs(inputs), method, queue)

    def list_methods(self, inputs: Sequence[Tensor], queue: Queue) -> list[str]:
        """The methods that are worth timing for inputs of these shapes."""
        return self._list_methods(self._arrange_inputs(inputs), queue)

    def _arrange_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Channels-last, with a residual of the output's shape or, if it is enlarged, of half its sides."""
        if self._flattens_input:
            inputs = [inputs[0].permute(0, 2, 3, 1).reshape(len(inputs[0]), -1, 1, 1), *inputs[1:]]
        if len(inputs) > len(self._geometries):
            shape, residual = self._compute_output_shape(inputs), inputs[-1]
            scale = 1 + self._enlarges_residual
            if (*residual.shape[:2], *(scale * side for side in residual.shape[2:])) != shape:
                residual = functional.interpolate(residual, scale_factor=scale) if scale > 1 else residual
                inputs = [*inputs[:-1], residual.expand(shape)]
        return list(map(to_channels_last, inputs))

    def _compute_output_shape(self, inputs: Sequence[Tensor]) -> tuple[int, ...]:
        return self._geometries[0].compute_output_shape(inputs[0], self._channel_count)

    def _get_residual(self, inputs: Sequence[Tensor]) -> Tensor | None:
        return inputs[-1] if len(inputs) > len(self._geometries) else None


class StemConvolution(FusedConvolution):
    def _prepare_weights(self, layer: Convolution, weights: Sequence[Tensor], toolkit: Toolkit) -> None:
        self._weights, self._bias = pack_stem_weights(weights[0]), self._bias.float()

    def _compute_output(self, inputs: Sequence[Tensor], method: str | None, queue: Queue) -> Tensor:
        options = self._activation, self._is_pooled, queue
        return self._kernels.convolve_stem(inputs[0], self._weights, self._bias, *options)


class DepthwiseConvolution(FusedConvolution):
    def _prepare_weights(self, layer: Convolution, weights: Sequence[Tensor], toolkit: Toolkit) -> None:
        self._parameters = [weights[0].flatten(1).T.contiguous(), self._bias]
        for dense in layer.excitation or ():
            self._parameters += [toolkit.upload(dense.operands[0].weight), toolkit.upload(dense.bias).float()]

    def _compute_output(self, inputs: Sequence[Tensor], method: str | None, queue: Queue) -> Tensor:
        options = self._parameters, self._activation, queue
        return self._kernels.convolve_depthwise(inputs[0], self._geometries[0], *options)


class LibraryConvolution(FusedConvolution):
    """The methods are cuBLAS with its bias and ReLU, cuDNN's fused convolution, and cuDNN's plain one
    followed by the epilogue kernel.
    """

    def _prepare_weights(self, layer: Convolution, weights: Sequence[Tensor], toolkit: Toolkit) -> None:
        self._weights = list(map(to_channels_last, weights))
        self._options: list[tuple] = [
            (one.stride, one.padding[:2], one.dilation, one.groups) for one in self._geometries
        ]
        is_product = self._geometries[0].is_pointwise and len(layer.inputs) == 1
        self._default_method = "cublas" if is_product and self._activation in (None, "relu") else "epilogue"

    def _list_methods(self, inputs: Sequence[Tensor], queue: Queue) -> list[str]:
        methods = list(dict.fromkeys([self._default_method, "epilogue"]))
        is_fusable = self._activation == "relu" and not self._enlarges_residual
        return [*methods, "cudnn"] if is_fusable and self._is_cudnn_correct(inputs, queue) else methods

    def _is_cudnn_correct(self, inputs: Sequence[Tensor], queue: Queue) -> bool:
        expected = self._compute_output(inputs, "epilogue", queue)
        # With no residual, PyTorch has cuDNN add zero times the unwritten output, which gets this memory.
        allocate_features(self._compute_output_shape(inputs), expected).fill_(torch.nan)
        try:
            actual = self._compute_output(inputs, "cudnn", queue)
        except RuntimeError:  # It has no fused kernel for some layers on some GPUs.
            return False
        return bool(actual.sub_(expected).abs_().max() <= 0.01 * expected.max())

    def _compute_output(self, inputs: Sequence[Tensor], method: str | None, queue: Queue) -> Tensor:
        features, weight, options = inputs[0], self._weights[0], self._options[0]
        residual = self._get_residual(inputs)
        if len(self._weights) > 1:
            residual = to_channels_last(
                functional.conv2d(inputs[1], self._weights[1], None, *self._options[1])
            )
        method = method or self._default_method
        if method == "cublas":
            cells = features.permute(0, 2, 3, 1)
            multiply = torch._addmm_activation if self._activation else torch.addmm
            rows = multiply(self._bias, cells.flatten(0, 2), weight.flatten(1).T)
            output = rows.unflatten(0, cells.shape[:3]).permute(0, 3, 1, 2)
        elif method == "cudnn" and residual is None:
            output = torch.cudnn_convolution_relu(features, weight, self._bias, *options)
        elif method == "cudnn" and residual is not None:
            output = torch.cudnn_convolution_add_relu(features, weight, residual, 1, self._bias, *options)
        else:
            output = to_channels_last(functional.conv2d(features, weight, None, *options))
            self._kernels.apply_epilogue(output, self._bias, residual, self._activation, queue.stream)
        return functional.max_pool2d(output, 3, 2, 1) if self._is_pooled else output


class HopperConvolution(LibraryConvolution):
    """Runs hopper.cu, whose tilings are further methods, unless tuning finds a library faster."""

    def _prepare_weights(self, layer: Convolution, weights: Sequence[Tensor], toolkit: Toolkit) -> None:
        super()._prepare_weights(layer, weights, toolkit)
        assert toolkit.hopper_kernels
        self._hopper = toolkit.hopper_kernels
        self._packed_weights, self._packed_bias = hopper.pack_weights(weights), hopper.pack_bias(self._bias)

    def _list_methods(self, inputs: Sequence[Tensor], queue: Queue) -> list[str]:
        shape, residual = self._compute_output_shape(inputs), self._get_residual(inputs)
        tilings = self._hopper.list_tilings(hopper.describe_problem(shape, self._packed_weights, residual))
        return [*map(str, tilings[:MAX_TIMED_TILINGS]), *super()._list_methods(inputs, queue)]

    def _compute_output(self, inputs: Sequence[Tensor], method: str | None, queue: Queue) -> Tensor:
        tiling = hopper.TILINGS.get(method or "")
        if method and not tiling:
            return super()._compute_output(inputs, method, queue)
        output = allocate_features(self._compute_output_shape(inputs), inputs[0])
        operands = list(zip(inputs, self._geometries, strict=False))
        epilogue = self._packed_bias, self._get_residual(inputs), self._activation
        self._hopper.convolve(operands, self._packed_weights, *epilogue, output, tiling, queue)
        return output


def build_convolution(layer: Convolution, toolkit: Toolkit, image_channels: int) -> FusedConvolution:
    """The fastest implementation of `layer`. `image_channels`, 3 or 4, is the depth of the value `images`."""
    weights = [toolkit.upload(operand.weight) for operand in layer.operands]
    geometry = layer.operands[0].geometry
    if layer.flattens_input:
        weights[0] = weights[0].permute(0, 2, 3, 1).reshape(len(layer.bias), -1, 1, 1)
    if layer.inputs == ["images"] and image_channels == 4:
        weights[0] = functional.pad(weights[0], (0, 0, 0, 0, 0, 1))
        side = geometry.kernel[0]
        is_stem = side in (3, 5, 7) and geometry == ((side, side), (2, 2), (side // 2,) * 4, (1, 1), 1)
        if is_stem and toolkit.kernels.has_stem and len(layer.bias) <= MAX_STEM_CHANNELS:
            return StemConvolution(layer, weights, toolkit)
    if is_depthwise(layer):
        return DepthwiseConvolution(layer, weights, toolkit)
    operands = zip(layer.operands, weights, strict=True)
    is_supported = all(hopper.is_supported(operand.geometry, weight.shape[1]) for operand, weight in operands)
    is_long = layer.flattens_input and weights[0].shape[1] >= MIN_CUBLAS_INPUTS
    if toolkit.hopper_kernels and is_supported and not is_long:
        return HopperConvolution(layer, weights, toolkit)
    return LibraryConvolution(layer, weights, toolkit)
