"""The time of each stage on the `torch` backend."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from rcnn_runtime.cuda.frames import DeviceFrame
from rcnn_runtime.models.config import Size
from rcnn_runtime.timing import (
    BACKBONE_FPN,
    DETECT,
    HEAD,
    POOL,
    PREPROCESS,
    PROPOSE,
    RPN,
    STAGES,
    StageTimes,
    Stopwatch,
)
from rcnn_train.backend.cuda.layers import Queue
from rcnn_train.backend.cuda.network import Step, run_step
from rcnn_train.backend.cuda.runner import CudaRunner
from rcnn_train.backend.cuda.session import Session
from rcnn_train.backend.module_runner import ModuleRunner
from rcnn_train.model.faster_rcnn import REFERENCE_OPERATORS, FasterRCNN, Operators

# What ends each stage: a method of the network, or one of its modules.
_FASTER_RCNN_STAGES = {"preprocess_frames": PREPROCESS, "pyramid": BACKBONE_FPN, "rpn": RPN, "head": HEAD}
_REGION_BASED_STAGES = {
    "preprocess_frames": PREPROCESS,
    "search_regions": "selective search",
    "warp_regions": "warp",
    "trunk": "trunk",
    "pool_regions": "pooling",
    "head": HEAD,
    "select_detections": DETECT,
}


def install_stopwatch(runner: ModuleRunner) -> Callable[[np.ndarray], StageTimes]:
    """Hook a stopwatch into the runner's network permanently, and return a function that times a frame."""
    network: Any = runner.network
    device = next(network.parameters()).device
    stopwatch = Stopwatch(partial(torch.cuda.synchronize, device)) if device.type == "cuda" else Stopwatch()
    is_faster_rcnn = isinstance(network, FasterRCNN)
    for name, stage in (_FASTER_RCNN_STAGES if is_faster_rcnn else _REGION_BASED_STAGES).items():
        if isinstance(step := getattr(network, name, None), torch.nn.Module):
            step.register_forward_hook(lambda *_, stage=stage: stopwatch.record_lap(stage))
        elif step:
            setattr(network, name, stopwatch.wrap_stage(stage, step))
    if is_faster_rcnn:
        operators = Operators(*map(stopwatch.wrap_stage, (PROPOSE, POOL, DETECT), REFERENCE_OPERATORS))
        network.run_stages = partial(network.run_stages, operators=operators)
    return lambda frame: stopwatch.time_call(runner.infer, [frame])


def time_graph(session: Session, work: Callable[[], Any], repeats: int) -> float:
    """The GPU's own milliseconds for `work` as a CUDA graph, so without Python's launches."""
    work()
    graph = session.capture(work, siblings=[])
    graph.replay()
    return median(session.measure_milliseconds(graph.replay, repeats) for _ in range(3))


def time_graph_stages(runner: CudaRunner, frame: np.ndarray, repeats: int = 4) -> StageTimes:
    """`time_graph` for each stage, on one stream. A frame's own graph also runs stages side by side."""
    runner.infer([frame])
    session, network = runner.session, runner.network
    plan = runner.plans[1, network.config.compute_sizes(Size(frame.shape[1], frame.shape[0])).padded]
    methods, queue = plan.methods or {}, Queue(session.stream, overlap=True)
    calls: dict[str, list[Callable[[], object]]] = defaultdict(list)

    def record_call(step: Step, inputs: list[torch.Tensor], _output: torch.Tensor) -> None:
        calls[step.stage].append(partial(run_step, step, inputs, plan.tensors, methods, queue))

    def run_stage(stage: str) -> None:
        for call in calls[stage]:
            call()

    with runner.use_torch():
        pixels = torch.from_numpy(frame).to(session.device)
        uploaded = DeviceFrame(pixels.data_ptr(), frame.shape, pixels.stride(), session.device.index, pixels)
        targets = plan.tensors["images"], plan.tensors["sizes"], session.stream
        calls[PREPROCESS].append(partial(network.kernels.preprocess, network.config, [uploaded], *targets))
        network.run(plan.tensors, methods, record_call)
        return {stage: time_graph(session, partial(run_stage, stage), repeats) for stage in STAGES}
