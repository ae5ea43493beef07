"""Traces the PyTorch model to a float32 ONNX graph."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.nodes import OPSET
from rcnn_runtime.graph.signature import build_value_infos
from rcnn_runtime.models import operators
from rcnn_runtime.models.metadata import Metadata
from rcnn_train.model import FasterRCNN, Operators
from rcnn_train.model.folding import TRACING_LOCK, fold_norms

IR_VERSION = 10
"""The newest IR version that ONNX Runtime reads on Python 3.10."""


def _emit_node(
    spec: operators.Operator, inputs: Sequence[Tensor], *outputs: tuple[torch.dtype, list[int]]
) -> Sequence[Tensor]:
    """Emit a custom node with (dtype, shape) `outputs`. Its attributes and body are added after tracing."""
    dtypes, shapes = zip(*outputs, strict=True)
    name = f"{operators.DOMAIN}::{type(spec).__name__}"
    return torch.onnx.ops.symbolic_multi_out(name, inputs, dtypes=dtypes, shapes=shapes, version=1)


def _emit_propose(spec: operators.Propose, sizes: Tensor, rpn_maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
    proposals, count = (torch.float32, [1, spec.proposals, 4]), (torch.int32, [1])
    return tuple(_emit_node(spec, [sizes, *rpn_maps], proposals, count))


def _emit_roi_align(
    spec: operators.PyramidRoIAlign, proposals: Tensor, count: Tensor, feature_maps: Sequence[Tensor]
) -> Tensor:
    shape = [proposals.shape[1], feature_maps[0].shape[1], spec.bins, spec.bins]
    return _emit_node(spec, [proposals, count, *feature_maps], (torch.float32, shape))[0]


def _emit_detect(spec: operators.Detect, *inputs: Tensor) -> tuple[Tensor, ...]:
    boxes, scores = (torch.float32, [1, spec.detections, 4]), (torch.float32, [1, spec.detections])
    labels, count = (torch.int32, [1, spec.detections]), (torch.int32, [1])
    return tuple(_emit_node(spec, inputs, boxes, scores, labels, count))


_ONNX_OPERATORS = Operators(_emit_propose, _emit_roi_align, _emit_detect)


class _StageOutputs(nn.Module):
    """Runs `network` with custom nodes for its three operators, and returns the values `names`."""

    def __init__(self, network: FasterRCNN, names: Sequence[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        stages = self.network.run_stages(images, sizes, _ONNX_OPERATORS)
        return [stages[name] for name in self.names]


def trace_network(network: FasterRCNN, metadata: Metadata) -> onnx.ModelProto:
    """Return the ONNX graph of `network` with `metadata`, for any batch size and frame size.

    No layer reads a shape, so the model is traced at one size, which is several times faster than with
    symbolic sizes, and the shapes are then removed. `check_parity` runs the graph at other sizes.
    """
    input_names = ["images", "sizes"]
    output_names = [name for name in build_value_infos(metadata) if name not in ("frames", *input_names)]
    example_inputs = (torch.zeros(1, 3, 96, 160), torch.zeros(6))
    module = _StageOutputs(fold_norms(network), output_names).eval()
    with TRACING_LOCK, _suppress_exporter_warnings():
        program = torch.onnx.export(
            module,
            example_inputs,
            input_names=input_names,
            output_names=output_names,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # It would write the example's shapes into the graph.
            verbose=False,
        )
        assert program is not None
        graph = program.model
        for value in (*graph.graph.inputs, *(value for node in graph.graph for value in node.outputs)):
            value.shape = None
        optimizer.fold_constants(graph)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(graph)
        passes.RemoveUnusedNodesPass()(graph)
        passes.ClearMetadataAndDocStringPass()(graph)  # Removes stack traces with local paths.
    model = program.model_proto
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "rcnn-edge", ""
    transforms.rebuild_from_metadata(model, metadata)
    return model


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its own internals, which a user cannot change."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
