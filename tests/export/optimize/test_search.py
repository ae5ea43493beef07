"""The search and the command. The timing function is replaced, so that no test depends on a timing."""

import json
import os
from dataclasses import replace
from itertools import chain, repeat

import cv2
import numpy as np
import onnx
import pytest

from rcnn_edge import optimize_model
from rcnn_export.optimize.evaluation import latency
from rcnn_export.optimize.evaluation.accuracy import AccuracyEvaluator
from rcnn_export.optimize.evaluation.samples import ImageSource
from rcnn_export.optimize.evaluation.scoring import AccuracyResult, ApDrop
from rcnn_export.optimize.passes.backbone_pruning import BackbonePruner
from rcnn_export.optimize.pipeline import run_optimization
from rcnn_export.optimize.search import candidates, greedy
from rcnn_export.optimize.search.candidate_builder import CandidateBuilder, Plan
from rcnn_runtime import Detector
from rcnn_runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from rcnn_runtime.backends.registry import open_graph
from rcnn_runtime.detections import Detections
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.graph.transforms import get_metadata
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import to_detections
from tests.export.optimize.labels import make_labels
from tests.runtime.backends.tensorrt.fixtures import SIZE, make_frames


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for index, frame in enumerate(make_frames(14)):
        cv2.imwrite(str(directory / f"{index:02}.png"), frame)
    return directory


@pytest.fixture
def optimize_tiny(tiny_onnx, photos, tmp_path, monkeypatch):
    """Returns a function that optimizes the tiny model with a time proportional to the proposal count."""
    monkeypatch.setattr(
        latency, "_time_inference", lambda backend, _: backend.metadata.config.propose.proposals / 40
    )
    monkeypatch.setitem(candidates.WIDTHS, "proposals", ("{} proposals", (24, 1)))
    monkeypatch.setattr(candidates, "INT8_FRACTIONS", (1,))
    monkeypatch.setattr(candidates, "BACKBONE_FRACTIONS", (0.85,))

    def run_search(**options):
        out = tmp_path / "out.onnx"
        result = optimize_model(tiny_onnx, photos, out, backend="onnxruntime", **options)
        return result, {step.title: step.outcome for step in result.steps}, get_metadata(onnx.load(out))

    return run_search


def test_only_steps_that_are_faster_and_within_the_budget_are_accepted(optimize_tiny):
    result, outcomes, metadata = optimize_tiny(max_drop=21, size=Size(160, 100))
    assert [step.title for step in result.accepted_steps] == ["24 proposals"]
    assert result.speedup > 1 and result.path.is_file() and "<td>over budget</td>" in result._repr_html_()
    assert result.to_pandas()["title"].tolist() == [step.title for step in result.steps]
    assert (outcomes["1 proposals"], outcomes["int8 in the trunk"]) == ("over budget", "not faster")
    assert (metadata.config.propose.proposals, metadata.quantized, metadata.frame_size) == (
        24,
        False,
        (160, 100),
    )
    assert result.source_seconds / result.seconds == pytest.approx(40 / 24)
    assert 0 < result.accuracy.search_bound <= 21 and "too few to measure" in result.caveats[0]


def test_a_step_that_fails_on_the_real_backend_is_reverted(optimize_tiny, monkeypatch):
    monkeypatch.setattr(
        AccuracyEvaluator, "evaluate_backend", lambda *_: AccuracyResult(ApDrop(0, 50, 0), None)
    )
    result, outcomes, metadata = optimize_tiny(max_drop=21)
    assert (outcomes["24 proposals"], metadata.config.propose.proposals) == ("undone", 40)
    assert "holds the source model" in str(result)


