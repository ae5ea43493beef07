"""Faster R-CNN's three schedules, and the first Faster R-CNN beyond training."""

import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from rcnn_export.engine.build_job import build_engine_file
from rcnn_export.onnx_export.export import export_checkpoint
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import compare_detections, to_detections
from rcnn_train import checkpoint
from rcnn_train.backend.cuda import runner
from rcnn_train.backend.module_runner import ModuleRunner
from rcnn_train.training.matching import GroundTruth, pad_ground_truths
from rcnn_train.training.objective import Objective, get_canvas_sizes, sample_rois
from rcnn_train.training.optimizer_step import OptimizerStep
from rcnn_train.training.pooling import FlatFeatureTable
from rcnn_train.training.presets import Recipe
from rcnn_train.training.strategies.stages import AlternatingStrategy
from tests.support import oracle
from tests.support.emulator.session import emulate_torch_gpu
from tests.train.model.small_networks import make_network

FPN_SETTINGS = {
    "pyramid": True,
    "pyramid_norm": True,
    "pyramid_channels": 16,
    "trunk_strides": [4, 8],
    "anchor_sizes": [[16], [24]],
    "roi_pooling": "align",
}
IMAGES = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
GROUND_TRUTH = GroundTruth(torch.tensor([[10.0, 12, 34, 30]]), torch.tensor([1]), torch.zeros(0, 4))


def find_changed_modules(before, after):
    return {name.partition(".")[0] for name, tensor in after.items() if not tensor.equal(before[name])}


def test_each_of_the_four_steps_changes_only_its_own_layers(train_small, tmp_path, monkeypatch):
    ends, proposers, finish_stage, step = [], [], AlternatingStrategy.finish_stage, OptimizerStep.run_step

    def record_weights(self, stage):
        ends.append({name: tensor.clone() for name, tensor in self.network.state_dict().items()})
        finish_stage(self, stage)
        ends.append({name: tensor.clone() for name, tensor in self.network.state_dict().items()})

    monkeypatch.setattr(AlternatingStrategy, "finish_stage", record_weights)
    monkeypatch.setattr(
        OptimizerStep,
        "run_step",
        lambda self, *rest: proposers.append(self._objective.proposer) or step(self, *rest),
    )
    train_small(
        "faster-rcnn", model=FPN_SETTINGS, schedule="alternating", config={"recipe": {"frozen_norms": False}}
    )
    first, restart, second, _, third, _, fourth, _ = ends
    initial = load_file(tmp_path / "faster-rcnn.safetensors")
    assert find_changed_modules(initial, first) >= {"trunk", "pyramid", "rpn"} and first[
        "head.fcs.0.0.weight"
    ].equal(initial["head.fcs.0.0.weight"])
    assert not find_changed_modules(initial, restart) & {"trunk", "pyramid"}
    assert find_changed_modules(restart, second) == {"trunk", "pyramid", "head"}
    assert find_changed_modules(second, third) == {"rpn"} and find_changed_modules(third, fourth) == {"head"}
    assert find_changed_modules(second, load_file(tmp_path / "run/best.safetensors")) == {"rpn", "head"}

    assert [proposer is not None for proposer in proposers] == [False] * 2 + [True] * 2 + [False] * 4
    network = checkpoint.load_faster_rcnn(Model.find(tmp_path / "run/best.safetensors"))[0]
    network.load_state_dict(first)
    proposed = [net.rpn(net.pyramid(net.trunk(IMAGES))) for net in (proposers[2], network)]
    torch.testing.assert_close(*proposed, atol=1e-4, rtol=1e-4)


def test_alternating_resumes_within_and_between_its_steps(check_resumes):
    check_resumes("faster-rcnn", [(0, 1), (0, 2), (1, 1), (2, 1), (3, 1)], schedule="alternating")


def test_exact_resumes(check_resumes):
    check_resumes("faster-rcnn", [(0, 1)], schedule="exact", model={"roi_pooling": "align"})


def test_the_steps_share_a_time_limit(train_small, tmp_path, monkeypatch):
    clock, real, step = [], time.monotonic, OptimizerStep.run_step
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(clock))
    monkeypatch.setattr(OptimizerStep, "run_step", lambda *arguments: clock.append(1000) or step(*arguments))
    train_small("faster-rcnn", schedule="alternating", epochs=None, minutes=8500 / 60)
    rows = (tmp_path / "run/metrics.csv").read_text().splitlines()
    assert [row.split(",")[1:3] for row in rows] == [["stage", "step"], *([stage, "2"] for stage in "1234")]


