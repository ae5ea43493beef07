"""The changes that the search can try next, each with an estimate of the compute that it saves."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rcnn_export.optimize.evaluation.latency import LayerCost
from rcnn_export.optimize.graph import Graph, LayerGroups
from rcnn_export.optimize.passes import pruning
from rcnn_export.optimize.search.candidate_builder import CandidateBuilder, Plan
from rcnn_runtime.models.config import SIZE_DIVISOR

WIDTHS = {
    "proposals": ("{} proposals", (300, 150, 100, 64, 40, 24)),
    "head_rank": ("box head at rank {}", (256, 128, 64, 32)),
    "rpn_rank": ("RPN at rank {}", (96, 48, 24)),
    "channels": ("{} pyramid channels", (128, 64, 48, 32)),
    "sum_channels": ("{} channels in the pyramid's sums", (128, 96, 64)),
}
"""For each parameter that sets a tensor's width, the template of its title and the values to try."""
MIN_LEVEL_USAGES = (0.01, 0.1, 0.35)
MIN_ANCHOR_USAGES = (0.002, 0.01)
INPUT_SCALES = (0.9, 0.8, 0.7, 0.6, 0.5)
BACKBONE_FRACTIONS = (0.85, 0.7, 0.55, 0.42, 0.3, 0.2)
INT8_FRACTIONS = (1.0, 0.7, 0.4)
ROI_SAMPLE_SAVING = 0.03
FP32_SAVING = 0.016
"""So small that fp32 is tried after nearly all other steps, when the stages have their final form."""


class Candidate(NamedTuple):
    """A new `value` for the field `parameter` of a `Plan`.

    `title` identifies it in reports. `estimated_saving` is a fraction of the current compute, discounted for
    parameters that usually cost much AP.
    """

    parameter: str
    value: Any
    title: str
    estimated_saving: float