def test_a_step_that_was_reverted_for_an_earlier_one_is_retried(optimize_tiny, monkeypatch):
    def time_inference(backend, _):
        config = backend.metadata.config
        return config.min_size / 96 * (1 + (config.propose.proposals > 24))

    def score_graph(_evaluator, graph):
        """The smaller input loses 1.5 ± 1 points on the labels, which only the final check refuses."""
        return AccuracyResult(ApDrop(50, 0, 0), ApDrop(50, 1.5 * (graph.config.min_size < 96), 1))

    monkeypatch.setattr(latency, "_time_inference", time_inference)
    monkeypatch.setattr(AccuracyEvaluator, "evaluate_graph", score_graph)
    monkeypatch.setattr(
        AccuracyEvaluator, "evaluate_backend", lambda self, _, graph: score_graph(self, graph)
    )
    result, _, metadata = optimize_tiny(max_drop=1)
    assert [(step.title, step.outcome) for step in result.steps[1:] if step.outcome != "not faster"] == [
        ("input of 64 pixels", "undone"),
        ("24 proposals", "undone"),
        ("24 proposals", "taken"),
    ]
    assert (metadata.config.propose.proposals, metadata.config.min_size) == (24, 96)
    assert result.accuracy.labelled.points == 0 and result.speedup == pytest.approx(2)


def test_a_cpu_with_bf16_times_each_stage_in_fp32_too(optimize_tiny, monkeypatch):
    monkeypatch.setattr(OnnxRuntimeBackend, "compute_dtype", "bf16")
    monkeypatch.setattr(
        latency, "_time_inference", lambda backend, _: 1 if "head" in backend.metadata.fp32_stages else 2
    )
    _, outcomes, metadata = optimize_tiny()
    assert (outcomes["fp32 in the trunk, pyramid and RPN"], metadata.fp32_stages) == ("not faster", ("head",))


def test_a_step_that_raises_an_error_is_skipped(optimize_tiny, monkeypatch, caplog):
    def fail_to_prune(*_):
        raise np.linalg.LinAlgError("Singular matrix")

    monkeypatch.setattr(BackbonePruner, "__init__", fail_to_prune)
    _, outcomes, metadata = optimize_tiny(max_drop=21)
    assert (outcomes["backbone pruned to 85%"], metadata.config.propose.proposals) == ("failed", 24)
    assert "Skipped backbone pruned to 85%: Singular matrix" in caplog.text


def test_distillation_retries_a_step_that_was_over_budget(optimize_tiny, monkeypatch):
    distilled_graphs = []

    def record_distillation(_builder, graph, _plan, seconds, _device):
        assert 0 < seconds <= 60
        distilled_graphs.append(graph)

    def score_graph(evaluator, graph):
        is_lossy = graph.config.min_size < 96 and not any(graph is other for other in distilled_graphs)
        return AccuracyResult(ApDrop(50, 2 * is_lossy, 0), None)

    monkeypatch.setattr(latency, "_time_inference", lambda backend, _: backend.metadata.config.min_size / 96)
    monkeypatch.setattr(CandidateBuilder, "distill_graph", record_distillation)
    monkeypatch.setattr(AccuracyEvaluator, "evaluate_graph", score_graph)
    monkeypatch.setattr(
        AccuracyEvaluator, "evaluate_backend", lambda self, _, graph: score_graph(self, graph)
    )
    _, outcomes, metadata = optimize_tiny(distill_minutes=1)
    assert outcomes["input of 64 pixels"] == "over budget"
    assert (outcomes["input of 64 pixels, distilled"], metadata.config.min_size) == ("taken", 64)


