import numpy as np
import pytest
from onnx import helper, numpy_helper

from rcnn_runtime.backends.openvino import roi_fc_reorder
from rcnn_runtime.graph.nodes import NodeBuilder
from rcnn_runtime.models.config import ModelConfig

CHANNELS, BINS, STRIDE = 64, 3, 16


@pytest.fixture(autouse=True)
def allow_small_layers(monkeypatch):
    monkeypatch.setattr(roi_fc_reorder, "MIN_MACS", 1e6)


def configured(**settings):
    one_level = {"trunk_strides": [STRIDE], "pooled_level": False, "anchor_sizes": [32]}
    shape = {"pyramid_channels": CHANNELS, "roi_size": BINS}
    return ModelConfig(class_names=["a"], class_ids=[1], **one_level | shape | settings)


def linear_head(weights, bias):
    g = NodeBuilder("layers")
    g.nodes.append(helper.make_node("PyramidRoIAlign", [], ["pooled"]))
    g.weights = [numpy_helper.from_array(weights, "weights"), numpy_helper.from_array(bias, "bias")]
    hidden = g.Gemm(g.Reshape("pooled", [-1, weights.shape[1]]), "weights", "bias", transB=1)
    g.add_named_values(logits=hidden, deltas=g.Neg(hidden))
    return g.build_model({}, [])


def boxes(random, count, limit, largest):
    corners = random.uniform(-0.2, 1.1, (count, 2)) * limit
    both = np.hstack([corners, corners + random.uniform(0, largest, (count, 2))])
    return both.clip(0, np.tile(limit, 2)).astype(np.float32)


@pytest.mark.parametrize(("aligned", "samples"), [(False, 2), (True, 1), (True, 3)])
def test_it_equals_roi_align_then_the_layer(on_openvino, monkeypatch, aligned, samples):
    import torch
    from torchvision.ops import roi_align

    monkeypatch.setattr(roi_fc_reorder, "MARGIN", 0)
    random, config = (
        np.random.default_rng(samples),
        configured(roi_aligned=aligned, roi_sampling_ratio=samples),
    )
    weights, bias = (
        random.normal(0, 0.1, shape).astype(np.float32) for shape in [(8, CHANNELS * BINS**2), 8]
    )
    graph = linear_head(weights, bias)
    assert roi_fc_reorder.is_applicable(graph, config)
    sampling, head = (
        on_openvino(roi_fc_reorder.build_sampling_stage(config)),
        on_openvino(roi_fc_reorder.build_head_stage(graph, config)),
    )
    for count, width, height, largest in [(2, 1, 1, 9), (33, 9, 4, 20), (301, 6, 11, 200), (1, 5, 5, 40)]:
        rois = boxes(random, count, np.array([width, height]) * STRIDE, largest)
        rois[0] = [0, 0, 12, 12]
        maps = random.normal(0, 1, (1, CHANNELS, height, width)).astype(np.float32)
        values = {"features0": maps} | roi_fc_reorder.group_rois(rois)
        values |= sampling(values)
        found = head(values | roi_fc_reorder.plan_products(config, values["sampled"], count))["roi_logits"]
        pooled = roi_align(
            torch.from_numpy(maps), [torch.from_numpy(rois)], BINS, 1 / STRIDE, samples, aligned
        )
        np.testing.assert_allclose(found, pooled.flatten(1).numpy() @ weights.T + bias, atol=1e-4)


def test_it_is_chosen_for_a_crowd_of_small_rois_and_not_for_a_few_large_ones(on_openvino):
    config, random = configured(), np.random.default_rng(0)
    sampling = on_openvino(roi_fc_reorder.build_sampling_stage(config))

    def planned(rois):
        values = sampling(
            {"features0": np.zeros((1, CHANNELS, 20, 20), np.float32)} | roi_fc_reorder.group_rois(rois)
        )
        return roi_fc_reorder.plan_products(config, values["sampled"], len(rois))

    assert planned(boxes(random, 100, np.array([48, 48]), 16))
    assert planned(boxes(random, 10, np.array([320, 320]), 300)) is None


def test_changing_scenes_give_the_runtime_few_shapes_to_compile():
    config, random, shapes = configured(), np.random.default_rng(0), set()
    for count in range(33, 150):
        groups = roi_fc_reorder.group_rois(boxes(random, count, np.array([48, 48]), 16))["groups"]
        sampled = random.random((len(groups), BINS * 9, BINS * 9)) < random.uniform(0.03, 0.06)
        shapes.add((*groups.shape, *roi_fc_reorder.plan_products(config, sampled, 10 * count)["pairs"].shape))
    assert len(shapes) < 30


def test_it_does_not_apply_where_the_head_is_small_or_not_linear_in_one_map():
    graph = linear_head(np.zeros((8, CHANNELS * BINS**2), np.float32), np.zeros(8, np.float32))
    two_levels = {"trunk_strides": [16, 32], "anchor_sizes": [32, 64]}
    for settings in ({"roi_pooling": "max"}, {"head_convs": [64]}, two_levels):
        assert not roi_fc_reorder.is_applicable(graph, configured(**settings))
    assert not roi_fc_reorder.is_applicable(graph, configured(rpn_post_nms_top_n_test=200))
    (layer,) = [node for node in graph.graph.node if node.op_type == "Gemm"]
    layer.attribute.append(helper.make_attribute("alpha", 2.0))
    assert not roi_fc_reorder.is_applicable(graph, configured())
