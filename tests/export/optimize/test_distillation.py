import numpy as np
import pytest
import torch
from scipy.special import expit

from rcnn_export.optimize.passes import distillation
from rcnn_export.optimize.passes.trainable_graph import TrainableGraph
from rcnn_export.optimize.search.candidate_builder import Plan
from tests.export.optimize.graph_values import compute_values

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("int8_fraction", [0, 1])
def test_torch_computes_what_onnx_runtime_does(sample_builder, sample_frames, int8_fraction):
    graph = sample_builder.build_graph(Plan(int8_trunk=int8_fraction, int8_neck=int8_fraction), refit=False)
    images, expected = compute_values(graph, sample_frames[4:], "images", "rpn0")
    (unrounded,) = compute_values(sample_builder.source, sample_frames[4:], "rpn0")
    network = TrainableGraph(graph.copy(), torch.device("cpu"), ["images"])
    network.compute_values(values := {"images": torch.from_numpy(images)}, ["rpn0"])
    error = np.abs(values["rpn0"].detach().numpy() - expected).mean()
    assert error < 1e-4 + 0.7 * np.abs(unrounded - expected).mean()
    network.store_parameters()
    for name, array in graph.weights.items():
        np.testing.assert_allclose(network.graph.weights[name], array, rtol=1e-5, strict=True)


@pytest.mark.usefixtures("counting_clock")
@pytest.mark.parametrize("device", DEVICES)
def test_distillation_brings_a_pruned_int8_model_closer_to_the_source(sample_builder, sample_frames, device):
    plan = Plan(channels=16, head_rank=16, backbone=0.42, int8_trunk=1)
    refitted = sample_builder.build_graph(plan)
    sample_builder.distill_graph(distilled := refitted.copy(), plan, 60, device)
    expected, before, after = (
        expit(compute_values(graph, sample_frames[4:], "rpn0")[0][:, :6])
        for graph in (sample_builder.source, refitted, distilled)
    )
    assert np.abs(after - expected).mean() < 0.9 * np.abs(before - expected).mean()
    integers = {name: array for name, array in refitted.weights.items() if name.endswith("/steps")}
    assert any((distilled.weights[name] != array).any() for name, array in integers.items())


@pytest.mark.usefixtures("counting_clock")
def test_the_batch_is_halved_when_memory_runs_out(builder, monkeypatch):
    run_student = distillation._run_student

    def run_one_image(network, batch, inputs):
        if len(batch["rois"]) > 1:
            raise torch.OutOfMemoryError
        return run_student(network, batch, inputs)

    monkeypatch.setattr(distillation, "_run_student", run_one_image)
    assert builder.distill_graph(builder.source.copy(), Plan(), 12, "cpu") > 1


@pytest.mark.usefixtures("counting_clock")
def test_a_student_may_have_another_size_and_fewer_levels(builder):
    plan = Plan(skipped=(0,), rare_anchors=0.2, finest=1, min_size=64, backbone=0.7)
    assert builder.distill_graph(graph := builder.build_graph(plan), plan, 12, "cpu") > 1
    assert all(np.isfinite(array).all() for array in graph.weights.values())
