"""Steps, schedules and starting weights, without a run around them."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.source import Model
from rcnn_train import checkpoint
from rcnn_train.training import optimizer_step
from rcnn_train.training import schedule as scheduling
from rcnn_train.training.auto_config import derive_config
from rcnn_train.training.batches import BatchSource
from rcnn_train.training.distributed import DistributedContext
from rcnn_train.training.networks import adapt_network, create_network
from rcnn_train.training.optimizer_step import OptimizerStep, compute_lr_factor
from rcnn_train.training.presets import PRESETS, Recipe
from rcnn_train.training.schedule import Schedule
from tests.train.training.shapes import shapes

CPU = DistributedContext(torch.device("cpu"), "fp32")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return shapes(tmp_path_factory.mktemp("learning") / "data", 6)


@pytest.fixture
def network(tiny_checkpoint):
    return checkpoint.load_faster_rcnn(Model.find(tiny_checkpoint))[0]


def run_one_step(network, dataset, recipe, context=CPU):
    """The losses, and the names of the averaged tensors that changed."""
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    batch = BatchSource(dataset, network.config, recipe, seed=0)[0]
    losses = OptimizerStep(network, recipe, context, 0).run_step(batch, 0, 0.5)
    assert all(map(math.isfinite, losses))
    return losses, {
        key for key, tensor in network.state_dict().items() if not tensor.cpu().equal(before[key])
    }


@pytest.mark.parametrize("name", ["small", "medium", "large"])
def test_every_preset_takes_a_step(name, dataset):
    preset = PRESETS[name]
    network = create_network(derive_config(preset, dataset, {"min_size": 64}), pretrained=False)
    recipe = replace(preset.recipe, batch=2, rois=replace(preset.recipe.rois, samples=8))
    _, changed = run_one_step(network, dataset, recipe)
    assert {key.partition(".")[0] for key in changed} == {"trunk", "pyramid", "rpn", "head"}
    assert next(iter(network.state_dict())) not in changed


@pytest.mark.parametrize("frozen_norms", [False, True])
def test_only_the_layers_past_stride_4_learn(frozen_norms, network, dataset):
    _, changed = run_one_step(network, dataset, Recipe(frozen_norms=frozen_norms))
    assert {key.split(".")[1] for key in changed if key.startswith("trunk.")} == {"layer2"}
    assert ("trunk.layer2.0.bn1.running_mean" in changed) != frozen_norms


def test_norms_without_epsilon_as_in_the_coco_weights_can_be_fine_tuned(network, dataset):
    exact = adapt_network(network, network.config.with_changes({"norm_eps": 0}))
    assert run_one_step(exact, dataset, Recipe(frozen_norms=True))[1]


def test_images_with_no_objects_train_as_background(network, dataset):
    (objectness, rpn_box, classes, box), changed = run_one_step(network, dataset.select_images([5]), Recipe())
    assert objectness > 0 and classes > 0 and rpn_box == box == 0
    assert "head.logits.bias" in changed


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "bf16"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("fp32", "bf16", "fp16")),
    ],
)
def test_mixed_precision_reaches_every_layer(device, precision, network, dataset):
    recipe = Recipe(batch=1, weight_decay=0)
    step_runner = OptimizerStep(network, recipe, DistributedContext(torch.device(device), precision), 0)
    before = {name: p.clone() for name, p in step_runner.model.named_parameters() if p.requires_grad}
    batch = BatchSource(dataset.select_images([0]), network.config, recipe, seed=0)[0]
    for step in range(20 if precision == "fp16" else 1):
        step_runner.run_step(batch, step, 0.5)
    after = dict(step_runner.model.named_parameters())
    assert [name for name, old in before.items() if after[name].equal(old)] == []


def test_steps_that_overflow_change_nothing_and_end_in_an_error(network, dataset, monkeypatch):
    monkeypatch.setattr(optimizer_step, "MAX_FAILED_STEPS", 2)
    step_runner, batch = (
        OptimizerStep(network, Recipe(), CPU, 0),
        BatchSource(dataset, network.config, Recipe(), seed=0)[0],
    )
    norm = step_runner.model.trunk.get_submodule("layer2.0.bn1")
    step_runner.run_step(batch, 0, 0.5)
    before = {name: tensor.clone() for name, tensor in step_runner.state_dict()["learning"].items()}
    norm.register_forward_pre_hook(lambda _, arguments: arguments[0] * math.inf)
    step_runner.run_step(batch, 1, 0.5)
    torch.testing.assert_close(step_runner.state_dict()["learning"], before, atol=0, rtol=0)
    assert all(tensor.isfinite().all() for tensor in network.state_dict().values())
    with pytest.raises(RcnnError, match="diverged"):
        step_runner.run_step(batch, 2, 0.5)


def test_the_model_is_an_average_of_the_steps(network, dataset):
    step_runner = OptimizerStep(network, Recipe(), CPU, 0)
    before = network.head.logits.weight.clone()
    step_runner.run_step(BatchSource(dataset, network.config, Recipe(), seed=0)[0], 60, 0.5)
    latest = step_runner.model.head.logits.weight.detach()
    torch.testing.assert_close(network.head.logits.weight - before, (latest - before) / 4, atol=1e-6, rtol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_updates_equal_pytorchs_clipping_and_unfused_optimizer(optimizer, network, dataset):
    """Also after resuming from the state of an unfused optimiser, as earlier run directories have it."""
    recipe = Recipe(optimizer=optimizer, max_gradient_norm=0.1, batch=1)
    step_runner, batches = (
        OptimizerStep(network, recipe, CPU, 0),
        BatchSource(dataset, network.config, recipe, seed=0),
    )
    groups = step_runner._optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    expected = {parameter: parameter.detach().clone() for parameter in parameters}
    for parameter in parameters:
        parameter.register_hook(lambda gradient, p=parameter: setattr(expected[p], "grad", gradient.clone()))
    settings = [
        {"params": [expected[p] for p in group["params"]], "lr": group["peak"] * compute_lr_factor(0, 0.5)}
        | {name: group[name] for name in ("peak", "weight_decay")}
        for group in groups
    ]
    if optimizer == "sgd":
        reference = torch.optim.SGD(settings, momentum=0.9)
    else:
        reference = torch.optim.AdamW(settings, betas=(0.9, 0.99))
    for step in range(3):
        if step == 2:
            step_runner.load_state_dict(
                step_runner.state_dict() | {"optimizer": copy.deepcopy(reference.state_dict())}
            )
        step_runner.run_step(batches[step], step, 0.5)
        assert torch.nn.utils.clip_grad_norm_(expected.values(), 0.1) > 0.1
        reference.step()
        torch.testing.assert_close(parameters, list(expected.values()), atol=3e-7, rtol=0)


def test_fine_tuning_keeps_the_classes_that_it_knows_by_name(network):
    new = adapt_network(
        network, network.config.with_changes({"class_names": ["fox", "Bird"], "class_ids": [0, 9]})
    )
    assert new.head.logits.weight[[0, 2]].equal(network.head.logits.weight[[0, 3]])
    assert new.head.deltas.weight[8:].equal(network.head.deltas.weight[12:])
    assert not new.head.logits.weight[1].equal(network.head.logits.weight[1])
    assert new.head.fcs[0][0].weight.equal(network.head.fcs[0][0].weight)


def test_the_rate_warms_up_and_decays():
    rates = [compute_lr_factor(step, step / 1000) for step in range(1000)]
    assert rates[0] < 0.01 and rates[-1] < 0.02 and rates[50] == max(rates) > 0.99
    assert rates[:50] == sorted(rates[:50]) and rates[50:] == sorted(rates[50:], reverse=True)


@pytest.mark.parametrize(("total_steps", "steps", "ends"), [(None, 61, 91), (10, 10, 20)])
def test_a_time_limit_holds_when_the_pace_changes(total_steps, steps, ends, monkeypatch):
    clock = [10.0]  # Start-up has taken this long.
    monkeypatch.setattr(scheduling.time, "monotonic", lambda: clock[0])
    schedule = Schedule(total_steps, 100, start_time=0, image_seconds=0.02, _last_step_time=10)
    reached = [0]
    while schedule.progress < 1:
        clock[0] += 1 if schedule.step < 41 else 2
        schedule.advance_step(validation_size=100)
        reached.append(schedule.progress)
    # 5 s are left for the plots, and 4 s to validate two sets of weights.
    assert (schedule.step, clock[0]) == (steps, ends)
    assert reached == sorted(set(reached)) and reached[-2] >= 0.9
    assert schedule.get_final_image_count(10_000) == 375
