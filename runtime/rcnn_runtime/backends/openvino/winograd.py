"""3×3 convolutions as Winograd's F(4×4, 3×3) (Lavin and Gray, 2016): a quarter of the multiplications.

OpenVINO has no such kernel for x86, so it is written as gathers and matrix products. It needs float32, and
a Gather that gives zeros for an index past the end, as OpenVINO's does.
"""

import math

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from rcnn_runtime.graph.nodes import INT32, NodeBuilder

TILE, WINDOW = 4, 6
POINTS = (0, 1, -1, 2, -0.5)
"""With infinity, where the polynomials are evaluated. These round less than the usual 0, ±1 and ±2."""
MIN_CHANNELS, MAX_CHANNELS, MIN_TILES = 64, 256, 32
"""Outside these, moving the data or the fourfold weights costs about what the multiplications save."""
BAND_BYTES = 16 << 20
"""Tiles are worked in bands of about this size, which stay in the processor's cache."""
PLAIN = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [1, 1, 1, 1]}
OUT_OF_RANGE = 2**29
"""An index for which Gather gives zeros. Two of them and a real one still add up within int32."""


def rewrite_convolutions(g: NodeBuilder, source: str, shape: list[int]) -> None:
    """Replace the convolutions that gain by it at this typical `shape` of `source`. Any shape then runs."""
    shapes, weights = _infer_shapes(g, source, shape), {tensor.name: tensor for tensor in g.weights}
    indices: dict[tuple[int, ...], tuple[str, str]] = {}
    channels_last_names: dict[
        str, str
    ] = {}  # The channels-last twins of values, so that a run of layers transposes once.
    nodes, g.nodes = g.nodes, []
    for node in nodes:
        if bands := _count_bands(node, weights, shapes):
            features, kernel, *bias = node.input
            if (name := f"{kernel}/winograd") not in weights:
                weights[name] = numpy_helper.from_array(_transform_weights(weights[kernel]), name)
            cells = channels_last_names.get(features) or g.Transpose(features, perm=[0, 2, 3, 1])
            if (grid := (shapes[features][0], *shapes[features][2:])) not in indices:
                indices[grid] = _add_tile_indices(g, cells)
            result = _add_convolution(g, cells, weights[name], *indices[grid], bands)
            result = g.Add(result, *bias) if bias else result
        elif node.op_type in ("Relu", "Add") and all(name in channels_last_names for name in node.input):
            result = getattr(g, node.op_type)(*(channels_last_names[name] for name in node.input))
        else:
            g.nodes.append(node)
            continue
        channels_last_names[node.output[0]] = result
        g.add_named_values(**{node.output[0]: g.Transpose(result, perm=[0, 3, 1, 2])})
    input_names = {name for node in g.nodes for name in node.input}
    g.weights = [tensor for name, tensor in weights.items() if name in input_names]


