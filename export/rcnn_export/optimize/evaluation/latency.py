"""A candidate's time per frame: measured on this machine, or estimated for another GPU."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
from onnx import helper

from rcnn_export.engine.targets import parse_target
from rcnn_export.optimize.cached_runner import CachedGraphRunner, ValueLists
from rcnn_export.optimize.evaluation.accuracy import letterbox_frames
from rcnn_export.optimize.graph import HEAD_OUTPUTS, Graph
from rcnn_runtime.backends.base import Backend
from rcnn_runtime.backends.registry import open_graph
from rcnn_runtime.cuda.device_info import list_gpu_names
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.operators import PyramidRoIAlign
from rcnn_runtime.system.processor import get_safe_weight_bits

MIN_ROUNDS, MIN_SECONDS = 3, 0.6
"""Two models alternate for at least this many rounds over the frames, and for at least this long."""
CLOSE_SPEEDUPS, CLOSE_SECONDS = (0.98, 1.06), 2.5
"""They alternate for this long while the speedup is in this range, where noise would decide a step."""
SLOW_ROUND_SECONDS = 1.0
"""If a round takes longer than this, two rounds are enough."""

GPU_PEAKS = {
    75: ("T4", 65, 320),
    80: ("A100", 310, 1550),
    86: ("A10", 125, 600),
    87: ("Jetson Orin Nano Super", 17, 100),
    89: ("L4", 120, 300),
    90: ("H100", 990, 3350),
    110: ("Jetson Thor", 250, 270),
    120: ("RTX 5070", 120, 670),
    121: ("DGX Spark", 125, 270),
}
"""By compute capability, one GPU's name, dense fp16 TFLOPS and memory bandwidth in GB/s.

The figures are nominal and rounded, and only their ratios affect the search. int8 is taken as twice as fast.
Those of sm 86 and 120, and the bandwidths of sm 110 and 121, have not been compared with published figures.
"""
EFFICIENCY = 0.5
LAUNCH_SECONDS = 4e-6
"""For each kernel in a CUDA graph."""
OPERATOR_LAUNCHES = 12


class LayerCost(NamedTuple):
    """A Conv or Gemm node's multiply-accumulates, and the elements it reads and writes, weights included."""

    macs: float
    elements: float
    is_int8: bool

    @property
    def work(self) -> float:
        """The time in MACs, with a term for memory, which bounds layers such as depthwise ones."""
        return (self.macs + 4 * self.elements) * (0.6 if self.is_int8 else 1)


def compute_layer_costs(graph: Graph, frame: np.ndarray) -> dict[str, LayerCost]:
    """Return the cost of each Conv and Gemm node on `frame`, by the name of its output.

    The box head is counted with the maximum number of proposals, as it runs on a GPU.
    """
    nodes = [node for node in graph.extract_nodes() if node.op_type in ("Conv", "Gemm")]
    operands = {node.output[0]: (*node.input[:2], node.output[0]) for node in nodes}
    shape_names = {name: f"{name}/extent" for names in operands.values() for name in names}
    shape_graph = graph.copy()
    shape_graph.nodes += [helper.make_node("Shape", [name], [shape]) for name, shape in shape_names.items()]
    # One fixed RoI, so that the result does not depend on the objects in `frame`.
    proposals, count = np.array([[[0, 0, 9, 9]]], np.float32), np.ones(1, np.int32)
    one_roi: ValueLists = {"proposals": [proposals], "proposal_count": [count]}
    (shapes,) = CachedGraphRunner([frame]).run_graph(shape_graph, [*shape_names.values()], one_roi)

    roi_features = graph.get_operator_node(PyramidRoIAlign).output
    head_values = {node.output[0] for node in graph.extract_nodes(roi_features, HEAD_OUTPUTS)}
    dequantized = {node.output[0] for node in graph.nodes if node.op_type == "DequantizeLinear"}
    costs = {}
    for layer, names in operands.items():
        input_shape, weight_shape, output_shape = (shapes[shape_names[name]] for name in names)
        repeats = float(graph.config.rpn_post_nms_top_n_test if layer in head_values else 1)
        macs = repeats * output_shape.prod() * weight_shape[1:].prod()
        elements = repeats * (input_shape.prod() + output_shape.prod()) + weight_shape.prod()
        costs[layer] = LayerCost(macs, elements, is_int8=names[1] in dequantized)
    return costs


