"""Faster R-CNN (Ren et al., 2015), from a frame to its detections."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.model.box_head import BoxHead
from rcnn_train.model.fpn import FPN
from rcnn_train.model.network import DETECTION_OUTPUTS, Network
from rcnn_train.model.rpn import RPNHead
from rcnn_train.ops.detect import postprocess_detections
from rcnn_train.ops.propose import generate_proposals
from rcnn_train.ops.roi_align import pyramid_roi_align


class Operators(NamedTuple):
    """The three operators. Export and profiling replace the reference implementations."""

    propose: Callable[..., tuple[Tensor, ...]] = generate_proposals
    roi_align: Callable[..., Tensor] = pyramid_roi_align
    detect: Callable[..., tuple[Tensor, ...]] = postprocess_detections


REFERENCE_OPERATORS = Operators()


class FasterRCNN(Network):
    """The attributes name the tensor keys: `trunk` is the backbone, and `pyramid` is the FPN."""

    def __init__(self, config: ModelConfig, *, pretrained_backbone: bool = False) -> None:
        super().__init__(config, pretrained_backbone=pretrained_backbone)
        self.pyramid = FPN(config, self.trunk.channels)
        self.rpn = RPNHead(config)
        self.head = BoxHead(config)

    def run_stages(
        self, images: Tensor, sizes: Tensor, operators: Operators = REFERENCE_OPERATORS
    ) -> dict[str, Tensor]:
        """Run the results of `preprocess_frames`. Returns each stage's output by its ONNX value name."""
        config = self.config
        features = self.pyramid(self.trunk(images))
        rpn_outputs = self.rpn(features)
        proposals, counts = operators.propose(config.propose, sizes, rpn_outputs)
        roi_levels = features[: len(config.roi_align.strides)]
        logits, deltas = self.head(operators.roi_align(config.roi_align, proposals, counts, roi_levels))
        detections = operators.detect(config.detect, sizes, proposals, counts, logits, deltas)
        return {
            **{f"features{level}": values for level, values in enumerate(features)},
            **{f"rpn{level}": values for level, values in enumerate(rpn_outputs)},
            "proposals": proposals,
            "proposal_count": counts,
            "logits": logits,
            "deltas": deltas,
            **dict(zip(DETECTION_OUTPUTS, detections, strict=True)),
        }

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """Return the outputs of `run_stages` for (N, H, W, 3) BGR uint8 `frames`."""
        return self.run_stages(*self.preprocess_frames(frames))
