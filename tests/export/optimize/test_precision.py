"""The parts of `optimize` that depend on the CPU: the bits of int8 weights, and fp32 in place of bf16."""

import numpy as np
import pytest

from rcnn_export.optimize.graph import Graph
from rcnn_export.optimize.search.candidate_builder import Plan
from rcnn_runtime.backends.registry import open_graph
from rcnn_runtime.graph import int8_weights
from rcnn_runtime.system import processor
from tests.export.optimize.graph_values import compute_values


def list_max_weights(arrays):
    """Return the set of (whether it is depthwise, largest magnitude) of the int8 weights in `arrays`."""
    return {
        (array.ndim == 4 and array.shape[1] == 1, np.abs(array).max())
        for array in arrays
        if array.dtype == np.int8 and array.ndim > 1
    }


@pytest.mark.parametrize(
    ("machine", "flags", "bits"),
    [
        ("x86_64", {"avx2", "avx512f"}, 7),
        ("AMD64", set(), 7),
        ("x86_64", {"avx2", "avx_vnni"}, 8),
        ("x86_64", {"avx512_vnni", "amx_bf16"}, 8),
        ("aarch64", {"asimddp"}, 8),
    ],
)
def test_weights_have_8_bits_unless_the_cpu_is_x86_without_vnni(monkeypatch, machine, flags, bits):
    monkeypatch.setattr(processor.platform, "machine", lambda: machine)
    monkeypatch.setattr(processor, "read_cpu_flags", lambda: frozenset(flags))
    assert processor.get_safe_weight_bits() == bits


@pytest.mark.parametrize(("bits", "max_weight"), [(7, 63), (8, 127)])
def test_depthwise_weights_always_have_8_bits(sample_builder, bits, max_weight):
    graph = sample_builder.build_graph(Plan(int8_trunk=1, weight_bits=bits), refit=False)
    assert list_max_weights(graph.weights.values()) == {(True, 127), (False, max_weight)}


def test_8_bit_weights_do_not_overflow_on_this_cpu(sample_builder, sample_frames):
    def compute_rpn_output(graph):
        backend = open_graph(graph.to_model(), "openvino", "cpu")
        pixels = compute_values(graph, sample_frames[4:], "images")[0].transpose(0, 2, 3, 1).copy()
        return backend.stages["backbone"]([pixels])["rpn0"], compute_values(graph, sample_frames[4:], "rpn0")[
            0
        ]

    expected, _ = compute_rpn_output(sample_builder.source)
    plans = (Plan(int8_trunk=1, int8_neck=1, weight_bits=bits) for bits in (7, 8))
    errors = [
        np.square(output - expected).mean()
        for plan in plans
        for output in compute_rpn_output(sample_builder.build_graph(plan, refit=False))
    ]
    assert 0 < max(errors) < 2 * min(errors)


@pytest.mark.parametrize(("bits", "max_weight", "max_error"), [(8, 127, 0), (7, 64, 1)])
def test_weights_are_narrowed_only_without_vnni(builder, monkeypatch, bits, max_weight, max_error):
    monkeypatch.setattr(int8_weights, "get_safe_weight_bits", lambda: bits)
    graph = builder.build_graph(Plan(int8_head=1, weight_bits=8), refit=False)
    int8_weights.narrow_int8_weights(model := graph.to_model())
    before, after, layer = graph.weights, Graph.from_model(model).weights, builder.groups.box_head[0]
    assert list_max_weights(after.values()) == {(False, max_weight)}
    factors = after[f"{layer}/step"] / before[f"{layer}/step"]
    assert np.abs(after[f"{layer}/steps"] * factors[:, None] - before[f"{layer}/steps"]).max() == max_error
