"""A convolution with its norm, residual and ReLU, in few passes over memory in both directions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn_train.training.gpu import epilogue
from rcnn_train.training.gpu.epilogue import to_channels_last


def can_fuse_conv(layer: Any) -> bool:
    """Return whether `layer` is a zero-padded convolution with a multiple of 8 output channels."""
    is_plain = type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
    return is_plain and not isinstance(layer.padding, str) and layer.out_channels % 8 == 0


def can_fuse_norm(layer: Any) -> bool:
    """Return whether `layer` is a batch norm that either uses batch statistics or is entirely frozen."""
    if not isinstance(layer, nn.BatchNorm2d) or not (layer.affine and layer.track_running_stats):
        return False
    if type(getattr(layer, "drop", nn.Identity())) is not nn.Identity:  # timm's norms may have a dropout.
        return False
    is_frozen = not (layer.weight.requires_grad or layer.bias.requires_grad)
    return layer.momentum is not None if layer.training else is_frozen


class FusedConvolution(nn.Module):
    """activation(norm(conv(input)) + residual) in `dtype`, on the parameters of `conv` and `norm`.

    Frozen parameters are read once, here. A frozen norm is folded into the weight in every pass, which costs
    far less than applying it to the output. With `upsample`, the residual has half the height and width.
    """

    def __init__(
        self,
        conv: nn.Conv2d,
        norm: Any,
        activation: nn.Module | None,
        dtype: torch.dtype,
        *,
        upsample: bool = False,
    ) -> None:
        super().__init__()
        self.conv, self.dtype, self.upsample = conv, dtype, upsample
        self.geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.relu = type(activation) is nn.ReLU
        self.other_activation = None if self.relu else activation
        self.batch_norm = norm if norm is not None and norm.training else None
        self.scale = self.shift = None
        if norm is not None and not norm.training:
            self.scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
            self.shift = norm.bias - norm.running_mean * self.scale
        self._frozen_weight = None if conv.weight.requires_grad else self._fold_weight()

    def forward(
        self, input: Tensor, residual: Tensor | None = None, image_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return two aliases of the output. If two consumers take one each, their gradients are added by the
        kernel that applies the ReLU's mask. The batch statistics count the images in (N,) `image_mask`.
        """
        input, bias = to_channels_last(input.to(self.dtype)), self._fold_bias()
        if residual is not None:
            residual = self._conform_residual(residual, input)
        if self.batch_norm is None:
            outputs = _Convolution.apply(input, self.conv.weight, bias, residual, self, self.relu)
        else:
            values, _ = _Convolution.apply(input, self.conv.weight, bias, None, self, False)
            norm = self.batch_norm
            outputs = _BatchNorm.apply(values, norm.weight, norm.bias, residual, self, image_mask)
        return outputs if self.other_activation is None else (self.other_activation(outputs[0]),) * 2

    def get_weight(self) -> Tensor:
        """Return the channels-last weight in `dtype`, multiplied by a frozen norm's scale."""
        return self._fold_weight() if self._frozen_weight is None else self._frozen_weight

    def scale_filters(self, filters: Tensor, dtype: torch.dtype) -> Tensor:
        """Multiply a weight or its gradient by a frozen norm's scale, and convert it, in one kernel."""
        output = torch.empty_like(self.conv.weight, dtype=dtype)
        if self.scale is None:
            return output.copy_(filters)
        return torch.mul(filters, self.scale[:, None, None, None], out=output)

    def _fold_weight(self) -> Tensor:
        return to_channels_last(self.scale_filters(self.conv.weight, self.dtype))

    def _fold_bias(self) -> Tensor | None:
        if self.scale is None or self.shift is None:
            return self.conv.bias
        return self.shift if self.conv.bias is None else self.shift.addcmul(self.conv.bias, self.scale)

    def _conform_residual(self, residual: Tensor, input: Tensor) -> Tensor:
        """Broadcast `residual` to the shape that the kernels read. An incompatible shape raises an error."""
        conv = self.conv
        axes = zip(input.shape[2:], conv.kernel_size, *self.geometry[:3], strict=True)
        height, width = (
            (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for length, kernel, stride, padding, dilation in axes
        )
        if self.upsample and (height, width) == (2 * residual.shape[2], 2 * residual.shape[3]):
            height, width = residual.shape[2:]
        elif self.upsample:
            residual = functional.interpolate(residual, scale_factor=2.0)
        return to_channels_last(residual.to(self.dtype).expand(len(input), conv.out_channels, height, width))


def _run_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, geometry: Any, *, relu: bool
) -> Tensor:
    is_pointwise = weight.shape[2:] == (1, 1) and geometry == ((1, 1), (0, 0), (1, 1), 1)
    # cuBLAS applies the bias and the ReLU itself. In float32 only cuDNN uses the tensor cores.
    if is_pointwise and bias is not None and residual is None and input.dtype != torch.float32:
        nhwc_input = input.permute(0, 2, 3, 1)
        multiply = torch._addmm_activation if relu else torch.addmm
        rows = multiply(bias.to(input.dtype), nhwc_input.flatten(0, 2), weight.flatten(1).T)
        return rows.unflatten(0, nhwc_input.shape[:3]).permute(0, 3, 1, 2)
    output = to_channels_last(functional.conv2d(input, weight, None, *geometry))
    if bias is not None or residual is not None or relu:
        epilogue.apply_epilogue(output, output, residual, relu=relu, bias=bias)
    return output


