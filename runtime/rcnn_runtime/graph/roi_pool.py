"""RoI max pooling in standard ONNX operators.

Runtimes disagree on MaxRoiPool's bins. In float32, 7 * (57 / 7) is just over 57, so torchvision and ONNX
Runtime give the last bin a cell that OpenVINO does not. The edges are therefore computed here, and
MaxRoiPool gets each bin as a RoI of its own.
"""

import numpy as np

from rcnn_runtime.graph.nodes import FLOAT, INT32, NodeBuilder
from rcnn_runtime.models.config import MAX_INPUT_SIDE


def add_roi_pool_nodes(
    g: NodeBuilder, feature_map: str, rois: str, frame_indices: str, *, bins: int, stride: int
) -> str:
    """Max-pool (S, 4) `rois` of (S,) frames from a float32 (N, C, H, W) map. Return (S, C, bins, bins)."""
    scaled = g.Mul(rois, 1 / stride)
    # Round half away from zero. ONNX's Round goes to even, and floor(x + 0.5) is wrong just under 0.5.
    integer_part = g.Floor(g.Abs(scaled))
    fraction = g.Sub(g.Abs(scaled), integer_part)
    cells = g.Mul(g.Sign(scaled), g.Add(integer_part, g.Floor(g.Mul(fraction, 2.0))))
    start = g.slice_columns(cells, 0, 2)
    max_length = MAX_INPUT_SIDE // stride + 1
    length = g.Clip(g.Add(g.Sub(g.slice_columns(cells, 2, 4), start), 1.0), 1.0, float(max_length))

    # A table, because OpenVINO replaces division by a constant with a product that rounds differently.
    bin_sizes = np.arange(max_length + 1, dtype=np.float32) / np.float32(bins)
    bin_size = g.Gather(bin_sizes, g.Cast(length, to=INT32))
    bin_size, start = g.Unsqueeze(bin_size, [2]), g.Unsqueeze(start, [2])
    bin_indices = np.arange(bins, dtype=np.float32)
    bin_starts = g.Add(g.Floor(g.Mul(bin_size, bin_indices)), start)
    bin_ends = g.Add(g.Ceil(g.Mul(bin_size, bin_indices + 1)), g.Sub(start, 1.0))

    # (S, 4 * bins + 1): x1, y1, x2 and y2 of every column or row of bins, then the frame.
    edges = g.Reshape(g.Concat(bin_starts, bin_ends, axis=1), [-1, 4 * bins])
    edges = g.Concat(edges, g.Unsqueeze(g.Cast(frame_indices, to=FLOAT), [1]), axis=1)
    y, x = np.divmod(np.arange(bins**2, dtype=np.int64), bins)
    columns = np.stack([np.full_like(x, 4 * bins), x, bins + y, 2 * bins + x, 3 * bins + y], 1)
    bin_rois = g.Reshape(g.Gather(edges, columns.ravel(), axis=1), [-1, 5])
    pooled = g.MaxRoiPool(feature_map, bin_rois, pooled_shape=[1, 1], spatial_scale=1.0)
    shape = g.Concat([-1, bins, bins], g.Shape(feature_map, start=1, end=2), axis=0)
    return g.Transpose(g.Reshape(pooled, shape), perm=[0, 3, 1, 2])
