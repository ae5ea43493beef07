"""Pruning of RPN levels, anchors and the FPN's finest level. Graphs are edited in place.

`usage` is `CalibrationStatistics.anchor_usage`: (RPN levels, anchors) fractions of the detected objects.
"""

import numpy as np

from rcnn_export.optimize.graph import Graph
from rcnn_runtime.models.config import ModelConfig
from rcnn_runtime.models.operators import Propose, PyramidRoIAlign


def find_rare_levels(config: ModelConfig, usage: np.ndarray, min_usage: float) -> tuple[int, ...]:
    """Return the RPN levels whose total usage is under `min_usage`, but never the level with the highest."""
    level_usage = usage.sum(1)
    return tuple(np.array(config.rpn_levels)[level_usage < min(min_usage, level_usage.max())].tolist())


def prune_anchors(graph: Graph, usage: np.ndarray, min_usage: float, ignored_levels: tuple[int, ...]) -> None:
    """Remove the anchor sizes and aspect ratios whose usage is under `min_usage`.

    All levels must have the same number of anchors, so each keeps its most used sizes and ratios, up to the
    largest number that any level outside `ignored_levels` needs.
    """
    config = graph.config
    sizes = list(config.anchor_sizes)
    ratios = list(config.aspect_ratios * (config.level_count // len(config.aspect_ratios)))
    if len({len(level_sizes) for level_sizes in sizes}) > 1:
        return
    usage_grid = np.zeros((config.level_count, len(ratios[0]), len(sizes[0])))
    usage_grid[config.rpn_levels] = usage.reshape(-1, *usage_grid.shape[1:])
    usage_grid[list(ignored_levels)] = 0
    kept_ratios, kept_sizes = (_select_most_used(usage_grid.sum(axis), min_usage) for axis in (2, 1))
    for index, level in enumerate(config.rpn_levels):
        anchors = (kept_ratios[level, :, None] * len(sizes[level]) + kept_sizes[level]).ravel()
        delta_channels = usage.shape[1] + 4 * anchors[:, None] + np.arange(4)
        channels = [*anchors, *delta_channels.ravel()]
        weights, bias = graph.get_parameters(f"rpn{index}")
        graph.set_parameters(f"rpn{index}", weights[channels], bias[channels])
    for level in range(config.level_count):
        ratios[level] = tuple(ratios[level][index] for index in kept_ratios[level])
        sizes[level] = tuple(sizes[level][index] for index in kept_sizes[level])
    graph.update_config(anchor_sizes=sizes, aspect_ratios=ratios)


def _select_most_used(usage: np.ndarray, min_usage: float) -> np.ndarray:
    """Return (levels, K) ascending indices of the K highest entries in each row of (levels, N) `usage`."""
    count = max((usage >= min_usage).sum(1).max(), 1)
    return np.sort(np.argsort(-usage, axis=1, kind="stable")[:, :count])


def skip_rpn_levels(graph: Graph, levels: tuple[int, ...]) -> None:
    """Remove the RPN from `levels`. RoIAlign still reads their feature maps."""
    config = graph.config
    kept_names = [f"rpn{index}" for index, level in enumerate(config.rpn_levels) if level not in levels]
    graph.get_operator_node(Propose).input[1:] = kept_names
    _renumber_values(graph, "rpn", kept_names)
    graph.update_config(rpn_skipped=sorted({*config.rpn_skipped, *levels}))


def remove_finest_level(graph: Graph) -> None:
    """Remove FPN level 0, which the RPN must skip already. Its RoIs then read the next level."""
    config = graph.config
    del graph.get_operator_node(PyramidRoIAlign).input[2]
    _renumber_values(graph, "features", [f"features{level}" for level in range(1, config.level_count)])
    graph.update_config(
        trunk_strides=config.trunk_strides[1:],
        anchor_sizes=config.anchor_sizes[1:],
        aspect_ratios=config.aspect_ratios[1:] or config.aspect_ratios,
        rpn_skipped=[level - 1 for level in config.rpn_skipped if level],
    )


def _renumber_values(graph: Graph, prefix: str, kept_names: list[str]) -> None:
    """Remove dead nodes, and rename `kept_names` to `prefix` with consecutive numbers from 0."""
    graph.nodes = graph.extract_nodes()
    new_names = {name: f"{prefix}{index}" for index, name in enumerate(kept_names)}
    for node in graph.nodes:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
