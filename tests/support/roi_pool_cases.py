"""Cases of RoI max pooling, which every form of the operator must get exactly right.

Each takes a dtype, and returns the spec, proposals, count, feature maps and the valid rows' features.
"""

import numpy as np
import torch
from torchvision.ops import roi_pool

from rcnn_runtime.models.operators import PyramidRoIAlign


def make_spec(strides, bins):
    return PyramidRoIAlign(strides=strides, bins=bins, samples=2, aligned=0, maximum=1)


def make_manual_case(dtype):
    # Cell (y, x) holds 5y + x in the even channels, and minus that in the odd: a bin's last and first cell.
    ramp = np.arange(25).reshape(5, 5)
    boxes = {
        (0, 0, 6, 6): ([[6, 8], [16, 18]], [[0, 2], [10, 12]]),  # Cells 0 to 3, two to a bin.
        (1, 1, 5, 5): ([[12, 13], [17, 18]], [[6, 7], [11, 12]]),  # 0.5 and 2.5 round up; both bins have 2.
        (4, 2, 4, 2): ([[7, 7], [7, 7]], [[7, 7], [7, 7]]),  # One cell.
        (6, 6, 12, 12): ([[24, 0], [0, 0]], [[18, 0], [0, 0]]),  # Cells 5 and 6 are off the map.
        (-3, 2, 2, 2): ([[0, 6], [0, 6]], [[0, 5], [0, 5]]),  # -1.5 rounds to -2.
    }
    expected = np.array([[last, np.negative(first)] * 4 for last, first in boxes.values()], dtype)
    feature_map = np.array([[ramp, -ramp] * 4], dtype)
    return make_spec((2,), 2), np.array([list(boxes)], np.float32), [len(boxes)], [feature_map], expected


def _add_torchvision_result(spec, proposals, count, feature_maps, levels):
    rows = [
        roi_pool(
            torch.tensor(feature_maps[levels[index]][frame : frame + 1]).float(),
            [torch.tensor(proposals[frame, index : index + 1])],
            spec.bins,
            1 / spec.strides[levels[index]],
        )
        for frame, valid_count in enumerate(count)
        for index in range(valid_count)
    ]
    return spec, proposals, count, feature_maps, torch.cat(rows).numpy().astype(feature_maps[0].dtype)


def make_every_length_case(dtype):
    """At 57, 114 and 121 cells, float32 takes the last of seven bins one cell past the box."""
    ramp = np.arange(130)
    feature_map = np.array([[ramp, -ramp] * 4], dtype)[:, :, None]
    proposals = np.zeros((1, 125, 4), np.float32)
    proposals[0, :, 2] = 16 * np.arange(125)
    proposals[0, :, 0] = np.nextafter(np.float32(8), np.float32(0))  # Just under half a cell.
    return _add_torchvision_result(make_spec((16,), 7), proposals, [125], [feature_map], [0] * 125)


def make_batched_fpn_case(dtype):
    """With an empty frame, a level that no box reads, and boxes on half cells and past every edge."""
    random, spec = np.random.default_rng(0), make_spec((8, 16, 32), 6)
    feature_maps = [
        random.normal(size=(3, 72, 512 // stride, 640 // stride)).astype(dtype) for stride in spec.strides
    ]
    levels = [0, 2] * 6
    sides = random.integers(0, 50, (3, 12, 2)) + 56 * np.array(levels)[:, None]
    corners = random.integers(-20, 120, (3, 12, 2))
    proposals = 4 * np.concatenate([corners, corners + sides], 2).astype(np.float32)
    return _add_torchvision_result(spec, proposals, [12, 0, 7], feature_maps, levels)


CASES = (make_manual_case, make_every_length_case, make_batched_fpn_case)
