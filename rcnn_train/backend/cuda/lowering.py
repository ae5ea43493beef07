"""Lowers an ONNX graph to the layers that the GPU runs. A checkpoint takes the same path, through its export.

A convolution takes in the sum, the activation, the pooling or the squeeze-and-excitation that follows it.
int8 weights become floats, and the rounding of activations to int8 is left out.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from rcnn_runtime import timing
from rcnn_runtime.errors import ModelError
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.nodes import extract_subgraph_nodes
from rcnn_runtime.models.operators import DOMAIN
from rcnn_train.backend.cuda.layers import MAX_SQUEEZED_CHANNELS, Geometry
from rcnn_train.backend.cuda.onnx_operators import OPERATORS, UnsupportedGraphError, is_cell_repetition

PREDICTIONS = "predictions"
"""The box head's one output: rows of K logits, 4K deltas and padding."""
_OPERATOR_STAGES = {"Propose": timing.PROPOSE, "PyramidRoIAlign": timing.POOL, "Detect": timing.DETECT}


@dataclass(eq=False)
class Node:
    """One ONNX node with one output. An input is a value's name, a constant, or None if it is left out."""

    op_type: str
    arguments: list[Any]
    output: str
    stage: str
    attributes: dict[str, Any] = field(default_factory=dict)
    output_index: int | None = None
    """Which of the operator's results this is, if it has several."""

    @property
    def inputs(self) -> list[str]:
        return [argument for argument in self.arguments if isinstance(argument, str)]


class Operand(NamedTuple):
    input: str
    weight: np.ndarray
    geometry: Geometry


@dataclass(eq=False)
class Convolution:
    """activation(the sum of the operands' convolutions + bias + residual), with a multiple of 8 channels.

    A fully connected layer is a pointwise one on (rows, C, 1, 1).
    """

    operands: list[Operand]
    bias: np.ndarray
    output: str
    stage: str
    flattens_input: bool = False
    """Whether the (O, C, P, P) weight covers the whole (rows, C, P, P) input."""
    residual: str | None = None
    enlarges_residual: bool = False
    """Whether the residual's cells are first repeated to twice its height and width."""
    activation: str | None = None
    is_pooled: bool = False
    """Whether a ResNet's 3×3 max pooling follows."""
    excitation: "tuple[Convolution, Convolution] | None" = None
    """The two layers that turn the output's mean into a factor for each of its channels."""

    @property
    def inputs(self) -> list[str]:
        return [operand.input for operand in self.operands] + ([self.residual] if self.residual else [])

    @property
    def is_plain(self) -> bool:
        """Whether nothing has been fused into it."""
        return len(self.inputs) == 1 and not (self.activation or self.is_pooled or self.excitation)


Layer = Node | Convolution


def lower_graph(model: ModelProto) -> list[Layer]:
    """The layers from `images` and `sizes` to Detect, in an order in which they can run."""
    if transforms.is_inlined(model):
        raise UnsupportedGraphError(
            "the torch backend needs the three operators: export the model without --inline"
        )
    try:
        nodes = list(_read_nodes(model))
        roi_size = transforms.get_metadata(model).config.roi_size
        layers = _Fusion([_convert_node(node) for node in _lower_head(nodes, roi_size)]).fuse_layers()
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"the model's graph is damaged: {type(error).__name__}: {error}") from error
    for layer in layers:
        if isinstance(layer, Node) and layer.op_type not in OPERATORS.keys() | _OPERATOR_STAGES.keys():
            raise UnsupportedGraphError(f"the torch backend cannot run this graph's {layer.op_type} nodes")
    return layers


def _read_nodes(model: ModelProto) -> Iterator[Node]:
    protos = extract_subgraph_nodes(model.graph.node, ["images", "sizes"], ["boxes"])
    stages = _assign_stages(protos)
    values: dict[str, Any] = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    values |= {"": None, "images": "images", "sizes": "sizes"}
    for proto in protos:
        arguments, output = [values[name] for name in proto.input], proto.output[0]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        attributes = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()
        }
        if attributes.get("auto_pad", "NOTSET") != "NOTSET":
            raise UnsupportedGraphError(
                f"the torch backend cannot run this graph's {proto.op_type} with auto_pad"
            )
        if proto.op_type == "Constant":
            values[output] = numpy_helper.to_array(attributes["value"])
        elif proto.op_type == "DequantizeLinear" and isinstance(steps := arguments[0], np.ndarray):
            values[output] = steps * arguments[1].astype(np.float32).reshape(-1, *[1] * (steps.ndim - 1))
        elif proto.op_type in ("QuantizeLinear", "DequantizeLinear", "Identity"):
            values[output] = arguments[0]
        elif proto.domain == DOMAIN:
            values |= dict.fromkeys(proto.output, output)  # Its other outputs are written beside the first.
            yield Node(proto.op_type, arguments, output, _OPERATOR_STAGES[proto.op_type])
        else:
            for index, name in enumerate(proto.output):
                values[name] = name
                output_index = index if proto.op_type == "Split" else None
                yield Node(proto.op_type, arguments, name, stages[output], attributes, output_index)


