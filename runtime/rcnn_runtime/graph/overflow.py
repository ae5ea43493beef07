"""Extra outputs that let a runtime without our kernels detect float16 overflow."""

from collections.abc import Iterable

from onnx import ModelProto, TensorProto, helper

from rcnn_runtime.graph.signature import build_value_infos
from rcnn_runtime.graph.transforms import get_metadata

PEAKS, CHECKSUMS = "layer_peaks", "stage_checksums"


def add_peak_output(model: ModelProto) -> None:
    """Add the output `PEAKS`: the largest magnitude in each layer that has weights."""
    layers = [node.output[0] for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    _add_reduced_output(model, PEAKS, layers, ["Abs", "ReduceMax"])


def add_checksum_output(model: ModelProto) -> None:
    """Add the output `CHECKSUMS`: the sum of each map and matrix that Propose and Detect read.

    A float32 sum of float16 values is finite exactly if they all are.
    """
    names = build_value_infos(get_metadata(model))
    stages = [name for name in names if name.startswith(("rpn", "logits", "deltas"))]
    _add_reduced_output(model, CHECKSUMS, stages, ["ReduceSum"])


def _add_reduced_output(model: ModelProto, output: str, values: Iterable[str], operators: list[str]) -> None:
    """Flatten each of `values` in float32, apply `operators` in turn, and concatenate the results."""
    graph, reduced, shape = model.graph, [], f"{output}/shape"
    graph.initializer.append(helper.make_tensor(shape, TensorProto.INT64, [1], [-1]))
    for value in values:
        name = f"{output}/{value}"
        graph.node.append(helper.make_node("Cast", [value], [f"{name}/float"], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node("Reshape", [f"{name}/float", shape], [name]))
        for operator in operators:
            graph.node.append(helper.make_node(operator, [name], [name := f"{name}/{operator}"]))
        reduced.append(name)
    graph.node.append(helper.make_node("Concat", reduced, [output], axis=0))
    graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, [len(reduced)]))
