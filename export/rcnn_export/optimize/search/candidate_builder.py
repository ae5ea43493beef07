"""Builds the graph for a `Plan`. Every graph is built from the source, never from an earlier candidate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from rcnn_export.optimize.cached_runner import CachedGraphRunner
from rcnn_export.optimize.evaluation.samples import select_evenly
from rcnn_export.optimize.graph import HEAD_OUTPUTS, Graph, LayerGroups
from rcnn_export.optimize.passes import low_rank, pruning
from rcnn_export.optimize.passes.backbone_pruning import BackbonePruner
from rcnn_export.optimize.passes.calibration import CalibrationStatistics
from rcnn_export.optimize.passes.quantization import Int8Calibrator, quantize_layers
from rcnn_export.optimize.passes.refitting import refit_box_head
from rcnn_runtime.models.config import SIZE_DIVISOR
from rcnn_train.data import DataError

PRE_NMS_PER_PROPOSAL = 4
INT8_IMAGE_COUNT, INT8_CACHE_BYTES = 12, 64 << 20


@dataclass(frozen=True)
class Plan:
    """The parameters of the search, named as in the JSON report. A default leaves the source unchanged.

    Attributes:
        proposals: The number of proposals after the RPN's NMS.
        skipped: The FPN levels that the RPN skips.
        rare_anchors: Anchors that propose less than this fraction of the objects are pruned.
        finest: The number of finest FPN levels that are removed.
        channels: The width of the FPN's feature maps.
        sum_channels: The width of the FPN's top-down sums.
        rpn_rank, head_rank: The rank of the hidden layers of the RPN, and of the box head.
        roi_samples: RoIAlign's number of samples along each side of a bin.
        backbone: The fraction of the backbone's work that remains after pruning.
        min_size: The shorter side of the resized image.
        int8_trunk, int8_neck, int8_head: The fraction of the eligible layers that is quantized in the
            backbone, in the FPN and RPN, and in the box head.
        weight_bits: The bits of the int8 weights that are not depthwise.
        fp32_backbone, fp32_head: Whether a CPU with bf16 uses fp32 for the float layers before the proposals,
            and for those of the box head.
        distilled: Whether the graph is trained on the source's outputs.
    """

    proposals: int = 0
    skipped: tuple[int, ...] = ()
    rare_anchors: float = 0
    finest: int = 0
    channels: int = 0
    sum_channels: int = 0
    rpn_rank: int = 0
    head_rank: int = 0
    roi_samples: int = 0
    min_size: int = 0
    backbone: float = 0
    int8_trunk: float = 0
    int8_neck: float = 0
    int8_head: float = 0
    weight_bits: int = 7
    fp32_backbone: bool = False
    fp32_head: bool = False
    distilled: bool = False

    @property
    def changes_box_head(self) -> bool:
        """Whether the box head, before its own quantization, differs from the source's for a given RoI."""
        widths = self.finest, self.channels, self.sum_channels, self.head_rank, self.min_size, self.backbone
        return any(widths) or any((self.roi_samples, self.int8_trunk, self.int8_neck))


