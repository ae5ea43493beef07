"""Each paper's network, small enough to train in a second."""

import torch

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.training.networks import create_network

COMMON = {
    "class_names": ["a", "b"],
    "class_ids": [1, 2],
    "min_size": 64,
    "max_size": 96,
    "trunk": "resnet18",
    "trunk_strides": [4],
    "pyramid": False,
    "pyramid_channels": 64,
    "pooled_level": False,
    "anchor_sizes": [[16, 24]],
    "roi_size": 3,
    "head_fcs": [32, 32],
    "box_nms_thresh": 0.3,
}
SEARCH = {"search_size": 64, "search_proposals": 30}
SETTINGS = {
    "rcnn": SEARCH | {"warp_size": 32, "warp_context": 4},
    "spp-net": SEARCH | {"roi_pooling": "max", "spp_levels": [2, 1]},
    "fast-rcnn": SEARCH | {"roi_pooling": "max"},
    "faster-rcnn": {"roi_pooling": "max", "rpn_softmax": True, "rpn_post_nms_top_n_test": 20},
}
REGION_BASED = ("rcnn", "spp-net", "fast-rcnn")


def make_config(architecture_name, **changes):
    return ModelConfig(**COMMON | SETTINGS[architecture_name] | {"system": architecture_name} | changes)


def make_network(architecture_name, **changes):
    torch.manual_seed(0)
    return create_network(make_config(architecture_name, **changes), pretrained=False).eval()
