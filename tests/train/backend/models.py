"""Graphs for the GPU runner, and ONNX Runtime's answers for them."""

from contextlib import closing

import numpy as np
import onnx

from rcnn_export.onnx_export.tracing import trace_network
from rcnn_runtime.backends.onnxruntime.session import open_session
from rcnn_runtime.models.metadata import Metadata
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS
from rcnn_runtime.system.cache import get_or_create_entry
from rcnn_runtime.verification.parity import compare_detections, to_detections
from rcnn_train.backend.cuda.runner import CudaRunner
from tests.support import variants


def export_variant(settings):
    def write_graph(path):
        network = variants.build_seeded_network(settings)
        path.write_bytes(trace_network(network, Metadata(config=network.config)).SerializeToString())

    return onnx.load(get_or_create_entry(["variant", settings], ".onnx", write_graph))


def open_runner(graph, device, precision="fp32"):
    return closing(CudaRunner(graph, device=device, precision=precision))


def run_onnx_runtime(graph, frames):
    arrays = open_session(graph).run(DETECTION_OUTPUTS, {"frames": np.stack(frames)})
    return dict(zip(DETECTION_OUTPUTS, arrays, strict=True))


def assert_same(outputs, graph, frames):
    expected = run_onnx_runtime(graph, frames)
    assert expected["count"].min() > 0
    for actual_array, expected_array in zip(outputs.values(), expected.values(), strict=True):
        assert (actual_array.shape, actual_array.dtype) == (expected_array.shape, expected_array.dtype)
    # Rounding may swap two rows or tip one box over a threshold, so rows are not compared one to one.
    assert compare_detections(to_detections(outputs), to_detections(expected), min_score=0.06)
    np.testing.assert_allclose(outputs["scores"][:, 0], expected["scores"][:, 0], atol=1e-4)