def _assign_stages(protos: list[Any]) -> dict[str, str]:
    """The stage of each node, by its first output."""
    names = {name for proto in protos for name in proto.output}
    stage_outputs = {
        timing.HEAD: ["boxes"],
        timing.RPN: ["proposals"],
        timing.BACKBONE_FPN: [name for name in names if name.removeprefix("features").isdecimal()],
    }
    return {
        proto.output[0]: stage
        for stage, outputs in stage_outputs.items()
        for proto in extract_subgraph_nodes(protos, [], outputs)
    }


def _lower_head(nodes: list[Node], roi_size: int) -> Iterator[Layer]:
    """Make the box head's Gemm nodes convolutions, with the two predictors as one."""
    producers, detect = {node.output: node for node in nodes}, nodes[-1]
    logits, deltas = (producers[name] for name in detect.arguments[3:])
    if (logits.op_type, deltas.op_type, logits.arguments[0]) != ("Gemm", "Gemm", deltas.arguments[0]):
        raise UnsupportedGraphError(
            "the torch backend needs logits and deltas that two Gemm nodes compute from one input"
        )
    pairs = zip(logits.arguments[1:], deltas.arguments[1:], strict=True)
    deltas.arguments = [deltas.arguments[0], *(_pad_output_channels(np.concatenate(pair)) for pair in pairs)]
    deltas.output, detect.arguments[3:] = PREDICTIONS, [PREDICTIONS]

    for node in nodes:
        if node.stage != timing.HEAD or node.op_type not in ("Gemm", "Reshape"):
            yield node
        elif node.op_type == "Gemm" and node is not logits:
            source, weight, *bias = node.arguments
            options = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | node.attributes
            if list(options.values()) != [1, 1, 0, 1] or len(weight) % 8:
                raise UnsupportedGraphError(
                    f"the torch backend cannot run a Gemm of {len(weight)} outputs with {options}"
                )
            side = 1
            if flattens_input := producers[source].op_type == "Reshape":
                source, side = producers[source].arguments[0], roi_size
            operand = Operand(source, weight.reshape(len(weight), -1, side, side), Geometry())
            yield Convolution([operand], _get_bias(weight, bias), node.output, node.stage, flattens_input)


def _convert_node(node: Layer) -> Layer:
    """A Conv node as a `Convolution` if the fused layers can take it; any other layer as it is."""
    if isinstance(node, Convolution) or node.op_type != "Conv" or node.inputs != node.arguments[:1]:
        return node
    (source, weight, *rest), attributes = node.arguments, node.attributes
    defaults = {"strides": (1, 1), "pads": (0, 0, 0, 0), "dilations": (1, 1)}
    stride, padding, dilation = (tuple(attributes.get(*default)) for default in defaults.items())
    geometry = Geometry(weight.shape[2:], stride, padding, dilation, attributes.get("group", 1))
    bias = _get_bias(weight, rest)
    if node.output.removeprefix("rpn").isdecimal():  # Propose skips the channels that it does not need.
        weight, bias = _pad_output_channels(weight), _pad_output_channels(bias)
    if weight.ndim != 4 or len(weight) % 8 or geometry.padding[:2] != geometry.padding[2:]:
        return node
    return Convolution([Operand(source, weight, geometry)], bias, node.output, node.stage)


def _get_bias(weight: np.ndarray, optional_inputs: list[Any]) -> np.ndarray:
    bias = optional_inputs[0] if optional_inputs else None
    return np.zeros(len(weight), weight.dtype) if bias is None else bias


def _pad_output_channels(rows: np.ndarray) -> np.ndarray:
    """A weight or bias with zeros added up to a multiple of 8 outputs, which tensor cores need."""
    return np.pad(rows, [(0, -len(rows) % 8)] + [(0, 0)] * (rows.ndim - 1))


