"""Refits a candidate's fully connected layers to the source's outputs, by ridge regression."""

from collections.abc import Sequence

import numpy as np

from rcnn_export.optimize.cached_runner import CachedGraphRunner, ValueLists
from rcnn_export.optimize.graph import HEAD_OUTPUTS, Graph
from rcnn_export.optimize.passes.calibration import CalibrationStatistics
from rcnn_runtime.models.config import Size

RIDGE_STRENGTH = 200.0
"""The current weights count as much as this number of RoIs."""


def make_roi_overrides(
    graph: Graph, frames: Sequence[np.ndarray], statistics: CalibrationStatistics
) -> ValueLists:
    """Return the calibration RoIs as the proposals of `graph`. A padding row keeps each array non-empty."""
    proposals, counts = [], []
    for frame, rois in zip(frames, statistics.rois, strict=True):
        width, height = graph.config.compute_sizes(Size.from_image(frame)).resized
        boxes = rois * np.array([width, height, width, height], np.float32)
        proposals.append(np.pad(boxes, ((0, 1), (0, 0)))[None])
        counts.append(np.array([len(rois)], np.int32))
    return {"proposals": proposals, "proposal_count": counts}


def refit_box_head(
    graph: Graph, box_head: Sequence[str], runner: CachedGraphRunner, statistics: CalibrationStatistics
) -> None:
    """Refit the layers after the first fully connected one of `box_head`, in order and in place.

    Each is fitted on the input that it gets in `graph`, so it compensates for the errors before it.
    """
    first_layer = next(name for name in box_head if graph.get_node(name).op_type == "Gemm")
    results = runner.run_graph(graph, [first_layer], make_roi_overrides(graph, runner.frames, statistics))
    values = {first_layer: np.concatenate([result[first_layer] for result in results])}
    roi_weights = np.concatenate(statistics.roi_weights)
    roi_weights = (roi_weights / roi_weights.sum()).astype(np.float32)
    for node in graph.extract_nodes([first_layer], HEAD_OUTPUTS):
        name, inputs = node.output[0], values[node.input[0]]
        if node.op_type == "Relu":
            values[name] = inputs.clip(0)
            continue
        weights, bias = graph.get_parameters(name)
        if name in statistics.head_outputs:
            residuals = np.concatenate(statistics.head_outputs[name]) - (inputs @ weights.T + bias)
            slope, intercept = _solve_ridge(inputs, residuals, roi_weights)
            weights, bias = weights + slope, bias + intercept
            graph.set_parameters(name, weights, bias)
        values[name] = inputs @ weights.T + bias


def _solve_ridge(rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress (R, O) `targets` on (R, I) `rows` with (R,) `weights`, for slope (O, I) and intercept (O,)."""
    mean, root_weights = weights @ rows, np.sqrt(weights)[:, None]
    centred = (rows - mean) * root_weights
    gram = (centred.T @ centred).astype(np.float64)
    gram += (RIDGE_STRENGTH * (weights @ weights) * gram.trace() / len(gram) + 1e-12) * np.eye(len(gram))
    slope = np.linalg.solve(gram, centred.T @ (targets * root_weights)).T.astype(np.float32)
    return slope, weights @ targets - slope @ mean