class CandidateGenerator:
    """Iterates over the candidates that go beyond `plan`. Each parameter's come in the order to try them.

    Args:
        graph: The graph of `plan`.
        costs: The result of `compute_layer_costs` for `graph`.
        uses_bf16: Whether the timed backend computes the float layers in bf16.
    """

    def __init__(
        self,
        builder: CandidateBuilder,
        plan: Plan,
        graph: Graph,
        costs: dict[str, LayerCost],
        *,
        uses_bf16: bool,
    ) -> None:
        self._uses_bf16 = uses_bf16
        self._builder, self._plan, self._graph, self._config = builder, plan, graph, graph.config
        self._groups = groups = LayerGroups.from_graph(builder.build_float_graph(plan))
        self._costs = {name: cost.work for name, cost in costs.items()}
        self._head_cost = self._get_cost_fraction(groups.box_head)
        self._fpn_cost = self._get_cost_fraction([*groups.laterals, *groups.fpn_outputs.values()])
        self._rpn_cost = self._get_cost_fraction(name for layers in groups.rpn.values() for name in layers)
        self._backbone_cost = 1 - self._head_cost - self._fpn_cost - self._rpn_cost

    def __iter__(self) -> Iterator[Candidate]:
        yield from self._propose_widths()
        if self._config.roi_align.samples != 1 and not self._config.roi_align.maximum:
            yield Candidate("roi_samples", 1, "one sample in each RoI bin", ROI_SAMPLE_SAVING)
        yield from self._propose_pruning()
        yield from self._propose_backbone_pruning()
        yield from self._propose_input_sizes()
        yield from self._propose_quantization()
        yield from self._propose_fp32()

    def _get_cost_fraction(self, layers: Iterable[str]) -> float:
        return sum(self._costs.get(name, 0) for name in set(layers)) / sum(self._costs.values())

    def _propose_widths(self) -> Iterator[Candidate]:
        plan, groups, source_config = self._plan, self._groups, self._builder.source.config
        rpn_rank = plan.rpn_rank or min(source_config.pyramid_channels, 3 * self._config.pyramid_channels)
        # Each parameter's current width, and the fraction of the compute that scales with it.
        current = {
            # Fewer proposals also speed up NMS and RoIAlign, which have no layer cost.
            "proposals": (self._config.rpn_post_nms_top_n_test, 1.6 * self._head_cost + 0.04),
            "head_rank": (plan.head_rank or max(source_config.head_fcs), self._head_cost),
            "rpn_rank": (rpn_rank, self._rpn_cost),
        }
        # Max pooling is not linear in the channels, so they could not be decoded after it.
        if self._builder.groups.fpn_outputs and not source_config.roi_align.maximum:
            cost = self._fpn_cost + self._rpn_cost + self._get_cost_fraction(groups.box_head[:1])
            current["channels"] = self._config.pyramid_channels, cost
        if self._builder.groups.laterals:
            lateral_bias = self._graph.weights[self._graph.get_node(groups.laterals[0]).input[2]]
            current["sum_channels"] = len(lateral_bias), self._fpn_cost
        for parameter, (current_width, cost) in current.items():
            title, widths = WIDTHS[parameter]
            for width in widths:
                if width <= 0.8 * current_width:
                    yield Candidate(parameter, width, title.format(width), cost * (1 - width / current_width))

    def _propose_pruning(self) -> Iterator[Candidate]:
        plan, groups, config = self._plan, self._groups, self._config
        pooled_level_count = len(config.roi_align.strides)
        source, usage = self._builder.source, self._builder.statistics.anchor_usage
        level_sets = (pruning.find_rare_levels(source.config, usage, limit) for limit in MIN_LEVEL_USAGES)
        for levels in dict.fromkeys(level_sets):
            if new_levels := [level - plan.finest for level in levels if level not in plan.skipped]:
                layers = [name for level in new_levels for name in groups.rpn[level]]
                # The feature map of a level that RoIAlign does not read is no longer computed either.
                unread = {f"features{level}" for level in new_levels if level >= pooled_level_count}
                layers += unread.intersection(groups.fpn_outputs.values())
                title = f"RPN without level{'s' * (len(levels) > 1)} {', '.join(map(str, levels))}"
                saving = 1.5 * self._get_cost_fraction(layers) + 0.01 * len(new_levels)
                yield Candidate("skipped", levels, title, saving)

        predictor_cost = self._get_cost_fraction(layers[-1] for layers in groups.rpn.values())
        for min_usage in MIN_ANCHOR_USAGES:
            pruned = source.copy()
            pruning.prune_anchors(pruned, usage, min_usage, plan.skipped)
            if (count := pruned.config.propose.anchors_per_cell) < config.propose.anchors_per_cell:
                saving = (predictor_cost + 0.03) * (1 - count / config.propose.anchors_per_cell)
                yield Candidate("rare_anchors", min_usage, f"{count} anchors in a cell", saving)

        if 0 in config.rpn_skipped and pooled_level_count > 1 and groups.fpn_outputs:
            title = f"pyramid without stride {config.trunk_strides[0]}"
            saving = 0.5 * self._get_cost_fraction([groups.fpn_outputs[0]])
            yield Candidate("finest", plan.finest + 1, title, saving)

    def _propose_backbone_pruning(self) -> Iterator[Candidate]:
        for fraction in BACKBONE_FRACTIONS:
            if fraction < (current_fraction := self._plan.backbone or 1):
                saving = 0.6 * self._backbone_cost * (1 - fraction / current_fraction)
                yield Candidate("backbone", fraction, f"backbone pruned to {fraction:.0%}", saving)

    def _propose_input_sizes(self) -> Iterator[Candidate]:
        source_side, current_side = self._builder.source.config.min_size, self._config.min_size
        sides = (round(source_side * scale / SIZE_DIVISOR) * SIZE_DIVISOR for scale in INPUT_SCALES)
        for side in dict.fromkeys(sides):
            if 2 * SIZE_DIVISOR <= side < current_side:
                saving = 0.4 * (1 - self._head_cost) * (1 - (side / current_side) ** 2)
                yield Candidate("min_size", side, f"input of {side} pixels", saving)

    def _propose_quantization(self) -> Iterator[Candidate]:
        for parameter, stage, cost in (
            ("int8_trunk", "trunk", self._backbone_cost),
            ("int8_neck", "pyramid and RPN", self._fpn_cost + self._rpn_cost),
            ("int8_head", "box head", self._head_cost),
        ):
            current = getattr(self._plan, parameter)
            for fraction in (fraction for fraction in INT8_FRACTIONS if fraction > current):
                title = f"int8 in the {stage}" if fraction == 1 else f"int8 in {fraction:.0%} of the {stage}"
                yield Candidate(parameter, fraction, title, 0.2 * cost * (fraction - current))

    def _propose_fp32(self) -> Iterator[Candidate]:
        """fp32 needs no conversions around small or int8 layers, and allows Winograd's convolution."""
        for parameter, stage in (("fp32_backbone", "trunk, pyramid and RPN"), ("fp32_head", "box head")):
            if self._uses_bf16 and not getattr(self._plan, parameter):
                yield Candidate(parameter, True, f"fp32 in the {stage}", FP32_SAVING)
