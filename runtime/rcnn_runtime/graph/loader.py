"""Loads a model as an ONNX graph. A file is parsed as data, and cannot make the loader read another."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from rcnn_runtime.errors import ModelError
from rcnn_runtime.graph.partition import join_graphs
from rcnn_runtime.graph.transforms import apply_overrides, fix_input_shape, get_metadata
from rcnn_runtime.models.in_memory import InMemoryModel
from rcnn_runtime.models.metadata import METADATA_KEY
from rcnn_runtime.models.overrides import ConfigOverrides
from rcnn_runtime.models.source import Model, load_entry_point
from rcnn_runtime.system.cache import get_or_create_entry
from rcnn_runtime.system.output_kinds import OutputKind

MAX_FILE_BYTES = 2**31 - 1

# These are applied to the exported graph, so that changing one does not cost another export.
_PATCHED_KEYS = ("class_names", "class_ids", "box_score_thresh", "box_nms_thresh", "box_detections_per_img")


def load_graph(model: Model) -> ModelProto:
    """Return a new ONNX graph of the whole `model`, with its overrides and frame size applied.

    A checkpoint is exported first, through the cache.
    """
    if model.kind == "engine":
        raise ModelError(f"{model.source} is a TensorRT engine, which only the tensorrt backend runs")
    model.check_exportable()
    if isinstance(model, InMemoryModel):
        graph = copy.deepcopy(model.graph)
    else:
        graph = read_graph(model.list_files() if model.kind == "onnx" else [_export_to_cache(model)])
    apply_overrides(graph, model.overrides)
    if model.frame_size:
        fix_input_shape(graph, model.frame_size)
    return graph


def _export_to_cache(model: Model) -> Path:
    values = {name: value for name, value in model.overrides.values.items() if name not in _PATCHED_KEYS}
    base = replace(model, overrides=ConfigOverrides(values), frame_size=None)
    key = ["onnx", base.get_cache_key()]
    return get_or_create_entry(key, ".onnx", lambda out: load_entry_point("converters", "onnx")(base, out))


def read_graph(paths: Sequence[Path]) -> ModelProto:
    """Return the whole graph from `paths`: one file, or the three parts of a split model in order."""
    models = [_parse_file(path) for path in paths]
    if len(models) > 1:
        return join_graphs(models, paths[0].parent)
    part = get_metadata(models[0], paths[0]).part
    if part != "whole":
        raise ModelError(f"{paths[0]} is only the {part} of a split model: give its directory")
    if not min((len(value.type.tensor_type.shape.dim) for value in models[0].graph.output), default=0):
        raise ModelError(f"{paths[0]} is damaged: it does not declare its outputs")
    return models[0]


def _parse_file(path: Path) -> ModelProto:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ModelError(f"{path} is larger than the 2 GiB that an ONNX file can be")
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ModelError(f"{path} is truncated or is not an ONNX file") from error
    if _has_external_data(model):
        raise ModelError(f"{path} keeps weights in other files, which rcnn-edge neither writes nor reads")
    return model


def _has_external_data(message: Any) -> bool:
    if isinstance(message, TensorProto):
        return message.data_location == TensorProto.EXTERNAL
    return any(
        _has_external_data(child)
        for field, value in message.ListFields()
        if field.message_type
        for child in ([value] if isinstance(value, Message) else value)
    )


def _is_onnx_model(path: Path) -> bool:
    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return False
    return any(entry.key == METADATA_KEY for entry in model.metadata_props)


ONNX_MODEL = OutputKind("an ONNX model that rcnn wrote", _is_onnx_model)
