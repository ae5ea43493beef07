"""A cheaper form of the same box head, for frames whose proposals crowd around a few small objects.

RoIAlign and the first fully connected layer are both linear, so they can be reordered: each bin's slice of
the weights is applied once to every cell of the map that the bin samples in any RoI, and each RoI then
interpolates between the products. On a stride-32 map, a hundred proposals often share forty cells.
"""

import math

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from rcnn_runtime.backends.openvino import stages
from rcnn_runtime.backends.openvino.winograd import OUT_OF_RANGE
from rcnn_runtime.graph.nodes import FLOAT, INT64, Inputs, NodeBuilder, extract_subgraph_nodes
from rcnn_runtime.models.config import ModelConfig

GROUP_SIZE = 32
"""RoIs interpolate in groups of about so many neighbours, each from only the products that it needs."""
FETCH_COST = 16
"""Fetching a product for a group costs about as much as using it for this many RoIs."""
MARGIN = 1.15
"""The many small products of this order run a little slower than the one large product of the usual order."""

MIN_MACS = 1e8
"""With less work than this for all proposals, the usual order is done before the other has been planned."""


def is_applicable(graph: ModelProto, config: ModelConfig) -> bool:
    """Return whether the model has one map, and only a reshape between RoIAlign and a large float layer."""
    if (
        len(config.roi_align.strides) > 1
        or config.roi_align.maximum
        or not config.roi_align.samples  # `build_sampling_stage` needs a fixed number.
        or config.head_convs
        or config.roi_size == 1
    ):
        return False
    nodes = _get_first_nodes(graph)
    weight_counts = {tensor.name: math.prod(tensor.dims) for tensor in graph.graph.initializer}
    return (
        [node.op_type for node in nodes] in (["Reshape", "Gemm"], ["Reshape", "MatMul"])
        and weight_counts.keys() >= set(nodes[1].input[1:])
        and weight_counts[nodes[1].input[1]] * config.rpn_post_nms_top_n_test >= MIN_MACS
        and all(factor.f == 1 for factor in nodes[1].attribute if factor.name in ("alpha", "beta"))
    )


def build_sampling_stage(config: ModelConfig) -> ModelProto:
    """For G `groups` of M RoIs: the weight of each row (G, P·H, M) and column (G, P·W, M) of the map in each
    bin of each RoI, and which cells (G, P·H, P·W) have any."""
    g, spec = NodeBuilder("sampling"), config.roi_align
    boxes = g.Sub(g.Div(g.Transpose("groups", perm=[2, 0, 1]), float(spec.strides[0])), 0.5 * spec.aligned)
    boxes = g.Unsqueeze(boxes, [2, 3, 4])
    steps = spec.bins * spec.samples
    sample_positions = ((np.arange(steps, dtype=np.float32) + 0.5) / steps).reshape(
        spec.bins, spec.samples, 1, 1
    )

    def weights(axis: int) -> str:
        start, cells = g.Gather(boxes, axis), g.Cast(g.Gather(g.Shape("features0"), 3 - axis), to=FLOAT)
        side = g.Sub(g.Gather(boxes, axis + 2), start)
        positions = g.Add(start, g.Mul(sample_positions, side if spec.aligned else g.Max(side, 1.0)))
        inside = g.Cast(g.LessOrEqual(positions, cells), to=FLOAT)
        distance = g.Sub(
            g.Min(g.Relu(positions), g.Sub(cells, 1.0)), g.Unsqueeze(g.Range(0.0, cells, 1.0), [1])
        )
        mean = g.ReduceMean(g.Mul(g.Relu(g.Sub(1.0, g.Abs(distance))), inside), [2], keepdims=0)
        return g.Reshape(mean, g.Concat(g.Shape(mean, end=1), [-1], g.Shape(mean, start=3), axis=0))

    g.add_named_values(columns=weights(0), rows=weights(1))
    g.add_named_values(sampled=g.Greater(g.MatMul("rows", g.Transpose("columns", perm=[0, 2, 1])), 0.0))
    inputs: Inputs = {"groups": (FLOAT, [None, None, 4])}
    return g.build_model(inputs | stages.declare_features(config), ["rows", "columns", "sampled"])


def _round_up_size(size: int) -> int:
    """Up to one of a few sizes. OpenVINO compiles each shape of a batched product, and keeps 0.6 MB of it."""
    return size + -size % max(8, 2 ** (size.bit_length() - 3))