def _count_bands(node: NodeProto, weights: dict[str, TensorProto], shapes: dict[str, list[int]]) -> int:
    """In how many bands to work a convolution; 0 for a node that is best left as it is."""
    if node.op_type != "Conv" or node.input[1] not in weights or len(shapes.get(node.input[0], ())) != 4:
        return 0
    attributes = {"pads": None} | {item.name: helper.get_attribute_value(item) for item in node.attribute}
    (batch, _, *sides), dims = shapes[node.input[0]], weights[node.input[1]].dims
    tiles = batch * math.prod(-(-side // TILE) for side in sides)
    is_plain = dims[2:] == [3, 3] and all(
        attributes.get(name, value) == value for name, value in PLAIN.items()
    )
    is_faster = tiles >= MIN_TILES and MIN_CHANNELS <= min(dims[:2]) <= max(dims[:2]) <= MAX_CHANNELS
    return -(-tiles * WINDOW**2 * max(dims[:2]) * 4 // BAND_BYTES) if is_plain and is_faster else 0


def _build_evaluation_matrix(count: int) -> np.ndarray:
    """(6, count): evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


def _extend_to_2d(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


def _transform_weights(weights: TensorProto) -> np.ndarray:
    """(K, C, 3, 3) to (36, K, C)."""
    values = numpy_helper.to_array(weights)
    return (_extend_to_2d(_build_evaluation_matrix(3)) @ values.reshape(-1, 9).T).reshape(
        -1, *values.shape[:2]
    )


def _add_convolution(
    g: NodeBuilder, features: str, weights: TensorProto, windows: str, output_indices: str, bands: int
) -> str:
    """(N, H, W, C) `features` to (N, H, W, K)."""
    _, outputs, inputs = weights.dims
    before, after = (
        _extend_to_2d(np.linalg.inv(_build_evaluation_matrix(WINDOW)).T),
        _extend_to_2d(_build_evaluation_matrix(TILE).T),
    )
    cells = g.Reshape(features, [-1, inputs])
    matrices, tiles, results = g.Transpose(weights.name, perm=[0, 2, 1]), g.Shape(windows, start=1), []
    for band in range(bands):
        start, stop = (g.Div(g.Mul(tiles, edge), bands) for edge in (band, band + 1))
        values = g.Gather(cells, g.Slice(windows, start, stop, [1]) if bands > 1 else windows)
        values = g.MatMul(before, g.Reshape(values, [WINDOW**2, -1]))
        values = g.MatMul(g.Reshape(values, [WINDOW**2, -1, inputs]), matrices)
        values = g.MatMul(after, g.Reshape(values, [WINDOW**2, -1]))
        results.append(g.Reshape(values, [TILE**2, -1, outputs]))
    return g.Gather(g.Reshape(g.Concat(*results, axis=1), [-1, outputs]), output_indices)


def _add_tile_indices(g: NodeBuilder, features: str) -> tuple[str, str]:
    """For maps (N, H, W, C) in T tiles: the cell (36, T) under each position of each tile's window, and the
    index (N, H, W) of each cell among the (16, T) results."""
    shape = g.Shape(features)
    batch, height, width = (g.Gather(shape, axis) for axis in range(3))
    down, across = (g.Div(g.Add(side, TILE - 1), TILE) for side in (height, width))
    frames = g.Reshape(g.Range(0, batch, 1), [-1, 1, 1])

    def add_offsets(tiles: str, side: str, step: str | int, shape: list[int]) -> str:
        positions = g.Add(
            np.arange(-1, WINDOW - 1, dtype=np.int64)[:, None], g.Mul(g.Range(0, tiles, 1), TILE)
        )
        inside = g.And(g.GreaterOrEqual(positions, 0), g.Less(positions, side))
        return g.Reshape(g.Where(inside, g.Mul(positions, step), OUT_OF_RANGE), shape)

    def add_ranks(side: str, within: str, between: str | int) -> str:
        positions = g.Range(0, side, 1)
        tile = g.Div(positions, TILE)
        return g.Add(g.Mul(g.Sub(positions, g.Mul(tile, TILE)), within), g.Mul(tile, between))

    rows = g.Add(add_offsets(down, height, width, [WINDOW, 1, 1, -1, 1]), g.Mul(frames, g.Mul(height, width)))
    windows = g.Reshape(g.Add(rows, add_offsets(across, width, 1, [1, WINDOW, 1, 1, -1])), [WINDOW**2, -1])
    tiles = g.Mul(g.Mul(down, across), batch)
    rows = g.Add(
        g.Unsqueeze(add_ranks(height, g.Mul(tiles, TILE), across), [1]), g.Mul(frames, g.Mul(down, across))
    )
    return g.Cast(windows, to=INT32), g.Cast(g.Add(rows, add_ranks(width, tiles, 1)), to=INT32)


def _infer_shapes(g: NodeBuilder, source: str, shape: list[int]) -> dict[str, list[int]]:
    outline = NodeBuilder(g.scope)
    outline.nodes, outline.weights = g.nodes, [tensor for tensor in g.weights if math.prod(tensor.dims) <= 8]
    inputs = {t.name: (t.data_type, list(t.dims)) for t in g.weights if math.prod(t.dims) > 8}
    model: ModelProto = outline.build_model(inputs | {source: (TensorProto.FLOAT, shape)}, [])
    return {source: shape} | {
        value.name: [side.dim_value for side in value.type.tensor_type.shape.dim]
        for value in shape_inference.infer_shapes(model).graph.value_info
    }