def _save_epilogue(
    ctx: Any, output: Tensor, residual: Tensor | None, relu: bool, *tensors: Any
) -> tuple[Tensor, Tensor]:
    """Save the ReLU's output and `tensors` for the backward pass, and return two aliases of `output`."""
    output = output.detach()  # Autograd forbids an in-place operator on a view that a function returns.
    ctx.set_materialize_grads(False)
    ctx.is_upsampled = residual is not None and residual.shape != output.shape
    ctx.save_for_backward(output if relu else None, *tensors)
    return output, output.detach()


def _backpropagate_residual(ctx: Any, gradient: Tensor) -> Tensor | None:
    if not ctx.needs_input_grad[3]:
        return None
    return functional.avg_pool2d(gradient, 2, divisor_override=1) if ctx.is_upsampled else gradient


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        _parameter: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        layer: FusedConvolution,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.layer, weight = layer, layer.get_weight()
        output = _run_convolution(input, weight, bias, residual, layer.geometry, relu=relu)
        return _save_epilogue(ctx, output, residual, relu, input, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (activation, input, weight), layer = ctx.saved_tensors, ctx.layer
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        gradient, _, bias_gradient = epilogue.mask_gradient(gradients, activation, reduce=needs_bias)
        *window, groups = layer.geometry
        output_mask = (needs_input, needs_weight, False)
        input_gradient, weight_gradient, _ = torch.ops.aten.convolution_backward(
            gradient, input, weight, None, *window, False, (0, 0), groups, output_mask
        )
        weight_gradient = layer.scale_filters(weight_gradient, torch.float32) if needs_weight else None
        residual_gradient = _backpropagate_residual(ctx, gradient)
        return input_gradient, weight_gradient, bias_gradient, residual_gradient, None, None


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        _weight: Tensor,
        _bias: Tensor,
        residual: Tensor | None,
        layer: Any,
        image_mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        statistics = epilogue.compute_statistics(values, layer.batch_norm, image_mask)
        output = epilogue.apply_epilogue(
            values, torch.empty_like(values), residual, relu=layer.relu, coefficients=statistics.coefficients
        )
        return _save_epilogue(ctx, output, residual, layer.relu, *statistics)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        activation, *saved = ctx.saved_tensors
        statistics = epilogue.BatchStatistics(*saved)
        gradient, *affine = epilogue.mask_gradient(gradients, activation, reduce=True, statistics=statistics)
        input_gradient = epilogue.backpropagate_norm(gradient, statistics)
        return input_gradient, *affine, _backpropagate_residual(ctx, gradient), None, None