def group_rois(rois: np.ndarray) -> dict[str, np.ndarray]:
    """(R, 4) RoIs as (G, M, 4) `groups` of neighbours, filled with the last, and their `order` in those."""
    count = -(-len(rois) // GROUP_SIZE)
    size, centres = _round_up_size(-(-len(rois) // count)), rois[:, :2] + rois[:, 2:]
    strips = centres[:, 0].argsort().argsort() // (size * math.isqrt(count // 2 or 1))
    ranked = np.lexsort((centres[:, 1], strips))
    return {
        "groups": rois[ranked.take(np.arange(count * size).reshape(count, size), mode="clip")],
        "order": ranked.argsort(),
    }


def plan_products(config: ModelConfig, sampled: np.ndarray, rois: int) -> dict[str, np.ndarray] | None:
    """The pairs of a bin and a cell for the head to multiply; None if the usual order is less work."""
    bins, channels, (groups, *sides) = config.roi_size, config.pyramid_channels, sampled.shape
    used, max_pair_count = sampled.any(0), int(np.count_nonzero(sampled, axis=(1, 2)).max())
    work = np.count_nonzero(used) * channels + max_pair_count * (rois + groups * FETCH_COST)
    if not max_pair_count or MARGIN * work > rois * bins**2 * channels:
        return None
    height, width = (side // bins for side in sides)
    used = used.reshape(bins, height, bins, width).swapaxes(1, 2)
    used[..., 0, 0] |= ~used.any((2, 3))  # No product is left empty.
    i, j, y, x = np.nonzero(used)
    row, column, first = i * height + y, j * width + x, np.arange(groups)[:, None]
    # A group that needs fewer pairs than the most is given others too, in which it has no weight.
    pairs = np.argsort(~sampled[:, row, column], axis=1, kind="stable")[:, :max_pair_count]
    padded = np.full((3, groups, _round_up_size(max_pair_count)), OUT_OF_RANGE, np.int64)
    padded[..., :max_pair_count] = pairs, first * sides[0] + row[pairs], first * sides[1] + column[pairs]
    return {"cells": y * width + x, "per_bin": np.bincount(i * bins + j), "pairs": padded}


def build_head_stage(graph: ModelProto, config: ModelConfig) -> ModelProto:
    """Return the box head that applies its first layer to the cells that `plan_products` lists."""
    g, bins, channels = NodeBuilder("cells"), config.roi_size**2, config.pyramid_channels
    layer = _get_first_nodes(graph)[1]
    tensors = {tensor.name: tensor for tensor in graph.graph.initializer}
    weights, *bias = (
        numpy_helper.to_array(stages.convert_to_float32(tensors[name])) for name in layer.input[1:]
    )
    transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    matrices = (weights if transposed else weights.T).reshape(-1, channels, bins).transpose(2, 0, 1).copy()

    pair, row, column = (g.Gather("pairs", index) for index in range(3))
    table = g.Transpose(g.Reshape("features0", [channels, -1]), perm=[1, 0])
    by_bin = g.Split(g.Gather(table, "cells"), "per_bin", outputs=bins)
    products = g.Concat(*(g.Gemm(*both, transB=1) for both in zip(by_bin, matrices, strict=True)), axis=0)
    interpolation_weights = g.Mul(
        g.Gather(g.Flatten("rows", axis=2), row), g.Gather(g.Flatten("columns", axis=2), column)
    )
    hidden = g.MatMul(g.Transpose(interpolation_weights, perm=[0, 2, 1]), g.Gather(products, pair))
    hidden = g.Gather(g.Reshape(hidden, [-1, matrices.shape[1]]), "order")
    g.add_named_values(**{layer.output[0]: g.Add(hidden, *bias) if bias else hidden})
    stages.copy_layers(g, graph, layer.output[0], stages.PREDICTIONS)
    g.add_named_values(roi_logits="logits", roi_deltas="deltas")
    inputs: Inputs = stages.declare_features(config) | {
        "rows": (FLOAT, [None, None, None]),
        "columns": (FLOAT, [None, None, None]),
        "cells": (INT64, [None]),
        "pairs": (INT64, [3, None, None]),
        "order": (INT64, [None]),
        "per_bin": (INT64, [bins]),
    }
    return g.build_model(inputs, ["roi_logits", "roi_deltas"])


def _get_first_nodes(graph: ModelProto) -> list[NodeProto]:
    nodes = extract_subgraph_nodes(graph.graph.node, [stages.get_pooled_name(graph)], stages.PREDICTIONS)
    return [node for node in nodes if node.op_type != "Constant"][:2]
