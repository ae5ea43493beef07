"""Splits a whole graph into backbone, RPN and RoI heads, and joins the parts again."""

import hashlib
from collections.abc import Sequence

from onnx import ModelProto, helper

from rcnn_runtime.errors import ModelError
from rcnn_runtime.graph.nodes import extract_subgraph_nodes
from rcnn_runtime.graph.signature import get_io_names
from rcnn_runtime.graph.transforms import get_metadata, write_signature
from rcnn_runtime.models.metadata import PARTS, Part

WEIGHTS_KEY = "rcnn_edge_weights"
"""Each part stores a hash of all the weights, so that parts of two runs with one config cannot be joined."""


def split_graph(model: ModelProto) -> dict[Part, ModelProto]:
    """Return the three parts of `model`. Each takes outputs of the earlier parts as inputs, by name."""
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    parts, weights_hash = {}, hashlib.sha256()
    for tensor in model.graph.initializer:
        weights_hash.update(tensor.raw_data)
    for name in PARTS:
        metadata = get_metadata(model).model_copy(update={"part": name})
        inputs, outputs = get_io_names(metadata)
        nodes = extract_subgraph_nodes(model.graph.node, inputs, outputs)
        input_names = {input_name for node in nodes for input_name in node.input}
        weights = [tensor for tensor in model.graph.initializer if tensor.name in input_names]
        parts[name] = helper.make_model(
            helper.make_graph(nodes, name, [], [], weights),
            functions=[body for body in model.functions if any(node.op_type == body.name for node in nodes)],
            opset_imports=model.opset_import,
            ir_version=model.ir_version,
            producer_name=model.producer_name,
        )
        helper.set_model_props(parts[name], {WEIGHTS_KEY: weights_hash.hexdigest()})
        write_signature(parts[name], metadata, batch)
    return parts


def join_graphs(parts: Sequence[ModelProto], origin: object) -> ModelProto:
    """Merge `parts` into the first of them, and return it. `origin` names them in an error message."""
    part_metadata = [get_metadata(part, origin) for part in parts]
    whole_metadata = {metadata.model_copy(update={"part": "whole"}) for metadata in part_metadata}
    hashes = {entry.value for part in parts for entry in part.metadata_props if entry.key == WEIGHTS_KEY}
    if (
        len(whole_metadata) > 1
        or len(hashes) > 1
        or tuple(metadata.part for metadata in part_metadata) != PARTS
    ):
        raise ModelError(f"the files in {origin} are not the three parts of one export")
    model = parts[0]
    for part in parts[1:]:
        # Small constants can be in several parts.
        weight_names = {tensor.name for tensor in model.graph.initializer}
        new_weights = [tensor for tensor in part.graph.initializer if tensor.name not in weight_names]
        model.graph.initializer.extend(new_weights)
        model.graph.node.extend(part.graph.node)
        model.functions.extend(part.functions)
    write_signature(model, whole_metadata.pop())
    return model