@pytest.mark.parametrize(
    ("required_rounds", "expected"),
    [
        (1, [("24 proposals", "taken"), ("8 proposals", "taken"), ("2 proposals", "taken")]),
        (2, [("24 proposals", "over budget"), ("24 proposals", "taken"), ("8 proposals", "over budget")]),
    ],
)
def test_a_round_goes_further_after_a_success_and_trains_on_after_a_failure(
    optimize_tiny, monkeypatch, required_rounds, expected
):
    def count_round(_builder, graph, *_):
        graph.weights["rounds"] = graph.weights.get("rounds", 0) + np.ones(())

    def score_graph(_evaluator, graph):
        is_lossy = graph.config.propose.proposals < 40 and graph.weights.get("rounds", 0) < required_rounds
        return AccuracyResult(ApDrop(50, 2 * int(is_lossy), 0), None)

    monkeypatch.setitem(candidates.WIDTHS, "proposals", ("{} proposals", (24, 8, 2)))
    monkeypatch.setattr(greedy, "UNTRAINABLE_PARAMETERS", ())
    monkeypatch.setattr(CandidateBuilder, "distill_graph", count_round)
    monkeypatch.setattr(AccuracyEvaluator, "evaluate_graph", score_graph)
    monkeypatch.setattr(
        AccuracyEvaluator, "evaluate_backend", lambda self, _, graph: score_graph(self, graph)
    )
    result, _, _ = optimize_tiny(distill=True)
    rounds = [step for step in result.steps if step.plan.distilled]
    assert [(step.title.removesuffix(", distilled"), step.outcome) for step in rounds] == expected


def test_a_small_speedup_may_use_only_part_of_the_budget(optimize_tiny, monkeypatch):
    monkeypatch.setattr(
        latency, "_time_inference", lambda backend, _: 1 + backend.metadata.config.propose.proposals / 600
    )
    drops = chain([0], repeat(0.5))  # The source is scored first.
    monkeypatch.setattr(
        AccuracyEvaluator, "_score_detections", lambda *_: AccuracyResult(ApDrop(50, next(drops), 0), None)
    )
    _, outcomes, _ = optimize_tiny(max_drop=1)  # Speedups of 2.6% and 6.5%, each with a bound of 0.83.
    assert (outcomes["24 proposals"], outcomes["1 proposals"]) == ("not worth it", "taken")


@pytest.fixture(scope="module")
def evaluator(builder):
    """For images of two sizes, with labels that no model detects."""
    tiny_boxes = np.arange(5, dtype=np.float32)[:, None] + np.float32([0, 0, 0.1, 0.1])
    labels = make_labels(
        [Detections(tiny_boxes, np.ones(5, np.float32), np.ones(5, int), np.full(5, "cat"))] * 24
    )
    return AccuracyEvaluator(builder.source, make_frames(16) + make_frames(8, Size(110, 150)), labels, 24)


def test_labels_that_the_source_does_not_detect_accept_nothing(builder, evaluator):
    accuracy = evaluator.evaluate_graph(builder.build_float_graph(Plan(proposals=1)))
    assert evaluator.has_enough_data and accuracy.labelled == (0, 0, 0) and accuracy.search_bound > 10
    assert "AP of only 0.00" in evaluator.list_caveats(accuracy, 1)[0]


def test_a_drop_that_the_labels_contradict_does_not_stay_in_later_drops(builder):
    frames, graph = make_frames(24), builder.build_float_graph(Plan(proposals=8))
    backend = open_graph(graph.to_model(), "onnxruntime", "cpu")
    detections = [to_detections(backend.infer([frame]))[0] for frame in frames]
    names = np.array(["", *graph.config.class_names])
    labels = make_labels([replace(one, class_name=names[one.class_id]) for one in detections], 0)
    evaluator = AccuracyEvaluator(builder.source, frames, labels, 24)
    before = evaluator.evaluate_graph(graph)
    assert before.contradicts_pseudo_labels and before.labelled.points < 0 < before.pseudo.points
    evaluator.set_baseline(graph, before.estimate)
    after = evaluator.evaluate_graph(graph)
    assert after.pseudo.points == 0 and after.labelled == before.labelled
    assert after.estimate == pytest.approx(before.estimate) and not after.contradicts_pseudo_labels


def test_a_fixed_size_backend_loses_no_ap_on_images_of_another_size(builder, evaluator):
    backend = open_graph(builder.source.to_model(frame_size=SIZE), "onnxruntime", "cpu")
    assert evaluator.evaluate_backend(backend, builder.source).pseudo.points == pytest.approx(0, abs=0.05)


