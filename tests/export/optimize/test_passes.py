"""Each pass's edit of the graph, on the tiny model."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from rcnn_export.engine.build_job import build_engine_file
from rcnn_export.engine.standalone import StandaloneBuild
from rcnn_export.onnx_export.tracing import trace_network
from rcnn_export.optimize import cached_runner
from rcnn_export.optimize.cached_runner import CachedGraphRunner
from rcnn_export.optimize.evaluation.latency import compute_layer_costs
from rcnn_export.optimize.graph import Graph, LayerGroups
from rcnn_export.optimize.passes import pruning
from rcnn_export.optimize.passes.calibration import CalibrationStatistics
from rcnn_export.optimize.passes.low_rank import Basis
from rcnn_export.optimize.search.candidate_builder import CandidateBuilder, Plan
from rcnn_export.optimize.search.candidates import CandidateGenerator
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile
from rcnn_runtime.backends.tensorrt.plan_file import read_manifest
from rcnn_runtime.errors import BackendError
from rcnn_runtime.models.config import ModelConfig
from rcnn_runtime.models.metadata import Metadata
from rcnn_runtime.models.source import Model
from rcnn_train.model import FasterRCNN
from tests.export.optimize.graph_values import compute_error, compute_values
from tests.runtime.backends.tensorrt.fixtures import SIZE, build_unchecked
from tests.support import plugin_host
from tests.support.tiny import SETTINGS

INT8 = Plan(int8_trunk=1, int8_neck=1, int8_head=1)


@pytest.fixture(scope="module")
def int8_onnx(builder, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "int8.onnx"
    onnx.save(builder.build_graph(INT8).to_model(), path)
    return path


def test_a_basis_keeps_directions_with_both_variance_and_cost():
    # The first channel varies most but costs nothing, and the last costs most but never varies.
    encoder, decoder = Basis.from_statistics(np.diag([100.0, 9, 1, 0]), np.diag([0.0, 4, 1, 50])).truncate_to(
        1
    )
    np.testing.assert_allclose(decoder @ encoder, np.diag([0, 1, 0, 0]), atol=1e-5)


def test_a_full_rank_basis_changes_no_output(builder, held_out_frames):
    graph = builder.build_graph(Plan(channels=16, sum_channels=16), refit=False)
    assert compute_error(builder, graph, held_out_frames, "features0") > 0.5
    assert (
        max(
            compute_error(builder, graph, held_out_frames, name)
            for name in ("rpn0", "rpn2", "logits", "deltas")
        )
        < 1e-3
    )


def test_low_rank_from_activations_beats_svd_of_the_weights(builder, held_out_frames):
    truncated = builder.source.copy()
    for name in builder.groups.box_head:
        weights, bias = truncated.get_parameters(name)
        left, sizes, right = np.linalg.svd(weights, full_matrices=False)
        truncated.set_parameters(name, left[:, :10] * sizes[:10] @ right[:10], bias)
    fitted = builder.build_graph(Plan(head_rank=10))
    assert fitted.to_model().ByteSize() < builder.source.to_model().ByteSize() - 4 * 20 * 784
    assert compute_error(builder, fitted, held_out_frames) < 0.6 * compute_error(
        builder, truncated, held_out_frames
    )


def test_refitting_reduces_the_error(builder, held_out_frames):
    plan = Plan(channels=8, rpn_rank=4, head_rank=10)
    plain, refitted = (builder.build_graph(plan, refit=flag) for flag in (False, True))
    assert compute_error(builder, refitted, held_out_frames) < compute_error(builder, plain, held_out_frames)


def test_pruning_keeps_the_proposals_of_the_remaining_anchors(builder, held_out_frames):
    usage = np.array([[0.5, 0.1, 0], [0, 0, 0.01], [0, 0.2, 0.19]])
    assert pruning.find_rare_levels(builder.source.config, usage, 0.05) == (1,)
    pruned, suppressed = builder.source.copy(), builder.source.copy()
    pruning.prune_anchors(pruned, usage, 0.05, (1,))
    pruning.skip_rpn_levels(pruned, (1,))
    assert pruned.config.aspect_ratios[::2] == ((0.5, 1), (1, 2))
    for level, unused in enumerate(usage < 0.05):
        weights, bias = suppressed.get_parameters(f"rpn{level}")
        suppressed.set_parameters(f"rpn{level}", weights, bias - 1e4 * np.pad(unused, (0, 12)))
    for graph in (pruned, suppressed):
        graph.update_config(rpn_score_thresh=1e-6)
    np.testing.assert_allclose(
        *(compute_values(entry, held_out_frames, "proposals")[0] for entry in (pruned, suppressed)), atol=1e-3
    )


def test_all_structural_passes_together_give_a_valid_model(builder, held_out_frames, tmp_path):
    plan = Plan(20, (0,), 0.2, finest=1, channels=8, sum_channels=8, rpn_rank=4, head_rank=8, min_size=64)
    onnx.save(model := builder.build_graph(plan).to_model(), path := tmp_path / "all.onnx")
    onnx.checker.check_model(model)
    results = []
    for backend in ("onnxruntime", "openvino"):
        with Detector(path, backend=backend, precision="fp32", score=0.01, max_detections=7) as detector:
            assert (detector.config.trunk_strides, detector.config.rpn_skipped) == ((8,), ())
            results.append(detector(held_out_frames[0]))
    assert len(results[0]) == 7
    np.testing.assert_allclose(results[0].xyxy, results[1].xyxy, atol=0.05)


def test_a_renumbered_level_keeps_its_own_weights(builder):
    graph, (weights, bias) = builder.source.copy(), builder.source.get_parameters("rpn0")
    for level in range(3):
        graph.set_parameters(f"rpn{level}", weights, bias + level)
    pruning.skip_rpn_levels(graph, (0,))
    graph.set_parameters("rpn1", weights, bias + 9)
    np.testing.assert_allclose(
        [graph.get_parameters(name)[1] for name in ("rpn0", "rpn1")], [bias + 1, bias + 9]
    )


def test_a_result_can_be_optimized_again(builder, held_out_frames):
    first = builder.build_float_graph(Plan(skipped=(2,), rpn_rank=8, head_rank=16))
    again = CandidateBuilder(Graph.from_model(first.to_model()), held_out_frames[:4])
    graph = again.build_graph(Plan(channels=8, rpn_rank=2, head_rank=4))
    onnx.checker.check_model(graph.to_model())
    assert (
        len(LayerGroups.from_graph(graph).box_head)
        > len(again.groups.box_head)
        > len(builder.groups.box_head)
    )


def test_the_runner_reuses_the_stages_that_graphs_share(builder, held_out_frames, monkeypatch):
    runner, opened_models, open_session = (
        CachedGraphRunner(held_out_frames, builder.groups.backbone_outputs),
        [],
        cached_runner.open_session,
    )
    monkeypatch.setattr(
        cached_runner, "open_session", lambda model: opened_models.append(model) or open_session(model)
    )
    graphs = [
        builder.build_float_graph(plan)
        for plan in (Plan(), Plan(head_rank=8), Plan(channels=8), Plan(min_size=64))
    ]
    results = [
        np.concatenate([entry["scores"] for entry in runner.run_graph(graph, ["scores"])]) for graph in graphs
    ]
    assert [sum(node.op_type == "Conv" for node in model.graph.node) for model in opened_models] == [
        20,
        0,
        10,
        20,
    ]
    for graph, scores in zip(graphs, results, strict=True):
        np.testing.assert_allclose(scores, compute_values(graph, held_out_frames, "scores")[0], atol=1e-4)


def test_int8_is_symmetric_close_to_float_and_cannot_overflow(builder, held_out_frames, int8_onnx):
    graph = builder.build_graph(INT8)
    pairs = [node for node in graph.nodes if node.op_type.endswith("antizeLinear")]
    assert len(pairs) > 30 and not any(graph.weights[node.input[2]].any() for node in pairs)
    assert max(np.abs(entry).max() for entry in graph.weights.values() if entry.dtype == np.int8) == 63
    assert 1e-3 < compute_error(builder, graph, held_out_frames) < 0.15
    scores = []
    for backend, precision in (("onnxruntime", "fp32"), ("onnxruntime", "fp16"), ("openvino", "fp32")):
        with Detector(int8_onnx, backend=backend, precision=precision, score=None) as detector:
            assert detector.description.endswith(f"int8 and {precision}")
            scores.append(np.mean([results.confidence[:10] for results in detector(held_out_frames)], axis=0))
    np.testing.assert_allclose(scores[1:], scores[:1] * 2, atol=0.05)


def test_a_layer_with_high_quantization_noise_stays_in_float(builder):
    graph, (first, second) = builder.source.copy(), builder.groups.box_head
    # The same function, but one channel between the layers is 1,000 times larger.
    scale = np.where(
        np.arange(32) == np.argmax(np.concatenate(builder.statistics.head_outputs[first]).max(0)), 1e3, 1
    )
    (weights, bias), (later, later_bias) = graph.get_parameters(first), graph.get_parameters(second)
    graph.set_parameters(first, weights * scale[:, None], bias * scale)
    graph.set_parameters(second, later / scale, later_bias)
    assert [*builder.int8_calibrator.select_layers(graph, [first, second], 1)] == [first]
    assert {*builder.int8_calibrator.select_layers(builder.source, [first, second], 1)} == {first, second}


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_int8_file_builds_with_tensorrt_rtx(int8_onnx, tmp_path, precision):
    pytest.importorskip("tensorrt_rtx")
    build_engine_file(Model.find(int8_onnx), tmp_path / "x.engine", precision=precision, target="sm86")
    file = EngineFile.read(tmp_path / "x.engine")
    assert (file.metadata.quantized, file.metadata.precision) == (True, precision)
    assert all(name in file.plan for name in (b"Propose", b"PyramidRoIAlign", b"Detect"))


@pytest.mark.parametrize("header_directory", plugin_host.HEADER_DIRECTORIES)
def test_the_int8_file_builds_into_a_standalone_plan(int8_onnx, tmp_path, header_directory):
    standalone = StandaloneBuild(plugin_host.require_toolchain(header_directory).include_directories)
    pytest.importorskip("tensorrt_rtx")
    build_engine_file(
        Model.find(int8_onnx), tmp_path / "x.plan", batch=2, target="sm86", standalone=standalone
    )
    assert read_manifest(tmp_path / "x.plan").metadata.quantized


def test_the_self_check_allows_for_rounding_but_not_for_other_weights(emulator, int8_onnx, tmp_path):
    out = build_unchecked(Model.find(int8_onnx), tmp_path / "x.engine", size=SIZE)
    with Detector(out) as detector:
        assert detector.description.endswith("int8 and fp16")
    file = EngineFile.read(out)
    assert 0.05 < file.header.tolerance < 0.3
    wrong_data = dict(file.reference_data, features0=file.reference_data["features0"] * 1.5)
    EngineFile(file.header, file.metadata, wrong_data, file.plan).write(out)
    with pytest.raises(BackendError, match="features0 is off by"):
        Detector(out)


@pytest.mark.parametrize(
    "shape",
    [
        {
            "trunk_strides": [4, 8],
            "pyramid_channels": 16,
            "pyramid_norm": True,
            "rpn_convs": 2,
            "head_convs": [16],
        },
        {
            "trunk_strides": [4],
            "pyramid_channels": 64,
            "pyramid": False,
            "pooled_level": False,
            "roi_pooling": "max",
        },
    ],
    ids=["convolutional heads", "no FPN"],
)
def test_every_candidate_applies_to_other_architectures(shape, held_out_frames):
    levels = len(shape["trunk_strides"]) + shape.get("pooled_level", True)
    small = {"trunk": "resnet18", "head_fcs": [128], "anchor_sizes": [[16, 32]] * levels, **SETTINGS}
    config = ModelConfig(class_names=["a"], class_ids=[1], **small, **shape)
    torch.manual_seed(0)
    builder = CandidateBuilder(
        Graph.from_model(trace_network(FasterRCNN(config).eval(), Metadata(config=config))),
        held_out_frames[:4],
    )
    candidates = list(
        CandidateGenerator(
            builder,
            Plan(),
            builder.source,
            compute_layer_costs(builder.source, held_out_frames[0]),
            uses_bf16=False,
        )
    )
    assert {"head_rank", "proposals", "int8_trunk"} < {candidate.parameter for candidate in candidates}
    plan = Plan(rpn_rank=8, head_rank=8, channels=8 * config.pyramid)
    for candidate in candidates:
        plan = replace(plan, **{candidate.parameter: candidate.value})
    graph = builder.build_graph(plan)
    assert (
        graph.metadata.quantized
        and np.isfinite(compute_values(graph, held_out_frames[4:], "scores")[0]).all()
    )
    if config.pyramid:
        assert (
            compute_error(
                builder, builder.build_graph(Plan(channels=16, sum_channels=16)), held_out_frames[4:]
            )
            < 1e-2
        )


def test_a_proposal_is_traced_to_its_anchor(builder, held_out_frames):
    graph = builder.source.copy()
    for level in range(3):  # Only the second level's last anchor has proposals.
        weights, bias = graph.get_parameters(f"rpn{level}")
        graph.set_parameters(f"rpn{level}", weights, bias + 1e3 * (level == 1) * (np.arange(15) == 2))
    graph.update_config(rpn_post_nms_top_n_test=5)
    usage = CalibrationStatistics(graph, builder.groups, CachedGraphRunner(held_out_frames[:2])).anchor_usage
    np.testing.assert_allclose(usage, [[0, 0, 0], [0, 0, 1], [0, 0, 0]])
