"""Builds ONNX nodes with the syntax of function calls."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

OPSET = 18
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64

Inputs = dict[str, tuple[int, Sequence[int | None]]]
"""The element type and shape of each input, by name."""


class NodeBuilder:
    """`g.Add(x, 1.0)` appends an Add node and returns its output's name.

    An input is a name or a constant. Python floats become float32 and integers int64; arrays keep their type.
    """

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._node_ids = count()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():  # A mistyped method must not become a node.
            raise AttributeError(f"NodeBuilder has no attribute {op_type!r}")
        return partial(self._add_node, op_type)

    def _add_node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        name = f"{self.scope}/{op_type}_{next(self._node_ids)}"
        output_names = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, input_names, output_names, name=name, **attributes))
        return output_names[0] if outputs == 1 else output_names

    def add_constant(self, value: Any) -> str:
        """Append a Constant node for `value`, and return its output name."""
        if not isinstance(value, np.ndarray):
            value = np.array(value)
            value = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        return self.Constant(value=numpy_helper.from_array(value))

    def add_named_values(self, **values: str) -> None:
        """Append an Identity node that makes each of `values` available under its keyword."""
        for name, value in values.items():
            self.nodes.append(helper.make_node("Identity", [value], [name], name=f"{self.scope}/{name}"))

    def slice_columns(self, values: str, start: int, stop: int) -> str:
        """Return `values[..., start:stop]`."""
        return self.Slice(values, [start], [stop], [-1])

    def nonzero_indices(self, mask: str) -> str:
        """Return the (M, rank) indices at which `mask` is true."""
        return self.Transpose(self.NonZero(mask), perm=[1, 0])

    def build_model(self, inputs: Inputs, outputs: Iterable[str]) -> ModelProto:
        """Return a standalone model of the nodes and weights, with these `inputs` and `outputs`."""
        input_infos = [helper.make_tensor_value_info(name, *signature) for name, signature in inputs.items()]
        output_infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph([], self.scope, input_infos, output_infos)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.weights)
        return model


def extract_subgraph_nodes(
    nodes: Sequence[NodeProto], inputs: Iterable[str], outputs: Iterable[str]
) -> list[NodeProto]:
    """Return the `nodes` that are needed to compute `outputs` from `inputs`, in their original order."""
    input_names, required_names, selected = set(inputs), set(outputs), []
    for node in reversed(nodes):
        if required_names.intersection(node.output) - input_names:
            required_names.update(node.input)
            selected.append(node)
    return selected[::-1]
