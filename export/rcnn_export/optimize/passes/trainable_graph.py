"""A graph's layers as differentiable PyTorch calls, with its int8 rounding simulated."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from rcnn_export.optimize.graph import Graph
from rcnn_runtime.errors import ModelError
from rcnn_runtime.graph.int8_weights import MAX_SAFE_WEIGHT
from rcnn_train.backend.cuda.onnx_operators import OPERATORS, is_option_argument

BIAS_SCALE = 0.1
"""A bias moves by this fraction of the change that a step can make to its row's product with a unit input."""


class _Parameter:
    """A weight or bias, stored in units of `scale` so that one learning rate suits every layer and channel.

    With a `step`, its value is rounded to multiples of that, and gradients ignore the rounding.
    """

    def __init__(self, value: Tensor, scale: Tensor, step: Tensor | None) -> None:
        if step is not None:
            self._max_integer = 127 if (value / step).abs().max() > MAX_SAFE_WEIGHT else 63
            # From the middle of its interval, no weight would change until it had moved by half a step.
            offsets = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)) - 0.5
            value = value + 0.98 * step * offsets.to(value.device)
        self.latent, self._scale, self._step = (value / scale).requires_grad_(), scale, step

    def compute_value(self) -> Tensor:
        value = self.latent * self._scale
        return value if self._step is None else value + (self.compute_stored() * self._step - value).detach()

    @torch.no_grad()
    def compute_stored(self) -> Tensor:
        value = self.latent * self._scale
        if self._step is None:
            return value
        return (value / self._step).round_().clamp_(-self._max_integer, self._max_integer)


class TrainableGraph:
    """Runs parts of `graph` on `device`. The layers after the values `trained_from` have gradients."""

    def __init__(self, graph: Graph, device: torch.device, trained_from: Collection[str] = ()) -> None:
        self.graph, self._device = graph, device
        self._parameters: dict[str, _Parameter] = {}
        self._stored_names: dict[str, str] = {}
        self._programs: dict[tuple, list[tuple[list[str], list[str], Callable[..., Any]]]] = {}
        self._arrays = graph.weights | {
            node.output[0]: numpy_helper.to_array(node.attribute[0].t)
            for node in graph.nodes
            if node.op_type == "Constant"
        }
        for node in graph.extract_nodes(trained_from) if trained_from else ():
            if node.op_type in ("Conv", "Gemm"):
                self._add_parameters(*node.input[1:])

    def list_parameters(self) -> list[Tensor]:
        """Return the tensors that an optimizer updates."""
        return [parameter.latent for parameter in self._parameters.values()]

    def compute_values(self, values: dict[str, Tensor], outputs: Iterable[str]) -> None:
        """Add `outputs` to `values`, and the values between the two."""
        if not (outputs := [name for name in outputs if name not in values]):
            return
        if (key := (*values, None, *outputs)) not in self._programs:
            nodes = self.graph.extract_nodes([*values, *self._parameters, *self._arrays], outputs)
            self._programs[key] = list(map(self._compile_node, nodes))
        for inputs, results, function in self._programs[key]:
            for name in self._parameters.keys() & inputs - values.keys():
                values[name] = self._parameters[name].compute_value()
            result = function(*map(values.get, inputs))
            if isinstance(result, Tensor) and result.requires_grad and result.ndim == 4:
                result.register_hook(_convert_to_channels_last)
            values.update(zip(results, [result] if isinstance(result, Tensor) else result, strict=True))

    def store_parameters(self) -> None:
        """Replace the weights of `graph` with the trained ones."""
        for name, parameter in self._parameters.items():
            stored_name = self._stored_names[name]
            array = parameter.compute_stored().cpu().numpy()
            self.graph.weights[stored_name] = np.ascontiguousarray(array, self._arrays[stored_name].dtype)

    def _add_parameters(self, weights_name: str, bias_name: str = "") -> None:
        stored_name, step = weights_name, None
        if weights_name not in self._arrays:
            stored_name, step_name, _ = self.graph.get_node(weights_name).input
            step = self._upload_array(step_name).view(-1, *[1] * (self._arrays[stored_name].ndim - 1))
        weights = self._upload_array(stored_name).float() * (1 if step is None else step)
        norms = weights.flatten(1).norm(dim=1)
        norms = norms.clamp(min=0.1 * float(norms.mean()) + 1e-12)
        # Adam moves a row's weights together, so its effect grows with their number (Yang et al., 2022).
        scale = norms.view(-1, *[1] * (weights.ndim - 1)) / max(weights[0].numel(), 64)
        self._parameters[weights_name] = _Parameter(weights, scale, step)
        self._stored_names[weights_name] = stored_name
        if bias_name:
            self._parameters[bias_name] = _Parameter(self._upload_array(bias_name), BIAS_SCALE * norms, None)
            self._stored_names[bias_name] = bias_name

    def _upload_array(self, name: str) -> Tensor:
        tensor = torch.tensor(self._arrays[name], device=self._device)
        return _convert_to_channels_last(tensor) if tensor.ndim == 4 else tensor

    def _compile_node(self, node: NodeProto) -> tuple[list[str], list[str], Callable[..., Any]]:
        """Return the names of the node's inputs and outputs, and the function between them."""
        if node.op_type not in _OPERATORS:
            raise ModelError(f"distillation does not support the model's {node.op_type} node")
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        attributes = {
            name: one.decode() if isinstance(one, bytes) else one for name, one in attributes.items()
        }
        operator = partial(_OPERATORS[node.op_type], **attributes)
        constants: dict[int, Any] = {}
        for index, name in enumerate(node.input):
            if name in self._arrays and name not in self._parameters:
                is_option = index > 0 and is_option_argument(node.op_type, self._arrays[name])
                constants[index] = self._arrays[name].tolist() if is_option else self._upload_array(name)

        def run_node(*inputs: Tensor | None) -> Any:
            return operator(*(constants.get(index, value) for index, value in enumerate(inputs)))

        return list(node.input), list(node.output), run_node


def _convert_to_channels_last(tensor: Tensor) -> Tensor:
    """A gradient in another layout than its feature map makes the CPU's kernels several times slower."""
    return tensor.contiguous(memory_format=torch.channels_last)


def _simulate_int8(values: Tensor, step: Tensor, _zero_point: int) -> Tensor:
    """Round `values` to int8 steps. Gradients ignore the rounding, and the clipping, which is rare."""
    rounded = values.clone()
    rounded.detach().div_(step).round_().clamp_(-128, 127).mul_(step)
    return rounded


def _dequantize_values(values: Tensor, step: Tensor, *_: Any, **__: Any) -> Tensor:
    """Scale the int8 weights of a frozen layer. Float `values` are already simulated, and pass unchanged."""
    return values if values.is_floating_point() else values * step.view(-1, *[1] * (values.ndim - 1))


_OPERATORS: dict[str, Callable[..., Any]] = OPERATORS | {
    "DequantizeLinear": _dequantize_values,
    "Gemm": lambda values, weights, bias=None, **_: functional.linear(values, weights, bias),
    "Identity": lambda values: values,
    "QuantizeLinear": _simulate_int8,
}
