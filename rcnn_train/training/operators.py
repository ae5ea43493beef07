"""The parts of a training pass that depend on the device. These are the references, in plain PyTorch.

`rcnn_train.training.gpu.operators` replaces each with a CUDA kernel.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from rcnn_runtime.models.operators import Propose, PyramidRoIAlign
from rcnn_train.model import FasterRCNN
from rcnn_train.ops.propose import generate_proposals
from rcnn_train.training.matching import SamplingConfig, match_batch
from rcnn_train.training.pooling import FlatFeatureTable


class Layers(NamedTuple):
    """The modules of a `FasterRCNN`, or equivalents that share its parameters."""

    backbone: Callable[[Tensor], Sequence[Tensor]]
    fpn: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    rpn: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    box_head: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """Takes (S, C, P, P) RoI features and the (S,) mask of the rows that are not padding."""


class TrainingOperators:
    """The reference implementations, which run on any device."""

    supports_static_rpn = False
    """Whether the RPN's losses can be computed without host synchronisation."""

    match_boxes = staticmethod(match_batch)

    def prepare_layers(self, network: FasterRCNN) -> Layers:
        """Return the layers to run for `network`. The reference's box head must be given no padding."""
        return Layers(network.trunk, network.pyramid, network.rpn, lambda pooled, _: network.head(pooled))

    def supports_static_head(self, propose: Propose, pooling: PyramidRoIAlign, rois: SamplingConfig) -> bool:
        """Return whether the box head's losses can be computed without host synchronisation."""
        return False

    def propose_boxes(self, spec: Propose, sizes: Tensor, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the proposals and counts for the RPN's `outputs`, as `generate_proposals` does."""
        return generate_proposals(spec, sizes, outputs)

    def make_feature_table(self, features: Sequence[Tensor], *, static: bool) -> FlatFeatureTable:
        """With `static`, the table's `roi_align` is given the same number of boxes for each image."""
        return FlatFeatureTable(features)


REFERENCE_OPERATORS = TrainingOperators()
