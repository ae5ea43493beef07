import numpy as np
import pytest
from onnx import numpy_helper

from rcnn_runtime.backends.openvino import winograd
from rcnn_runtime.graph.nodes import FLOAT, NodeBuilder

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.normal(0, 0.05, shape).astype(np.float32)
    for name, shape in {"first": (72, 64, 3, 3), "bias": (72,), "second": (72, 72, 3, 3)}.items()
}


def block(**attributes):
    g = NodeBuilder("block")
    g.weights = [numpy_helper.from_array(values, name) for name, values in WEIGHTS.items()]
    inner = g.Relu(g.Conv("maps", "first", "bias", **{"pads": [1] * 4} | attributes))
    g.add_named_values(result=g.Add(inner, g.Conv(inner, "second", pads=[1] * 4)))
    return g


def convolutions(g):
    return sum(node.op_type == "Conv" for node in g.nodes)


def convolve(maps, weights):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(maps, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    return np.einsum("nchwij,kcij->nkhw", windows, weights.astype(float), optimize=True)


@pytest.mark.parametrize("band_bytes", [1 << 30, 1 << 17])
def test_it_equals_the_convolution_at_any_size_and_batch(on_openvino, monkeypatch, band_bytes):
    monkeypatch.setattr(winograd, "BAND_BYTES", band_bytes)
    winograd.rewrite_convolutions(g := block(), "maps", [1, 64, 32, 32])
    assert convolutions(g) == 0
    run = on_openvino(g.build_model({"maps": (FLOAT, [None, 64, None, None])}, ["result"]))
    for batch, height, width in [(1, 16, 24), (1, 1, 1), (3, 7, 7), (2, 13, 2), (1, 5, 30)]:
        maps = RANDOM.normal(0, 1, (batch, 64, height, width)).astype(np.float32)
        inner = (convolve(maps, WEIGHTS["first"]) + WEIGHTS["bias"][:, None, None]).clip(0)
        np.testing.assert_allclose(
            run({"maps": maps})["result"], inner + convolve(inner, WEIGHTS["second"]), atol=1e-4
        )


@pytest.mark.parametrize(
    ("attributes", "side", "left"),
    [({"strides": [2, 2]}, 64, 1), ({"pads": [0] * 4}, 64, 1), ({"dilations": [2, 2]}, 64, 1), ({}, 12, 2)],
)
def test_other_convolutions_and_small_maps_are_left(attributes, side, left):
    winograd.rewrite_convolutions(g := block(**attributes), "maps", [1, 64, side, side])
    assert convolutions(g) == left
