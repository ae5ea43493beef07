"""The three operators as steps of the network on a GPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rcnn_runtime.cuda.detect import DetectKernels
from rcnn_runtime.cuda.launch import FeatureMap
from rcnn_runtime.cuda.propose import ProposeKernels
from rcnn_runtime.cuda.roi_align import RoIAlignKernels
from rcnn_runtime.models.config import ModelConfig
from rcnn_train.backend.cuda.convolution import to_channels_last
from rcnn_train.backend.cuda.layers import allocate_features

Buffers = Mapping[str, Tensor]
"""The tensors that the operators write, under their names in the ONNX graph."""


def _describe_map(level: Tensor) -> FeatureMap:
    _, channels, height, width = level.shape
    return FeatureMap(level.data_ptr(), height, width, channels)


class Operators:
    """Each method takes its ONNX node's inputs and returns its first output."""

    def __init__(self, config: ModelConfig, precision: str) -> None:
        self._class_count = len(config.class_names) + 1
        self._propose = ProposeKernels(config.propose, precision)
        self._roi_align = RoIAlignKernels(config.roi_align, precision)
        self._detect = DetectKernels(config.detect, precision)
        for kernels in (self._propose, self._roi_align, self._detect):
            kernels.load()

    def propose_regions(self, inputs: Sequence[Tensor], buffers: Buffers, stream: int) -> Tensor:
        """The inputs are `sizes` and the RPN's maps. Returns the (N, R, 4) proposals."""
        sizes, feature_maps = inputs[0], list(map(to_channels_last, inputs[1:]))
        grids, batch = [(level.shape[2], level.shape[3]) for level in feature_maps], len(feature_maps[0])
        workspace = sizes.new_empty(
            self._propose.get_workspace_bytes(batch=batch, grids=grids), dtype=torch.uint8
        )
        self._propose.launch(
            batch=batch,
            sizes=sizes.data_ptr(),
            feature_maps=list(map(_describe_map, feature_maps)),
            proposals=buffers["proposals"].data_ptr(),
            count=buffers["proposal_count"].data_ptr(),
            workspace=workspace.data_ptr(),
            stream=stream,
        )
        return buffers["proposals"]

    def align_rois(self, inputs: Sequence[Tensor], buffers: Buffers, stream: int) -> Tensor:
        """Returns channels-last (N * R, C, P, P)."""
        (batch, roi_count, _), feature_maps = inputs[0].shape, list(map(to_channels_last, inputs[2:]))
        channels, bins = feature_maps[0].shape[1], self._roi_align.spec.bins
        pooled = allocate_features((batch * roi_count, channels, bins, bins), feature_maps[0])
        self._roi_align.launch(
            batch=batch,
            rois=roi_count,
            channels=channels,
            proposals=inputs[0].data_ptr(),
            count=buffers["proposal_count"].data_ptr(),
            feature_maps=list(map(_describe_map, feature_maps)),
            features=pooled.data_ptr(),
            channels_last=True,
            stream=stream,
        )
        return pooled

    def detect_objects(self, inputs: Sequence[Tensor], buffers: Buffers, stream: int) -> Tensor:
        """The last input has N * R rows of K logits, 4K deltas and padding."""
        sizes, proposals, _, predictions = inputs
        shape = {"batch": proposals.shape[0], "rois": proposals.shape[1], "classes": self._class_count}
        workspace = sizes.new_empty(self._detect.get_workspace_bytes(**shape), dtype=torch.uint8)
        self._detect.launch(
            **shape,
            **{name: buffers[name].data_ptr() for name in ("boxes", "scores", "labels")},
            sizes=sizes.data_ptr(),
            proposals=proposals.data_ptr(),
            count=buffers["proposal_count"].data_ptr(),
            logits=predictions.data_ptr(),
            deltas=predictions.data_ptr() + self._class_count * predictions.element_size(),
            pitch=predictions.shape[1],
            detection_count=buffers["count"].data_ptr(),
            workspace=workspace.data_ptr(),
            stream=stream,
        )
        return buffers["boxes"]
