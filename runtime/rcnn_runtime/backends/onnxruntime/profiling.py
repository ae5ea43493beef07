"""The time of each stage on ONNX Runtime."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from rcnn_runtime.backends.onnxruntime.node_stages import LayerStages, assign_node_stages
from rcnn_runtime.backends.onnxruntime.session import open_session
from rcnn_runtime.timing import STAGES, StageTimes

MAX_PREFIX_FRAMES = 22
_KERNEL = "_kernel_time"


def profile_by_layer(graph: ModelProto, frames: Iterable[np.ndarray]) -> list[StageTimes]:
    """Return each frame's stage times from the runtime's profiler, with the layers fused as in any run."""
    with TemporaryDirectory() as directory:
        session = open_session(graph, profile=Path(directory, "profile"))
        for frame in frames:
            session.run(None, {"frames": frame[None]})
        with Path(session.end_profiling()).open(encoding="utf-8") as file:
            # Most of the file is each layer's shapes and threads, which would take much memory.
            events = json.load(file, object_hook=lambda event: (event.get("name"), event.get("dur")))
    layer_stages, layer_times, times = LayerStages(graph), [], []
    for name, microseconds in events:  # In the order they ended.
        if name.endswith(_KERNEL):
            layer_times.append((name.removesuffix(_KERNEL), microseconds / 1000))
        elif name == "model_run":
            times.append(layer_stages.sum_times(layer_times))
            layer_times.clear()
    return times


def profile_by_prefix(
    graph: ModelProto, frames: Iterable[np.ndarray], providers: Sequence[Any]
) -> list[StageTimes]:
    """Return each frame's stage times as differences between the graph's prefixes that end at each stage.

    This is for a GPU, where the profiler sees only how long a layer took to launch.
    """
    session = open_session(graph, providers)
    # The whole graph goes first, because `frames` ends when its time is up.
    timed_frames = [(frame, _time_frame(session, frame)) for frame in islice(frames, MAX_PREFIX_FRAMES)]
    totals = [[milliseconds for _, milliseconds in timed_frames]]
    for cut in _build_prefix_graphs(graph):
        del session
        session = open_session(cut, providers)
        totals.insert(-1, [_time_frame(session, frame) for frame, _ in timed_frames])
    stage_times = np.diff(totals, axis=0, prepend=0).clip(0)  # Noise can take a short stage below zero.
    return [dict(zip(STAGES, column.tolist(), strict=True)) for column in stage_times.T]


def _time_frame(session: Any, frame: np.ndarray) -> float:
    start = time.perf_counter()
    session.run(None, {"frames": frame[None]})
    return 1000 * (time.perf_counter() - start)


def _build_prefix_graphs(graph: ModelProto) -> Iterator[ModelProto]:
    """The graph up to each stage but the last. It gives the first element of each value that later stages
    read, so that all are computed and almost nothing is copied back."""
    stage_indices = [STAGES.index(stage) for stage in assign_node_stages(graph)]
    weights = {tensor.name for tensor in graph.graph.initializer}
    for last in range(len(STAGES) - 1):
        nodes = [node for node, index in zip(graph.graph.node, stage_indices, strict=True) if index <= last]
        later_inputs = {
            name
            for node, index in zip(graph.graph.node, stage_indices, strict=True)
            if index > last
            for name in node.input
        }
        boundary_names = sorted(
            later_inputs.intersection(name for node in nodes for name in node.output) - weights - {""}
        )
        cut = ModelProto()
        cut.CopyFrom(graph)
        del cut.graph.node[:], cut.graph.output[:]
        cut.graph.node.extend(nodes)
        for name, value in (("cut/flat", -1), ("cut/start", 0), ("cut/stop", 1)):
            cut.graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [1], [value]))
        for name in boundary_names:
            cut.graph.node.add(op_type="Reshape", input=[name, "cut/flat"], output=[f"cut/{name}/flat"])
            inputs = [f"cut/{name}/flat", "cut/start", "cut/stop"]
            cut.graph.node.add(op_type="Slice", input=inputs, output=[f"cut/{name}/first"])
            cut.graph.output.add(name=f"cut/{name}/first")
        yield cut
