"""The networks and recipes of the papers, by their names for `--arch`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rcnn_runtime.errors import ModelError
from rcnn_runtime.models.config import ModelConfig, validate_fields
from rcnn_train.checkpoint.imagenet import FC_WIDTH, get_pool5_size
from rcnn_train.data import Dataset
from rcnn_train.model.backbones import ALEXNET, get_timm_feature_info
from rcnn_train.training.auto_config import compute_detection_limits, get_class_fields
from rcnn_train.training.presets import DEFAULT_ANCHOR_SAMPLING, Recipe, make_roi_sampling

VGG16 = "timm/vgg16.tv_in1k"
SHORT_SIDE, LONG_SIDE = 600, 1000
ANCHOR_SIZES = (128, 256, 512)


@dataclass(frozen=True)
class Paper:
    """The config fields and the recipe that a paper specifies."""

    model: dict[str, Any]
    recipe: Recipe


_BASE_RECIPE = Recipe(
    batch=2,
    optimizer="sgd",
    learning_rate=1e-3,
    trunk_rate=1,
    weight_decay=5e-4,
    max_gradient_norm=50,
    dropout=0.5,
    frozen_stride=2,
    frozen_norms=True,
    zoom=1,
    box_beta=1,
    rois=make_roi_sampling(64, least_iou=0.1),
    jittered=0,
)

PAPERS = {
    "rcnn": Paper(
        {"system": "rcnn", "trunk": ALEXNET},
        # The paper draws its 128 regions from all the images; here they come from eight.
        replace(_BASE_RECIPE, batch=8, frozen_stride=1, rois=make_roi_sampling(16, repeat=True)),
    ),
    "spp-net": Paper(
        {"system": "spp-net", "trunk": ALEXNET, "roi_pooling": "max", "spp_levels": (3, 2, 1)}, _BASE_RECIPE
    ),
    "fast-rcnn": Paper({"system": "fast-rcnn", "trunk": VGG16, "roi_pooling": "max"}, _BASE_RECIPE),
    "faster-rcnn-2015": Paper(
        {
            "system": "faster-rcnn",
            "trunk": VGG16,
            "roi_pooling": "max",
            "roi_aligned": True,  # Read only with RoIAlign, which the exact schedule needs.
            "rpn_softmax": True,
            "rpn_pre_nms_top_n_test": 6000,
            "rpn_post_nms_top_n_test": 300,
        },
        replace(
            _BASE_RECIPE,
            batch=1,
            anchors=replace(DEFAULT_ANCHOR_SAMPLING, positive_iou=0.7),
            border_anchors=False,
            rpn_lambda=10,
            rois=make_roi_sampling(128),
            candidates=12000,
            proposals=2000,
        ),
    ),
}


def make_paper_config(name: str, dataset: Dataset, overrides: Mapping[str, Any]) -> ModelConfig:
    """Return the config of the paper `name` for `dataset`, adapted to the backbone and other `overrides`."""
    fields = PAPERS[name].model | dict(overrides) | get_class_fields(dataset)
    size_fields = get_class_fields(dataset) | {"min_size": fields.get("min_size", SHORT_SIDE)}
    scale = validate_fields(ModelConfig, size_fields, "config").min_size / SHORT_SIDE
    backbone, warps_regions = fields["trunk"], fields["system"] == "rcnn"
    pool5_size, timm_name = get_pool5_size(backbone), backbone.removeprefix("timm/")
    channels = {16: 256} if backbone == ALEXNET else dict(get_timm_feature_info(timm_name))
    # R-CNN reads a classifier's last feature map. In AlexNet and VGG that precedes the last pooling.
    strides = fields.get("trunk_strides", [max(channels) if warps_regions and not pool5_size else 16])
    if not any(strides in ([stride], (stride,)) for stride in channels):
        raise ModelError(f"trunk_strides must be a list of one of {backbone}'s strides, {list(channels)}")
    defaults = {
        "min_size": SHORT_SIDE,
        "max_size": min(round(LONG_SIDE * scale), 8192),
        "trunk_strides": strides,
        "pyramid": False,
        "pyramid_channels": channels[strides[0]],
        "pooled_level": False,
        "anchor_sizes": [[size * scale for size in ANCHOR_SIZES]],
        "roi_size": pool5_size or (3 if warps_regions else 6 if fields["system"] == "spp-net" else 7),
        "head_fcs": (FC_WIDTH if pool5_size else 1024,) * 2,
        "box_nms_thresh": 0.3,
        "box_detections_per_img": compute_detection_limits(dataset, 1, 100)["box_detections_per_img"],
    }
    return validate_fields(ModelConfig, defaults | fields, "config")


def get_paper_recipe(config: ModelConfig) -> Recipe:
    """Return the paper's recipe, with AdamW if the head has no ImageNet weights: it converges far sooner."""
    recipe = next(paper.recipe for paper in PAPERS.values() if paper.model["system"] == config.system)
    if get_pool5_size(config.trunk):
        return recipe
    return replace(
        recipe, optimizer="adamw", trunk_rate=0.3, weight_decay=0.05, max_gradient_norm=5, dropout=0
    )
