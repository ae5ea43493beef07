"""Seeded inputs, and a comparison for tensors of any scale."""

import torch

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.training.batches import Batch
from rcnn_train.training.matching import GroundTruth
from rcnn_train.training.networks import create_network
from rcnn_train.training.presets import Recipe

SMALL_CONFIG = {
    "class_names": ["a", "b", "c"],
    "class_ids": [1, 2, 3],
    "trunk": "resnet18",
    "trunk_strides": [4, 8],
    "pyramid_channels": 16,
    "anchor_sizes": [[12], [24], [40]],
    "roi_size": 3,
    "head_fcs": [16],
}
SMALL_RECIPE = Recipe().with_changes(
    {"anchors": {"samples": 32}, "rois": {"samples": 24}, "candidates": 30, "proposals": 20}
)


def make_network(**changes):
    torch.manual_seed(0)
    return create_network(ModelConfig(**SMALL_CONFIG | changes), pretrained=False)


def make_boxes(count, extent):
    corners = torch.rand(count, 2) * extent / 2
    return torch.cat([corners, corners + 4 + torch.rand(count, 2) * extent / 2.5], 1)


def make_ground_truth(box_count, extent, crowd_count=0):
    return GroundTruth(
        make_boxes(box_count, extent), torch.arange(box_count) % 3 + 1, make_boxes(crowd_count, extent)
    )


def make_batch(seed, height=32, width=64, box_counts=(3, 0)):
    """The last image has a crowd."""
    torch.manual_seed(seed)
    frames = torch.randint(256, (len(box_counts), height, width, 3), dtype=torch.uint8)
    ground_truths = [
        make_ground_truth(count, 32, int(index == len(box_counts) - 1))
        for index, count in enumerate(box_counts)
    ]
    return Batch(frames, ground_truths, [])


def assert_relative_error(actual, expected, max_error):
    """Compare two dictionaries of tensors, each pair by the norm of its difference."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        error, norm = (actual[name].double() - tensor.double()).norm(), tensor.double().norm()
        assert error <= max_error * norm + 1e-6, f"{name}: error {error:.3g}, norm {norm:.3g}"