def test_large_images_after_a_small_one_stay_within_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rcnn_export.optimize.evaluation.samples.MAX_SET_BYTES", max_bytes := 10 * 64 * 64 * 3
    )
    for index in range(60):
        cv2.imwrite(str(tmp_path / f"{index:02}.png"), np.full((64 if index else 8, 64, 3), index, np.uint8))
    images = ImageSource(tmp_path).read_images(48)
    assert sum(frame.nbytes for frame in images.calibration + images.validation) <= 2 * max_bytes
    assert (
        images.calibration[-1].max() < 31 < images.validation[0].max() < 42 < 54 < images.validation[-1].max()
    )


def test_the_command_estimates_for_a_target_without_torch(rcnn, tiny_onnx, photos, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": python_path}
    options = ["--data", photos, "--out", "a b.onnx", "--target", "sm87", "--max-drop", 100, "--json", "-"]
    process = rcnn("optimize", tiny_onnx, *options, cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert "estimated for sm87" in process.stderr and "--model 'a b.onnx'" in process.stderr
    assert (report["measured"], report["labelled"], report["fitted_on"], report["judged_on"]) == (
        False,
        False,
        7,
        6,
    )
    assert report["ms"] < report["source_ms"] == report["steps"][0]["ms"]
    with Detector(tmp_path / "a b.onnx", backend="onnxruntime", score=None) as detector:
        assert len(detector(photos / "00.png"))


def test_layer_costs_count_multiply_accumulates(builder):
    graph = builder.build_float_graph(Plan(proposals=20))
    costs = latency.compute_layer_costs(graph, np.zeros((96, 160, 3), np.uint8))
    assert costs["features0"].macs == 24 * 40 * 16 * 16 * 9
    assert costs[builder.groups.box_head[0]].macs == 20 * 784 * 32


def test_a_video_is_split_by_time_with_a_gap(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 25, (32, 32))
    for index in range(120):
        writer.write(np.full((32, 32, 3), 2 * index, np.uint8))
    writer.release()
    images = ImageSource(tmp_path / "v.avi").read_images(10)
    calibration, validation = (
        [frame.mean() / 2 for frame in frames] for frames in (images.calibration, images.validation)
    )
    np.testing.assert_allclose(calibration, np.linspace(0, 61, 10), atol=1.6)
    np.testing.assert_allclose(validation, np.linspace(72, 119, 10), atol=1.6)


def test_labelled_data_is_validated_on_val_and_never_on_test(data):
    images, split_lists = ImageSource(data / "bccd").read_images(6), data / "bccd" / "ImageSets" / "Main"
    assert {sample.path.stem for sample in images.labels} < set((split_lists / "val.txt").read_text().split())
    assert (len(images.calibration), len(images.validation)) == (6, 6)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_drop": -1}, "from 0 to 100"),
        ({"max_drop": float("nan")}, "from 0 to 100"),
        ({"target": "orin"}, "--target takes sm75"),
        ({"target": "sm87", "device": "cpu"}, "backend and device must be auto"),
        ({"distill_minutes": 0}, "above 0"),
        ({"pictures": 2}, "at least 4"),
        ({"out": "x.engine"}, r"ends in \.onnx"),
    ],
)
def test_an_invalid_option_is_refused_and_writes_nothing(tiny_onnx, photos, tmp_path, options, reason):
    options = dict(options)
    with pytest.raises(RcnnError, match=reason):
        run_optimization(
            Model.find(tiny_onnx), ImageSource(photos), tmp_path / options.pop("out", "x.onnx"), **options
        )
    assert not any(tmp_path.iterdir())


def test_too_few_images_and_an_int8_source_are_refused(builder, photos, tmp_path):
    with pytest.raises(RcnnError, match="too few images"):
        ImageSource(photos / "00.png")
    onnx.save(builder.build_graph(Plan(int8_head=1)).to_model(), tmp_path / "int8.onnx")
    with pytest.raises(RcnnError, match="int8 already"):
        run_optimization(Model.find(tmp_path / "int8.onnx"), ImageSource(photos), tmp_path / "x.onnx")