class _Fusion:
    """A fused layer takes the position of the last node in it, which is after all of its inputs."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = {layer.output: layer for layer in layers}
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            for name in layer.inputs:
                self._readers[name].append(layer)

    def fuse_layers(self) -> list[Layer]:
        for fuse in (self._fuse_sum, self._fuse_activation, self._fuse_pooling, self._fuse_excitation):
            for name, layer in list(self._layers.items()):
                if isinstance(layer, Convolution) and self._layers.get(name) is layer:
                    fuse(layer)
        return list(self._layers.values())

    def _get_only_reader(self, layer: Layer) -> Layer | None:
        readers = self._readers[layer.output]
        return readers[0] if len(readers) == 1 else None

    def _get_following_node(self, layer: Layer, *op_types: str) -> Node | None:
        reader = self._get_only_reader(layer)
        return reader if isinstance(reader, Node) and reader.op_type in op_types else None

    def _absorb_layers(self, convolution: Convolution, *layers: Layer) -> None:
        for layer in (convolution, *layers[:-1]):
            del self._layers[layer.output]
        convolution.output = layers[-1].output
        self._layers[convolution.output] = convolution

    def _fuse_sum(self, convolution: Convolution) -> None:
        total = self._get_following_node(convolution, "Add")
        if (
            not (total and convolution.is_plain and len(total.inputs) == 2)
            or self._layers[total.output] is not total
        ):
            return
        (name,) = set(total.inputs) - {convolution.output}
        other = self._layers.get(name)
        other = other if other and self._get_only_reader(other) else None
        if isinstance(other, Convolution) and other.is_plain and _are_summable(convolution, other):
            convolution.operands += other.operands
            convolution.bias = convolution.bias.astype(np.float32) + other.bias
            self._absorb_layers(convolution, other, total)
        elif isinstance(other, Node) and _is_doubling(other):
            convolution.residual, convolution.enlarges_residual = other.arguments[0], True
            self._absorb_layers(convolution, other, total)
        else:
            convolution.residual = name
            self._absorb_layers(convolution, total)

    def _fuse_activation(self, convolution: Convolution) -> None:
        if node := self._get_following_node(convolution, "Relu", "HardSwish", "HardSigmoid"):
            slope, offset = node.attributes.get("alpha", 0.2), node.attributes.get("beta", 0.5)
            if node.op_type != "HardSigmoid" or np.allclose((slope, offset), (1 / 6, 0.5)):
                convolution.activation = node.op_type.lower()
                self._absorb_layers(convolution, node)

    def _fuse_pooling(self, convolution: Convolution) -> None:
        node = self._get_following_node(convolution, "MaxPool")
        if node and convolution.inputs == ["images"] and convolution.activation == "relu":
            expected = {
                "kernel_shape": [3, 3],
                "strides": [2, 2],
                "pads": [1] * 4,
                "dilations": [1, 1],
                "ceil_mode": 0,
            }
            if expected.items() <= ({"dilations": [1, 1], "ceil_mode": 0} | node.attributes).items():
                convolution.is_pooled = True
                self._absorb_layers(convolution, node)

    def _fuse_excitation(self, convolution: Convolution) -> None:
        readers = self._readers[convolution.output]
        if len(readers) != 2 or not is_depthwise(convolution) or not _is_spatial_mean(readers[0]):
            return
        chain = [readers[0]]
        for activation in ("relu", "hardsigmoid"):
            layer = self._get_only_reader(chain[-1])
            if not isinstance(layer, Convolution) or (layer.activation, len(layer.inputs)) != (activation, 1):
                return
            if not layer.operands[0].geometry.is_pointwise or len(layer.bias) > MAX_SQUEEZED_CHANNELS:
                return
            chain.append(layer)
        if (product := self._get_following_node(chain[-1], "Mul")) and product is readers[1]:
            convolution.excitation = chain[1], chain[2]  # type: ignore[assignment]
            self._absorb_layers(convolution, *chain, product)


def is_depthwise(convolution: Convolution) -> bool:
    """Whether depthwise.cu can compute it."""
    _, weight, (kernel, stride, padding, dilation, groups) = convolution.operands[0]
    is_square = kernel in ((3, 3), (5, 5)) and stride[0] == stride[1] and len(set(padding)) == 1
    return (
        is_square and dilation == (1, 1) and weight.shape[:2] == (groups, 1) and len(convolution.inputs) == 1
    )


def _are_summable(first: Convolution, second: Convolution) -> bool:
    """Whether these are the last layer of a residual block and its projection shortcut."""
    geometries = first.operands[0].geometry, second.operands[0].geometry
    return len(first.bias) == len(second.bias) and all(geometry.groups == 1 for geometry in geometries)


def _is_doubling(node: Node) -> bool:
    if node.op_type != "Resize" or not is_cell_repetition(
        node.attributes.get("mode", "nearest"), node.attributes
    ):
        return False
    return np.array_equal(node.arguments[2], [1, 1, 2, 2])


def _is_spatial_mean(layer: Layer) -> bool:
    if (
        not isinstance(layer, Node)
        or layer.op_type != "ReduceMean"
        or not layer.attributes.get("keepdims", 1)
    ):
        return isinstance(layer, Node) and layer.op_type == "GlobalAveragePool"
    return [sorted(axes % 4) for axes in layer.arguments[1:]] == [[2, 3]]
