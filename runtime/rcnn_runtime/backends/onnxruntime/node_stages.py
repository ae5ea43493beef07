"""Which stage each node of a graph, and each layer of a runtime's profile, belongs to."""

import re
from collections.abc import Iterable
from itertools import combinations

from onnx import ModelProto

from rcnn_runtime.timing import BACKBONE_FPN, DETECT, HEAD, POOL, PREPROCESS, PROPOSE, RPN, STAGES, StageTimes

OPERATORS = {"Propose": PROPOSE, "PyramidRoIAlign": POOL, "Detect": DETECT}
"""An operator's name also begins the names of the nodes in its body."""
_RESULTS = {
    PREPROCESS: "images|sizes",
    BACKBONE_FPN: r"features\d+",
    RPN: r"rpn\d+",
    PROPOSE: "proposals|proposal_count",
    HEAD: "logits|deltas",
    DETECT: "boxes|scores|labels|count",
}


def assign_node_stages(model: ModelProto) -> list[str]:
    """The stage of each node of a whole graph: the first whose results need that node."""
    nodes, first_stage_by_value, stages = model.graph.node, dict[str, int](), []
    for node in reversed(nodes):
        output_stages = [
            stage for stage, names in _RESULTS.items() for out in node.output if re.fullmatch(names, out)
        ]
        # The pooled features have no name of their own.
        output_stages += filter(
            None, [OPERATORS.get(node.op_type if node.domain else node.name.partition("/")[0])]
        )
        indices = [
            *map(STAGES.index, output_stages),
            *(first_stage_by_value[name] for name in node.output if name in first_stage_by_value),
        ]
        index = min(indices, default=len(STAGES) - 1)
        first_stage_by_value |= {
            name: min(index, first_stage_by_value.get(name, index)) for name in node.input if name
        }
        stages.append(STAGES[index])
    return stages[::-1]


class LayerStages:
    """Sums a profiler's times by stage.

    A runtime names a fused layer after one of its nodes or values, with something before or after it. A layer
    of its own, such as a change of layout, is counted with the one that ran before it.
    """

    def __init__(self, model: ModelProto) -> None:
        self._stage_by_name = {
            name: stage
            for node, stage in zip(model.graph.node, assign_node_stages(model), strict=True)
            for name in (node.name, *node.output)
        }
        self._stage_by_name |= OPERATORS
        self._stage_by_layer: dict[str, str | None] = {}

    def get_stage(self, layer: str) -> str | None:
        """Return the stage of the profiler's `layer`, or None if its name contains no known name."""
        if layer not in self._stage_by_layer:
            words = list(re.finditer(r"[^\W_]+", layer))
            spans = [*combinations(words, 2), *zip(words, words, strict=True)]
            names = [name for a, b in spans if (name := layer[a.start() : b.end()]) in self._stage_by_name]
            scopes = [name for name in names if name in OPERATORS]
            self._stage_by_layer[layer] = (
                self._stage_by_name[max(scopes or names, key=len)] if names else None
            )
        return self._stage_by_layer[layer]

    def sum_times(self, layers: Iterable[tuple[str, float]]) -> StageTimes:
        """Sum by stage the (name, milliseconds) of `layers`, which are in the order they ran."""
        times, stage = dict.fromkeys(STAGES, 0.0), PREPROCESS
        for name, milliseconds in layers:
            stage = self.get_stage(name) or stage
            times[stage] += milliseconds
        return times
