"""Work is given to the right stage. The clocks here count work, so that nothing depends on a timing."""

import re
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rcnn_runtime import Detector, sample, timing
from rcnn_runtime.backends.onnxruntime import node_stages, profiling
from rcnn_runtime.backends.onnxruntime.session import CPU
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models.config import ModelConfig
from rcnn_runtime.models.source import Model
from rcnn_runtime.timing import (
    BACKBONE_FPN,
    DETECT,
    HEAD,
    POOL,
    PREPROCESS,
    PREPROCESS_TO_RPN,
    PROPOSE,
    RPN,
    STAGES,
)
from rcnn_train.backend import stage_times
from rcnn_train.backend.cuda import runner
from rcnn_train.backend.module_runner import ModuleRunner
from rcnn_train.checkpoint import load_faster_rcnn
from rcnn_train.model.builder import build_network
from tests.runtime.backends.tensorrt.fixtures import engines, fake_tensorrt, make_frames, tiny_split  # noqa: F401
from tests.train.backend.conftest import device  # noqa: F401

OWNERS = {"trunk": BACKBONE_FPN, "pyramid": BACKBONE_FPN, "rpn": RPN, "head": HEAD}
"""Of the weights, by their names, which the stages are not derived from."""


@pytest.fixture(params=["functions", "inlined"])
def graph(request):
    graph = load_graph(Model.find(sample.MODEL, config={"min_size": 64}))
    if request.param == "inlined":
        transforms.inline_functions(graph)
    return graph


def test_each_node_is_in_the_stage_of_its_weights_or_its_scope(graph):
    scopes, checked = (
        {"preprocess": PREPROCESS, "Propose": PROPOSE, "PyramidRoIAlign": POOL, "Detect": DETECT},
        set(),
    )
    for node, stage in zip(graph.graph.node, node_stages.assign_node_stages(graph), strict=True):
        weights = re.search(r"network\.(\w+)", " ".join(node.input))
        scope = node.op_type if node.domain else node.name.partition("/")[0]
        if wanted := OWNERS[weights[1]] if weights else scopes.get(scope):
            assert stage == wanted, node.name
            checked.add(stage)
    assert checked == set(STAGES)


def test_fused_and_added_layers_are_traced(graph):
    ran = ["preprocess/Pad_35", "relu_1_nchwc", "ReorderOutput_token_9", "relu_16_nchwc", "fused node_linear"]
    ran += ["_inlfunc_Propose_Propose/proposals", "_inlfunc_Detect_Detect/Max_70", "features0_nchwc"]
    times = node_stages.LayerStages(graph).sum_times((name, 2**n) for n, name in enumerate(ran))
    assert list(times.values()) == [1, 2 + 4 + 128, 8, 32, 0, 16, 64]


def test_the_real_profilers_layers_are_known(graph, monkeypatch):
    names, times = [], node_stages.LayerStages.sum_times
    monkeypatch.setattr(
        node_stages.LayerStages, "sum_times", lambda self, ran: names.extend(ran) or times(self, ran)
    )
    profile = profiling.profile_by_layer(graph, make_frames(2))
    assert len(profile) == 2 and all(one[stage] > 0 for one in profile for stage in STAGES)
    layers = node_stages.LayerStages(graph)
    unknown = [name for name, _ in names if not layers.get_stage(name) and not name.startswith("Reorder")]
    assert len(unknown) < len(names) / 20, unknown


def test_each_cut_runs_and_adds_one_stage(monkeypatch):
    graph, opened = load_graph(Model.find(sample.MODEL, config={"min_size": 64})), profiling.open_session

    def counting(cut, providers):
        size = sum(not node.output[0].startswith("cut/") for node in cut.graph.node)
        return SimpleNamespace(session=opened(cut, providers), size=size)

    def milliseconds(cut, frame):
        assert cut.session.run(None, {"frames": frame[None]})
        return cut.size

    monkeypatch.setattr(profiling, "open_session", counting)
    monkeypatch.setattr(profiling, "_time_frame", milliseconds)
    assert (
        profiling.profile_by_prefix(graph, make_frames(2), [CPU])
        == [Counter(node_stages.assign_node_stages(graph))] * 2
    )


def layers_run(network, monkeypatch):
    """Each stage's time, by a clock that advances a millisecond in each convolution and linear layer."""
    ticks = []
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.register_forward_pre_hook(lambda *_: ticks.append(1))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(ticks) / 1000))
    timer = stage_times.install_stopwatch(ModuleRunner(network.eval()))
    timer(make_frames(1)[0])
    return [(stage, round(count)) for stage, count in timer(make_frames(1)[0]).items()]


def test_torch(tiny_checkpoint, monkeypatch):
    # Ten convolutions of ResNet-18 and four of the pyramid; two on each of three levels; four linear layers.
    counts = layers_run(load_faster_rcnn(Model.find(tiny_checkpoint))[0], monkeypatch)
    assert counts == list(zip(STAGES, [0, 14, 6, 0, 0, 4, 0], strict=True))


@pytest.mark.parametrize("system", ["rcnn", "fast-rcnn"])
def test_the_older_systems(system, monkeypatch):
    trunk = {"trunk": "resnet18", "trunk_strides": [4], "pyramid": False, "pyramid_channels": 64}
    small = {"min_size": 64, "search_size": 48, "search_proposals": 5, "warp_size": 40, "head_fcs": [8]}
    rest = {"class_names": ["a"], "class_ids": [1], "pooled_level": False, "anchor_sizes": [8]}
    counts = layers_run(build_network(ModelConfig(system=system, **trunk, **small, **rest)), monkeypatch)
    warp = [("warp", 0)] if system == "rcnn" else []
    after = [("trunk", 5), ("pooling", 0), (HEAD, 3), (DETECT, 0)]
    assert counts == [(PREPROCESS, 0), ("selective search", 0), *warp, *after]


def test_torch_on_a_gpu(device, tiny_onnx):  # noqa: F811
    graph = load_graph(Model.find(tiny_onnx, config={"min_size": 32}))
    with closing(runner.CudaRunner(graph, device=device, precision="fp32")) as opened:
        before = opened.infer(make_frames(1))
        times = stage_times.time_graph_stages(opened, make_frames(1)[0])
        assert tuple(times) == STAGES and min(times.values()) > 0
        assert all(map(np.array_equal, before.values(), opened.infer(make_frames(1)).values()))


def test_tensorrt(fake_tensorrt, engines):  # noqa: F811
    path = engines("fp16")
    with Detector(path) as detector:
        _, (times,) = detector.backend.profile(make_frames(1))
    assert list(times) == [PREPROCESS_TO_RPN, PROPOSE, POOL, HEAD, DETECT] and min(times.values()) > 0