def test_gradcheck_of_the_heads_losses_in_the_proposals_coordinates():
    network = make_network("faster-rcnn", roi_pooling="align", roi_aligned=True).double()
    for layer in (network.head.logits, network.head.deltas):
        layer.weight.data.normal_(std=0.1)
    objective = Objective(network, Recipe(jittered=0), exact=True)
    feature_table = FlatFeatureTable(network.requires_grad_(False).trunk(IMAGES.double()))
    ground_truth = pad_ground_truths(
        [GroundTruth(GROUND_TRUTH.boxes.double(), GROUND_TRUTH.labels, GROUND_TRUTH.ignored)]
    )

    def compute_losses(proposals):
        torch.manual_seed(0)
        inputs = proposals[None], torch.tensor([2]), ground_truth, objective.recipe, get_canvas_sizes(IMAGES)
        return objective.run_head_losses(feature_table, sample_rois(*inputs, network.config).drop_padding())

    boxes = [[11.3, 10.7, 33.1, 31.9], [30.2, 25.6, 51.7, 58.4]]
    proposals = torch.tensor(boxes, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compute_losses, proposals)
    assert torch.autograd.grad(compute_losses(proposals)[0], proposals)[0].abs().min() > 1e-6


@pytest.mark.parametrize("exact", [False, True])
def test_the_heads_losses_reach_the_rpns_deltas_only_under_exact(exact):
    network = make_network("faster-rcnn", roi_pooling="align")
    losses = Objective(network, Recipe(), exact=exact)(IMAGES, pad_ground_truths([GROUND_TRUTH]))
    for loss in losses[2:]:
        (gradient,) = torch.autograd.grad(loss, network.rpn.predict.deltas.weight, retain_graph=True)
        assert gradient.any() == exact


@pytest.mark.parametrize(("schedule", "exact"), [(None, False), ("exact", True)])
def test_the_schedule_reaches_the_objective(schedule, exact, train_small, tmp_path):
    # Without a box loss of its own, nothing else moves the RPN's deltas.
    config = {"recipe": {"rpn_lambda": 0, "weight_decay": 0}}
    train_small("faster-rcnn", model={"roi_pooling": "align"}, schedule=schedule, config=config)
    assert load_file(tmp_path / "run/last.safetensors")["rpn.predict.deltas.bias"].any() == exact


def test_lambda_weighs_a_box_loss_that_is_divided_by_the_cells():
    network, actual = make_network("faster-rcnn"), []
    for weight in (None, 10):
        torch.manual_seed(0)
        recipe = Recipe().with_changes({"rpn_lambda": weight, "anchors": {"samples": 64}})
        actual.append(Objective(network, recipe)(IMAGES, pad_ground_truths([GROUND_TRUTH])))
    torch.testing.assert_close(actual[1], actual[0] * torch.tensor([1, 10 * 64 / 16**2, 1, 1]))


def test_an_image_that_no_anchor_fits_gives_the_rpn_no_loss():
    network = make_network("faster-rcnn", anchor_sizes=[[500]])
    losses = Objective(network, Recipe(border_anchors=False), head=False)(
        IMAGES, pad_ground_truths([GROUND_TRUTH])
    )
    losses.sum().backward()
    assert not losses.any()


def test_a_skipped_level_is_left_out_of_the_rpns_losses():
    network, actual = make_network("faster-rcnn", **FPN_SETTINGS, rpn_skipped=[0]), []
    for exact in (False, True):  # The first reads the chosen cells alone, and the second the RPN's maps.
        torch.manual_seed(0)
        actual.append(Objective(network, Recipe(), exact=exact)(IMAGES, pad_ground_truths([GROUND_TRUTH])))
    torch.testing.assert_close(*actual)


def test_the_2015_network_exports_builds_and_runs_on_the_kernels(tmp_path, monkeypatch):
    network, frame = (
        make_network("faster-rcnn", trunk="alexnet", trunk_strides=[16], pyramid_channels=256),
        oracle.make_scene(96, 64, 0),
    )
    for layer in (network.rpn.predict.scores, network.head.logits):
        layer.weight.data.normal_()
    checkpoint.save_checkpoint(network, tmp_path / "model.safetensors")
    expected = to_detections(ModuleRunner(network).infer([frame]))

    export_checkpoint(Model.find(tmp_path / "model.safetensors"), tmp_path / "model.onnx")
    with Detector(tmp_path / "model.onnx", device="cpu", score=None) as detector:
        result = compare_detections([detector(frame)], expected, min_score=0.06)
    assert result and result.detection_count > 3, result

    graph = load_graph(Model.find(tmp_path / "model.onnx"))
    with (
        emulate_torch_gpu() as device,
        closing(runner.CudaRunner(graph, device=device, precision="fp32")) as cuda,
    ):
        assert compare_detections(to_detections(cuda.infer([frame])), expected, min_score=0.06)

    pytest.importorskip("tensorrt_rtx")
    build_engine_file(
        Model.find(tmp_path / "model.onnx"), tmp_path / "model.engine", size=Size(96, 64), target="sm86"
    )
    assert EngineFile.read(tmp_path / "model.engine").metadata.config == network.config
