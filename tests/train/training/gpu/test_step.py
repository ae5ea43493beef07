"""Whole passes and steps on the kernels, against the references."""

import copy
import math
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from rcnn_runtime.errors import BackendError
from rcnn_train.training import matching, optimizer_step, runners
from rcnn_train.training.batches import normalize_frames
from rcnn_train.training.distributed import DistributedContext
from rcnn_train.training.gpu import operators
from rcnn_train.training.gpu.operators import KernelOperators
from rcnn_train.training.matching import BatchGroundTruth, pad_ground_truths
from rcnn_train.training.networks import ALL_PREFIXES, make_trainable_copy
from rcnn_train.training.objective import Objective
from rcnn_train.training.operators import REFERENCE_OPERATORS
from rcnn_train.training.optimizer_step import OptimizerStep, StageTask
from tests.train.training.gpu.fake_graph import record_synchronizations
from tests.train.training.gpu.inputs import SMALL_RECIPE, assert_relative_error, make_batch, make_network

NORMS_EVERYWHERE = {"pyramid_norm": True, "head_convs": [8], "rpn_convs": 2}
MOBILENET = {"trunk": "timm/mobilenetv3_small_050", "trunk_strides": [8, 16], "rpn_softmax": True}


@pytest.mark.parametrize(
    ("model_changes", "recipe_changes", "options", "is_static"),
    [
        ({}, {"frozen_norms": True}, {}, True),
        (NORMS_EVERYWHERE, {"border_anchors": False, "rpn_lambda": 10}, {}, True),
        (MOBILENET, {}, {"head": False}, True),
        ({}, {}, {"exact": True}, False),
        ({"roi_pooling": "max"}, {"candidates": 12000}, {}, False),
    ],
    ids=["frozen norms", "batch statistics", "timm, RPN alone", "exact", "beyond the limits"],
)
def test_losses_and_gradients_equal_the_reference(device, model_changes, recipe_changes, options, is_static):
    """The second image has fewer candidates than samples, so the static pass has padding."""
    recipe, batch = SMALL_RECIPE.with_changes(recipe_changes), make_batch(0)
    initial = make_trainable_copy(make_network(**model_changes), recipe).to(
        device, memory_format=torch.channels_last
    )
    images = normalize_frames(batch.frames.to(device), initial.config)
    ground_truth = BatchGroundTruth(
        *(field.to(device) for field in pad_ground_truths(batch.ground_truths, static=True))
    )
    results = []
    for operator_set in (REFERENCE_OPERATORS, KernelOperators(torch.float32)):
        network = copy.deepcopy(initial)
        objective = Objective(network, recipe, operator_set, **options)
        torch.manual_seed(0)
        losses = objective(images, ground_truth)
        losses.sum().backward()
        gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
        results.append(dict(enumerate(losses)) | gradients | dict(network.named_buffers()))
    assert objective.is_static == is_static and (losses[:2] > 0).all()
    assert_relative_error(results[1], results[0], 1e-3)


@contextmanager
def forbid_synchronization(device):
    torch.cuda.set_sync_debug_mode("error") if device.type == "cuda" else None
    try:
        with record_synchronizations() as synchronizations:
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default") if device.type == "cuda" else None
    assert synchronizations == []


@pytest.mark.parametrize(("precision", "optimizer"), [("bf16", "adamw"), ("fp16", "sgd")])
def test_a_step_has_no_host_synchronization(device, precision, optimizer, monkeypatch):
    """Without a graph, so that every operator is seen. The first step uploads the constants."""
    monkeypatch.setattr(optimizer_step, "GraphRunner", runners.EagerRunner)
    step_runner = OptimizerStep(
        make_network(), replace(SMALL_RECIPE, optimizer=optimizer), DistributedContext(device, precision), 0
    )
    step_runner.run_step(make_batch(0), 0, 0)
    batch = make_batch(1, box_counts=(1, 5))
    with forbid_synchronization(device):
        result = step_runner.enqueue_step(batch, 1, 0)
    assert (result[:4] > 0).all()


def test_a_step_waits_for_the_device_once(emulator):
    step_runner, batch = (
        OptimizerStep(make_network(), SMALL_RECIPE, DistributedContext(torch.device("cpu"), "fp32"), 0),
        make_batch(0),
    )
    step_runner.run_step(batch, 0, 0)
    emulator.calls.clear()
    with record_synchronizations() as synchronizations:
        step_runner.run_step(batch, 1, 0)
    assert synchronizations == ["tolist"] and "roi_align_backward" in emulator.launches
    assert not [name for name in emulator.calls if "Synchronize" in name or "Memcpy" in name]


def test_the_synchronization_counter_sees_those_of_the_reference():
    step_runner, batch = (
        OptimizerStep(make_network(), SMALL_RECIPE, DistributedContext(torch.device("cpu"), "fp32"), 0),
        make_batch(0),
    )
    with record_synchronizations() as synchronizations:
        step_runner.enqueue_step(batch, 0, 0)
    assert {"aten.nonzero.default", "aten.index.Tensor", "aten._local_scalar_dense.default"} <= {
        *synchronizations
    }


