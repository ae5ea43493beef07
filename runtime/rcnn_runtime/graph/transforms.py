"""In-place changes to a whole graph.

The layers with weights work at any size. The rest (preprocessing, the operators' attributes and functions,
and the declared shapes) is derived from the metadata, and is regenerated when that changes.
"""

from collections.abc import Iterable

import numpy as np
from onnx import FunctionProto, ModelProto, OperatorSetIdProto, TensorProto, helper, inliner, numpy_helper

from rcnn_runtime.errors import ModelError
from rcnn_runtime.graph import functions
from rcnn_runtime.graph.preprocess import SCOPE, build_preprocess_nodes
from rcnn_runtime.graph.signature import build_value_infos, get_io_names
from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_runtime.models.metadata import METADATA_KEY, Metadata
from rcnn_runtime.models.operators import DOMAIN, Operator
from rcnn_runtime.models.overrides import ConfigOverrides

FP16_SCALES_OPSET = 19
"""The first opset in which int8 scales may be float16. It changes no other operator that the graph uses."""


def get_metadata(model: ModelProto, origin: object = "the graph") -> Metadata:
    """Return the validated metadata of `model`. `origin` names it in an error message."""
    text = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    return Metadata.from_json(text, origin)


def is_inlined(model: ModelProto) -> bool:
    """Return whether `model` has only standard operators, as after `inline_functions`."""
    return all(node.domain != DOMAIN for node in model.graph.node)


def write_signature(model: ModelProto, metadata: Metadata, batch: int | str = "batch") -> None:
    """Store `metadata` in `model`, and declare the inputs and outputs that it implies."""
    properties = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, properties | {METADATA_KEY: metadata.model_dump_json()})
    graph, values = model.graph, build_value_infos(metadata, batch)
    inputs, outputs = get_io_names(metadata)
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(values[name] for name in inputs)
    graph.output.extend(values[name] for name in outputs)


def rebuild_from_metadata(model: ModelProto, metadata: Metadata, batch: int | str = "batch") -> None:
    """Store `metadata` in `model`, and regenerate the preprocessing, operators and signature from it."""
    layers = [node for node in model.graph.node if not node.name.startswith(f"{SCOPE}/")]
    nodes = build_preprocess_nodes(metadata) + layers
    specs = {type(spec).__name__: spec for spec in _get_operators(metadata.config)}
    del model.functions[:]
    for node in nodes:
        if node.domain == DOMAIN:
            spec = specs[node.op_type]
            del node.attribute[:]
            attributes = functions.get_node_attributes(spec)
            node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
            model.functions.append(functions.build_function(spec, node))
            _get_standard_opset(model.functions[-1]).version = _get_standard_opset(model).version
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    write_signature(model, metadata, batch)


def apply_overrides(model: ModelProto, overrides: ConfigOverrides) -> None:
    """Apply `overrides` to the config of `model`. Raises `ModelError` for one that the graph fixes."""
    metadata = get_metadata(model)
    if is_inlined(model):
        # Its threshold cannot be lowered, which `Detector` reports. That is not an error.
        overrides = ConfigOverrides(overrides.values)
    config = overrides.apply_to(metadata.config)
    if is_inlined(model) and _get_operators(config) != _get_operators(metadata.config):
        raise ModelError("an inlined graph's anchors, thresholds and limits are fixed: export it again")
    assumed = tuple(name for name in metadata.assumed if name not in overrides.values)
    if (config, assumed) != (metadata.config, metadata.assumed):
        rebuild_from_metadata(model, metadata.model_copy(update={"config": config, "assumed": assumed}))


def fix_input_shape(model: ModelProto, size: Size, batch: int | str = "batch") -> None:
    """Specialise `model` for frames of `size` and, if `batch` is an integer, for that batch size."""
    rebuild_from_metadata(model, get_metadata(model).model_copy(update={"frame_size": size}), batch)


def convert_to_fp16(model: ModelProto) -> None:
    """Convert the float32 layers to float16. Resizing and the operators' box arithmetic stay float32."""
    metadata = get_metadata(model)
    if metadata.precision == "fp16":
        return
    if is_inlined(model):
        raise ModelError("an inlined graph keeps its precision: export it again with precision fp16")
    scales = {name for node in model.graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scales:
            weights = numpy_helper.to_array(tensor)
            if np.abs(weights).max(initial=0) > np.finfo(np.float16).max:
                raise ModelError(f"the weights in {tensor.name} are too large for fp16: use fp32")
            tensor.CopyFrom(numpy_helper.from_array(weights.astype(np.float16), tensor.name))
    if metadata.quantized:
        # Casts around each pair of QuantizeLinear and DequantizeLinear would separate it from its layer.
        _get_standard_opset(model).version = FP16_SCALES_OPSET
    rebuild_from_metadata(model, metadata.model_copy(update={"precision": "fp16"}))


def add_outputs(model: ModelProto, names: Iterable[str]) -> None:
    """Add the values `names` to the outputs. Call it last: other transforms restore the default outputs."""
    batch = model.graph.output[-1].type.tensor_type.shape.dim[0]
    values = build_value_infos(get_metadata(model), batch.dim_value or "batch")
    output_names = {output.name for output in model.graph.output}
    model.graph.output.extend(values[name] for name in names if name not in output_names)


def inline_functions(model: ModelProto) -> None:
    """Replace the custom operators by their function bodies, which leaves only standard operators."""
    model.CopyFrom(inliner.inline_local_functions(model))
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)


def _get_standard_opset(owner: ModelProto | FunctionProto) -> OperatorSetIdProto:
    return next(opset for opset in owner.opset_import if not opset.domain)


def _get_operators(config: ModelConfig) -> tuple[Operator, ...]:
    return config.propose, config.roi_align, config.detect