class LatencyEstimator:
    """A roofline model of the GPU `target`, such as "sm87", with the methods of `LatencyMeter`.

    Each layer takes the longer of its compute time and its memory time, plus a kernel launch.
    """

    is_measured, uses_bf16, weight_bits = False, False, 8

    def __init__(self, target: str) -> None:
        capability = parse_target(target, GPU_PEAKS)
        name, teraflops, gigabytes = GPU_PEAKS[capability]
        self._mac_rate, self._byte_rate = EFFICIENCY * teraflops * 1e12 / 2, EFFICIENCY * gigabytes * 1e9
        self.description = f"estimated for sm{capability} ({name}), not measured"

    def time_source(self, source: Graph, frames: Sequence[np.ndarray]) -> float:
        """Return the estimated seconds of `source` for the first of `frames`, which later calls also use."""
        self._frame = frames[0]
        return self.time_candidate(source)

    def time_candidate(self, graph: Graph) -> float:
        """Return the estimated seconds per frame of `graph`."""
        config = graph.config
        roi_bytes = 10 * config.rpn_post_nms_top_n_test * config.pyramid_channels * config.roi_size**2
        # The frame is read once, and RoIAlign reads four fp16 values for each that it writes.
        seconds = OPERATOR_LAUNCHES * LAUNCH_SECONDS + (self._frame.size + roi_bytes) / self._byte_rate
        for macs, elements, is_int8 in compute_layer_costs(graph, self._frame).values():
            fp16_seconds = max(macs / self._mac_rate, 2 * elements / self._byte_rate)
            seconds += LAUNCH_SECONDS + fp16_seconds / (2 if is_int8 else 1)
        return seconds

    def accept_candidate(self) -> None:
        """Do nothing: estimates are absolute."""

    def close(self) -> None:
        """Do nothing: no backend is open."""


class LatencyMeter:
    """Measures time per frame with `backend` on `device`.

    A machine's speed drifts, so each candidate alternates with the best model so far, and only their ratio is
    used. Each frame's minimum time is taken, because other processes can only add to it. `time_source` sets
    `description`, `uses_bf16`, and the `weight_bits` that int8 weights can have on the device.
    """

    is_measured = True

    def __init__(self, backend: str, device: str) -> None:
        self._backend_name, self._device = backend, device
        self._open_backends: list[Backend] = []

    def time_source(self, source: Graph, frames: Sequence[np.ndarray]) -> float:
        """Return the seconds per frame of `source` on `frames`, which later calls also use."""
        # "auto" selects TensorRT on a GPU only for a model with a fixed frame size.
        is_auto_gpu = self._backend_name == "auto" and self._device != "cpu" and bool(list_gpu_names())
        needs_fixed_size = is_auto_gpu or self._backend_name == "tensorrt"
        self._size = source.metadata.frame_size or (Size.from_image(frames[0]) if needs_fixed_size else None)
        self._frames = letterbox_frames(frames, source, self._size)
        self._source = self._best = self._latest = self._load_backend(source)
        self._backend_name = self._source.name  # No candidate may fall back to another backend.
        self.description = f"measured with {self._source.name} on {self._source.device}"
        self.uses_bf16 = self._source.compute_dtype == "bf16"
        self.weight_bits = get_safe_weight_bits() if self._source.device.startswith("CPU") else 8
        (self._best_seconds,) = self._time_alternately(self._source)
        return self._best_seconds

    def open_candidate(self, graph: Graph) -> Backend:
        """Return a backend for `graph`, after closing the previous candidate's unless it was accepted."""
        self.close(keep=(self._source, self._best))
        return self._load_backend(graph)

    def time_candidate(self, graph: Graph) -> float:
        """Return the seconds per frame of `graph`: the best model's, times the measured ratio of the two."""
        self._latest = self.open_candidate(graph)
        best_seconds, latest_seconds = self._time_alternately(self._best, self._latest)
        self._latest_seconds = self._best_seconds * latest_seconds / best_seconds
        return self._latest_seconds

    def accept_candidate(self) -> None:
        """Make the candidate that was timed last the best model."""
        self._best, self._best_seconds = self._latest, self._latest_seconds

    def compare_with_source(self, backend: Backend) -> list[float]:
        """Return the seconds of the source and of `backend`, without the error of chained ratios."""
        return self._time_alternately(self._source, backend)

    def close(self, keep: Sequence[Backend] = ()) -> None:
        """Close every open backend except those in `keep`."""
        for backend in self._open_backends:
            if backend not in keep:
                backend.close()
        self._open_backends = [backend for backend in self._open_backends if backend in keep]

    def _load_backend(self, graph: Graph) -> Backend:
        backend = open_graph(graph.to_model(frame_size=self._size), self._backend_name, self._device)
        self._open_backends.append(backend)
        return backend

    def _time_alternately(self, *backends: Backend) -> list[float]:
        rounds: list[list[list[float]]] = []
        min_rounds, min_seconds = MIN_ROUNDS, MIN_SECONDS
        while len(rounds) < min_rounds or np.sum(rounds) < min_seconds:
            times = [[_time_inference(backend, frame) for backend in backends] for frame in self._frames]
            rounds.append(times)
            min_rounds = 2 if np.sum(times) > SLOW_ROUND_SECONDS else MIN_ROUNDS
            seconds = np.min(rounds, axis=0).mean(0)
            is_close = len(seconds) > 1 and CLOSE_SPEEDUPS[0] < seconds[0] / seconds[1] < CLOSE_SPEEDUPS[1]
            min_seconds = CLOSE_SECONDS if is_close else MIN_SECONDS
        return seconds.tolist()


def _time_inference(backend: Backend, frame: np.ndarray) -> float:
    start = perf_counter()
    backend.infer([frame])
    return perf_counter() - start