def test_graph_replays_equal_eager_steps(device, monkeypatch):
    """Over two canvases and two paddings of the boxes."""
    monkeypatch.setattr(matching, "MIN_STATIC_ROWS", 4)
    wide, tall, crowded = {}, {"height": 64, "width": 32}, {"box_counts": (1, 6)}
    shapes = [wide, wide, wide, tall, crowded, wide, tall, wide, tall, crowded]
    batches = [make_batch(seed, **options) for seed, options in enumerate(shapes)]
    recipe, context = replace(SMALL_RECIPE, optimizer="sgd", dropout=0.1), DistributedContext(device, "fp32")
    captures, capture_graph = [], runners.capture_graph
    monkeypatch.setattr(
        runners, "capture_graph", lambda sibling: captures.append(sibling) or capture_graph(sibling)
    )

    def train_steps():
        step_runner = OptimizerStep(make_network(), recipe, context, 0)
        losses = [step_runner.run_step(batch, step, 0.5) for step, batch in enumerate(batches)]
        return {"losses": torch.tensor(losses)} | step_runner.state_dict()["average"]

    actual = train_steps()
    assert [sibling is not None for sibling in captures] == [False, False, True, True]
    monkeypatch.setattr(optimizer_step, "GraphRunner", runners.EagerRunner)
    assert_relative_error(actual, train_steps(), 1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_an_overflow_in_a_graph_changes_only_the_loss_scale(device, optimizer):
    task = StageTask(ALL_PREFIXES, partial(Objective, head=False))
    step_runner = OptimizerStep(
        make_network(),
        replace(SMALL_RECIPE, optimizer=optimizer),
        DistributedContext(device, "fp16"),
        0,
        task,
    )
    state = copy.deepcopy(step_runner.state_dict())
    step_runner.load_state_dict(state | {"scaler": state["scaler"] | {"scale": 2.0**40}})
    for step in range(3):
        step_runner.run_step(make_batch(step), step, 0.5)
    assert step_runner.failed_step_count == 3 and step_runner.state_dict()["scaler"]["scale"] == 2.0**37
    for part in ("learning", "average"):
        torch.testing.assert_close(step_runner.state_dict()[part], state[part], atol=0, rtol=0)

    step_runner._scaler.update(1.0)
    assert (
        all(map(math.isfinite, step_runner.run_step(make_batch(0), 3, 0.5)))
        and not step_runner.failed_step_count
    )
    tensors, name = step_runner.state_dict()["learning"], "rpn.predict.weight"
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert not tensors[name].equal(state["learning"][name])


def test_a_failed_capture_falls_back_to_eager_steps(device, monkeypatch, logged):
    """The second canvas fails after its backward pass. On a GPU a synchronisation invalidates the capture."""
    wide, tall = {}, {"height": 64, "width": 32}
    batches = [make_batch(seed, **shape) for seed, shape in enumerate([wide, tall, wide, tall, wide, tall])]
    recipe = replace(SMALL_RECIPE, optimizer="sgd", frozen_norms=True)
    siblings, capture_graph = [], runners.capture_graph

    @contextmanager
    def fail_second_capture(sibling):
        siblings.append(sibling)
        rng_state = torch.get_rng_state()
        with capture_graph(sibling) as graph:
            yield graph
            if sibling and device.type == "cuda":
                torch.ones(1, device=device).item()
            elif sibling:
                torch.set_rng_state(rng_state)  # Only the fake capture draws random numbers.
                raise RuntimeError("operation not permitted when stream is capturing")

    def train_steps():
        step_runner = OptimizerStep(make_network(), recipe, DistributedContext(device, "fp32"), 0)
        losses = [step_runner.run_step(batch, step, 0.5) for step, batch in enumerate(batches)]
        return {"losses": torch.tensor(losses)} | step_runner.state_dict()["learning"]

    monkeypatch.setattr(runners, "capture_graph", fail_second_capture)
    actual = train_steps()
    assert len(siblings) == 2 and len(logged) == 1 and logged[0].startswith("Training without CUDA graphs")
    monkeypatch.setattr(optimizer_step, "GraphRunner", runners.EagerRunner)
    assert_relative_error(actual, train_steps(), 1e-3)


def test_a_gpu_without_nvrtc_trains_on_the_references(monkeypatch, logged):
    def raise_backend_error(_device):
        raise BackendError("the CUDA kernels need NVRTC")

    monkeypatch.setattr(operators, "use_device", raise_backend_error)
    assert (
        operators.select_operators(DistributedContext(torch.device("cuda", 0), "bf16")) is REFERENCE_OPERATORS
    )
    assert logged == ["Training without the CUDA kernels, which is slower: the CUDA kernels need NVRTC"]