class CandidateBuilder:
    """Applies the passes to `source`, with statistics from the calibration images `frames`."""

    def __init__(self, source: Graph, frames: Sequence[np.ndarray]) -> None:
        self.source, self.groups = source, LayerGroups.from_graph(source)
        self._runner = CachedGraphRunner(frames, self.groups.backbone_outputs)
        self.statistics = CalibrationStatistics(source, self.groups, self._runner)
        if not any(map(len, self.statistics.rois)):
            raise DataError("the model proposes no box in the calibration images: give images with objects")
        self._bases = low_rank.LowRankBases(source, self.groups, self.statistics)
        int8_frames = select_evenly(frames, INT8_IMAGE_COUNT)
        int8_runner = CachedGraphRunner(int8_frames, self.groups.backbone_outputs, INT8_CACHE_BYTES)
        self.int8_calibrator = Int8Calibrator(int8_runner)
        self._random = np.random.default_rng(0)

    @cached_property
    def backbone_pruner(self) -> BackbonePruner:
        """The ranking of the backbone's channels and blocks, which takes a pass over the images."""
        return BackbonePruner(self.source, self.groups, self._runner, self.statistics, self._bases)

    def build_graph(self, plan: Plan, *, refit: bool = True) -> Graph:
        """Return the graph for `plan`.

        Without `refit`, the graph is as fast but less accurate. `distill_graph` is a separate step.
        """
        graph = self.build_float_graph(plan)
        groups = LayerGroups.from_graph(graph)
        backbone_nodes = graph.extract_nodes(["images"], groups.backbone_outputs)
        backbone = groups.backbone + [node.output[0] for node in backbone_nodes if graph.is_depthwise(node)]
        select_layers = partial(self.int8_calibrator.select_layers, graph, weight_bits=plan.weight_bits)
        int8_layers = select_layers(backbone, plan.int8_trunk) | select_layers(groups.neck, plan.int8_neck)
        if refit and plan.changes_box_head:
            # The head is fitted to quantized inputs, but its own int8 scales are calibrated in float.
            quantized = graph.copy()
            quantize_layers(quantized, int8_layers, plan.weight_bits)
            refit_box_head(quantized, groups.box_head, self._runner, self.statistics)
            for name in (*groups.box_head, *HEAD_OUTPUTS):
                graph.set_parameters(name, *quantized.get_parameters(name))
        int8_layers |= select_layers(groups.box_head, plan.int8_head)
        quantize_layers(graph, int8_layers, plan.weight_bits)
        return graph

    def distill_graph(self, graph: Graph, plan: Plan, seconds: float, device: str) -> int:
        """Train the `graph` of `plan` in place for `seconds` on `device`, and return the number of steps."""
        from rcnn_export.optimize.passes.distillation import Teachers, distill_graph

        geometry = {name: getattr(plan, name) for name in ("skipped", "rare_anchors", "finest", "min_size")}
        dense = self.build_float_graph(Plan(**geometry))
        kept = self.backbone_pruner.get_kept_channels(plan.backbone) if plan.backbone else {}
        outputs = LayerGroups.from_graph(dense).backbone_outputs
        teachers = Teachers(self.source, dense, {name: kept.get(name, slice(None)) for name in outputs})
        return distill_graph(graph, teachers, self._runner.frames, seconds, device, self._random)

    def build_float_graph(self, plan: Plan) -> Graph:
        """Return the graph with the structure of `plan`, before distillation, refitting and quantization."""
        graph, groups, bases, config = self.source.copy(), self.groups, self._bases, self.source.config
        skipped_levels = (*plan.skipped, *range(plan.finest))
        if plan.backbone:
            self.backbone_pruner.prune_backbone(graph, plan.backbone)
        if plan.channels:
            low_rank.reduce_fpn_channels(graph, groups, bases, plan.channels)
        if plan.sum_channels:
            low_rank.reduce_sum_channels(graph, groups, bases, plan.sum_channels)
        if plan.head_rank:
            low_rank.factorize_layers(graph, groups.box_head, bases, plan.head_rank)
        for level, layers in groups.rpn.items():
            if plan.rpn_rank and level not in skipped_levels:
                low_rank.factorize_layers(graph, layers[:-1], bases, plan.rpn_rank)
        if plan.rare_anchors:
            pruning.prune_anchors(graph, self.statistics.anchor_usage, plan.rare_anchors, skipped_levels)
        if skipped_levels:
            pruning.skip_rpn_levels(graph, skipped_levels)
        for _ in range(plan.finest):
            pruning.remove_finest_level(graph)
        if plan.proposals:
            pre_nms_topk = min(config.rpn_pre_nms_top_n_test, PRE_NMS_PER_PROPOSAL * plan.proposals)
            graph.update_config(rpn_post_nms_top_n_test=plan.proposals, rpn_pre_nms_top_n_test=pre_nms_topk)
        if plan.roi_samples:
            graph.update_config(roi_sampling_ratio=plan.roi_samples)
        if plan.min_size:
            max_size = max(round(config.max_size * plan.min_size / config.min_size), SIZE_DIVISOR)
            graph.update_config(min_size=plan.min_size, max_size=max_size)
        fp32_stages = ("backbone",) * plan.fp32_backbone + ("head",) * plan.fp32_head
        graph.metadata = graph.metadata.model_copy(update={"fp32_stages": fp32_stages})
        return graph
