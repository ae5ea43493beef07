"""The sample's weights inside torchvision's Faster R-CNN, the source of `rcnn doctor`'s reference detections.

Resizing, anchors, proposals, RoIAlign, decoding and NMS are all torchvision's, and no backend is involved.
After a change to the sample: python -m tests.runtime.diagnostics.doctor.torchvision_reference
"""

import json

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, roi_align
from torchvision.ops.poolers import LevelMapper

from rcnn_runtime import sample
from rcnn_runtime.diagnostics.doctor import reference
from rcnn_runtime.system.cache import hash_file
from rcnn_train.checkpoint.sample import load_sample_network


class FunctionModule(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


class AlignedPooler(MultiScaleRoIAlign):
    """Adds `aligned`, which `MultiScaleRoIAlign` lacks."""

    def __init__(self, config):
        super().__init__([], config.roi_size, config.roi_sampling_ratio)
        self.strides, self.aligned = config.trunk_strides, config.roi_aligned

    def forward(self, features, boxes, _sizes):
        levels = LevelMapper(self.strides[0].bit_length() - 1, self.strides[-1].bit_length() - 1)(boxes)
        pooled = [
            roi_align(level, boxes, self.output_size, 1 / stride, self.sampling_ratio, self.aligned)
            for level, stride in zip(features.values(), self.strides, strict=True)
        ]
        return torch.stack(pooled)[levels, torch.arange(len(levels))]


def build_torchvision_model():
    network = load_sample_network()
    config, head, anchors = network.config, network.head, network.config.propose.anchors_per_cell

    def run_rpn_head(features):
        outputs = network.rpn(features)
        return [level[:, :anchors] for level in outputs], [level[:, anchors:] for level in outputs]

    backbone = FunctionModule(lambda images: dict(enumerate(network.pyramid(network.trunk(images)))))
    backbone.out_channels = config.pyramid_channels
    prefixes = (
        "min_size",
        "max_size",
        "image_",
        "rpn_pre",
        "rpn_post",
        "rpn_nms",
        "rpn_score",
        "box_",
        "bbox_",
    )
    return FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(config.anchor_sizes, config.aspect_ratios * config.level_count),
        rpn_head=FunctionModule(run_rpn_head),
        box_roi_pool=AlignedPooler(config),
        box_head=FunctionModule(lambda pooled: head.fcs(pooled.flatten(1))),
        box_predictor=FunctionModule(lambda hidden: (head.logits(hidden), head.deltas(hidden))),
        **{name: value for name, value in config if name.startswith(prefixes)},
    ).eval()


@torch.no_grad()
def compute_reference():
    model, frames = build_torchvision_model(), []
    for frame in reference.read_frames():
        (detections,) = model([torch.from_numpy(frame).permute(2, 0, 1).flip(0) / 255])
        rows = torch.cat(
            [detections["boxes"], detections["scores"][:, None], detections["labels"][:, None]], 1
        )
        frames.append([[round(value, 3) for value in row] for row in rows.tolist()])
    return {"format": 1, "model": hash_file(sample.MODEL), "clip": hash_file(sample.CLIP), "frames": frames}


if __name__ == "__main__":
    reference.REFERENCE_PATH.write_text(json.dumps(compute_reference()).replace("[[", "\n[[") + "\n")
