"""Runs each operator on NumPy arrays, with its CUDA kernels or with its PyTorch reference."""

import numpy as np
import torch

from rcnn_runtime.cuda.detect import DetectKernels
from rcnn_runtime.cuda.launch import FeatureMap
from rcnn_runtime.cuda.propose import ProposeKernels
from rcnn_runtime.cuda.roi_align import RoIAlignKernels
from rcnn_train.ops.detect import postprocess_detections
from rcnn_train.ops.propose import generate_proposals
from rcnn_train.ops.roi_align import pyramid_roi_align

DTYPES = {"fp32": np.float32, "fp16": np.float16}


def get_precision(array):
    return f"fp{8 * array.itemsize}"


def make_sizes(height, width, frame=None):
    padded = (height + -height % 32, width + -width % 32)
    return np.array([*(frame or (height, width)), height, width, *padded], np.float32)


def upload_feature_maps(device, feature_maps, padding_channels):
    """Upload (N, C, H, W) arrays channels-last, with `padding_channels` of NaN after each cell."""
    padding = [(0, 0)] * 3 + [(0, padding_channels)]
    cells = [np.pad(level.transpose(0, 2, 3, 1), padding, constant_values=np.nan) for level in feature_maps]
    return [FeatureMap(device.upload(level), *level.shape[1:]) for level in cells]


def run_propose(device, spec, sizes, feature_maps, padding_channels=1):
    kernels, batch = ProposeKernels(spec, get_precision(feature_maps[0])), len(feature_maps[0])
    kernels.load()
    proposals = device.allocate_poisoned((batch, spec.proposals, 4), np.float32)
    count = device.allocate_poisoned(batch, np.int32)
    workspace = kernels.get_workspace_bytes(batch=batch, grids=[level.shape[2:] for level in feature_maps])
    kernels.launch(
        batch=batch,
        sizes=device.upload(sizes),
        feature_maps=upload_feature_maps(device, feature_maps, padding_channels),
        proposals=proposals,
        count=count,
        workspace=device.allocate_poisoned(workspace),
        stream=device.stream,
    )
    return device.download(proposals), device.download(count)


def run_roi_align(device, spec, proposals, count, feature_maps, channels_last=False, padding_channels=0):
    """Returns (N, R, C, P, P)."""
    kernels = RoIAlignKernels(spec, get_precision(feature_maps[0]))
    (batch, rois, _), channels = proposals.shape, feature_maps[0].shape[1]
    kernels.load()
    row = (spec.bins, spec.bins, channels) if channels_last else (channels, spec.bins, spec.bins)
    features = device.allocate_poisoned((batch, rois, *row), feature_maps[0].dtype)
    kernels.launch(
        batch=batch,
        rois=rois,
        channels=channels,
        proposals=device.upload(proposals.astype(np.float32)),
        count=device.upload(np.array(count, np.int32)),
        feature_maps=upload_feature_maps(device, feature_maps, padding_channels),
        features=features,
        channels_last=channels_last,
        stream=device.stream,
    )
    return np.moveaxis(device.download(features), -1, 2) if channels_last else device.download(features)


def run_detect(device, spec, sizes, proposals, count, logits, deltas):
    """`logits` are (N, R, K) and `deltas` (N, R, 4K)."""
    kernels = DetectKernels(spec, get_precision(logits))
    shape = dict(zip(("batch", "rois", "classes"), logits.shape, strict=True))
    kernels.load()
    rows = (len(logits), spec.detections)
    outputs = {
        "boxes": device.allocate_poisoned((*rows, 4), np.float32),
        "scores": device.allocate_poisoned(rows, np.float32),
        "labels": device.allocate_poisoned(rows, np.int32),
        "detection_count": device.allocate_poisoned(len(logits), np.int32),
    }
    kernels.launch(
        **shape,
        sizes=device.upload(sizes),
        proposals=device.upload(proposals.astype(np.float32)),
        count=device.upload(np.array(count, np.int32)),
        logits=device.upload(logits),
        deltas=device.upload(deltas),
        **outputs,
        workspace=device.allocate_poisoned(kernels.get_workspace_bytes(**shape)),
        stream=device.stream,
    )
    return tuple(map(device.download, outputs.values()))


def make_valid_mask(count, rois):
    """(N, R): the rows before each count."""
    return np.arange(rois) < np.array(count)[:, None]


def compute_expected_proposals(spec, sizes, feature_maps):
    return tuple(
        part.numpy()
        for part in generate_proposals(spec, torch.tensor(sizes), list(map(torch.tensor, feature_maps)))
    )


def compute_expected_features(spec, proposals, count, feature_maps):
    """(N, R, C, P, P) in float32."""
    levels = [torch.tensor(level).float() for level in feature_maps]
    rows = pyramid_roi_align(spec, torch.tensor(proposals).float(), torch.tensor(count), levels).numpy()
    features = np.zeros((*proposals.shape[:2], *rows.shape[1:]), np.float32)
    features[make_valid_mask(count, proposals.shape[1])] = rows
    return features


def compute_expected_detections(spec, sizes, proposals, count, logits, deltas):
    valid_mask = make_valid_mask(count, proposals.shape[1])
    inputs = (sizes, proposals.astype(np.float32), count, logits[valid_mask], deltas[valid_mask])
    return tuple(part.numpy() for part in postprocess_detections(spec, *map(torch.tensor, inputs)))


def make_random_boxes(random, shape, height, width, max_side=300):
    corner = random.uniform(0, 0.9, (*shape, 2)) * (width, height)
    sides = np.exp(random.uniform(0, np.log(max_side), (*shape, 1))) * random.uniform(0.5, 2, (*shape, 2))
    return np.concatenate([corner, corner + sides], -1).astype(np.float32)
