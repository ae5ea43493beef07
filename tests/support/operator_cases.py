"""Runs one operator alone, as its PyTorch reference or as its ONNX function."""

import torch
from onnx import helper

from rcnn_runtime.backends.onnxruntime.session import open_session
from rcnn_runtime.backends.openvino import compiler
from rcnn_runtime.graph import functions, transforms
from rcnn_runtime.graph.nodes import OPSET
from rcnn_runtime.models import operators
from rcnn_train.model.faster_rcnn import REFERENCE_OPERATORS


def run_reference(spec, *inputs):
    if isinstance(spec, operators.Propose):
        return list(REFERENCE_OPERATORS.propose(spec, inputs[0], inputs[1:]))
    if isinstance(spec, operators.PyramidRoIAlign):
        return [REFERENCE_OPERATORS.roi_align(spec, *inputs[:2], inputs[2:])]
    return list(REFERENCE_OPERATORS.detect(spec, *inputs))


def _build_single_operator_model(spec, inputs):
    """Return the model of one operator, and its feeds."""
    feeds = {f"in{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
    op_type = type(spec).__name__
    outputs = [f"out{index}" for index in range({"Propose": 2, "PyramidRoIAlign": 1, "Detect": 4}[op_type])]
    node = helper.make_node(
        op_type, feeds, outputs, domain=operators.DOMAIN, **functions.get_node_attributes(spec)
    )
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feeds.items()
    ]
    model = helper.make_model(
        helper.make_graph([node], op_type, declared, map(helper.make_empty_tensor_value_info, outputs)),
        functions=[functions.build_function(spec, node)],
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(operators.DOMAIN, 1)],
        ir_version=10,
    )
    return model, feeds


def run_onnx_function(spec, *inputs):
    model, feeds = _build_single_operator_model(spec, inputs)
    return [torch.from_numpy(array) for array in open_session(model).run(None, feeds)]


def run_inlined_on_openvino(spec, *inputs):
    (model, feeds), core = _build_single_operator_model(spec, inputs), compiler.import_openvino().Core()
    transforms.inline_functions(model)
    run = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return [torch.from_numpy(array) for array in run(feeds).to_tuple()]
