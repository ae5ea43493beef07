"""R-CNN (Girshick et al., 2014), SPP-net (He et al., 2014) and Fast R-CNN (Girshick, 2015).

All three describe each of selective search's regions by a small grid of backbone features, `pool5`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_train.model.box_head import BoxHead
from rcnn_train.model.network import DETECTION_OUTPUTS, Network
from rcnn_train.model.region_based import warps
from rcnn_train.ops import boxes as box_ops
from rcnn_train.ops.detect import pad_detections, postprocess_detections
from rcnn_train.ops.roi_align import pool_rois
from rcnn_train.ops.selective_search import selective_search

REGIONS_PER_CHUNK = 128
MARGIN_SLOPE = 3.0
"""A score is the sigmoid of this times the SVM's output, which calibration has scaled and shifted."""


class SvmHead(BoxHead):
    """`logits` is used only in fine-tuning. Detection uses `svm`, and box regressors that read pool5."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.svm = nn.Linear(self.logits.in_features, self.logits.out_features)
        self.deltas = nn.Linear(self.fc_input_size, self.deltas.out_features)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (S, K) SVM outputs and (S, 4K) deltas for pool5. Those of the background are unused."""
        return self.svm(self.extract_features(pooled)), self.deltas(pooled.reshape(-1, self.fc_input_size))


class RegionNetwork(Network, ABC):
    """A network that classifies selective search's regions. Its subclasses differ in how they pool one."""

    def __init__(self, config: ModelConfig, *, pretrained_backbone: bool = False) -> None:
        super().__init__(config, pretrained_backbone=pretrained_backbone)
        self.head = BoxHead(config) if config.system == "fast-rcnn" else SvmHead(config)

    def compute_shared_features(self, images: Tensor) -> Tensor:
        """Return the input of `pool_regions`, which is computed once for (N, 3, H, W) `images`."""
        return self.trunk(images)[0]

    @abstractmethod
    def pool_regions(self, features: Tensor, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Return pool5, (S, C, ...), of (S, 4) `boxes` in the images at (S,) `image_indices`."""

    def pool_in_chunks(self, image: Tensor, boxes: Tensor) -> Iterator[Tensor]:
        """Yield pool5 of (M, 4) `boxes` in one (1, 3, H, W) `image`, REGIONS_PER_CHUNK at a time."""
        features = self.compute_shared_features(image)
        for chunk in boxes.split(REGIONS_PER_CHUNK) if len(boxes) else ():
            yield self.pool_regions(features, chunk.new_zeros(len(chunk), dtype=torch.long), chunk)

    def search_regions(self, frame: np.ndarray) -> np.ndarray:
        """Return selective search's (M, 4) regions of an (H, W, 3) BGR `frame`, in the resized image."""
        original_size, resized_size, _ = self.config.compute_sizes(Size.from_image(frame))
        scale = np.divide(resized_size, original_size, dtype=np.float32)
        return selective_search(frame, self.config) * np.tile(scale, 2)

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        images, sizes = self.preprocess_frames(frames)
        arrays = map(self.search_regions, frames.cpu().numpy())
        regions = [torch.from_numpy(array).to(frames.device) for array in arrays]
        detections = [
            self.select_detections(sizes, boxes, *self._run_head(image[None], boxes))
            for image, boxes in zip(images, regions, strict=True)
        ]
        padded = pad_detections(detections, self.config.box_detections_per_img)
        return {
            "proposals": box_ops.pad_rows(regions, self.config.search_proposals),
            "proposal_count": box_ops.count_rows(regions),
            **dict(zip(DETECTION_OUTPUTS, padded, strict=True)),
        }

    def _run_head(self, image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        chunks = [self.head(pooled) for pooled in self.pool_in_chunks(image, boxes)]
        if not chunks:
            side, channels = self.config.roi_size, self.config.pyramid_channels
            chunks = [self.head(image.new_zeros(0, channels, side, side))]
        logits, deltas = map(torch.cat, zip(*chunks, strict=True))
        return logits, deltas if self.config.box_regression else torch.zeros_like(deltas)

    def select_detections(self, sizes: Tensor, rois: Tensor, logits: Tensor, deltas: Tensor) -> list[Tensor]:
        """Return one image's boxes, scores and labels. As in R-CNN, NMS precedes box regression.

        `logits` (M, K) and `deltas` (M, 4K) are the head's outputs for the (M, 4) `rois`.
        """
        spec = self.config.detect
        scores = (MARGIN_SLOPE * logits[:, 1:]).sigmoid()
        rows, class_indices = (scores > spec.score).nonzero().T
        # NMS ranks by the SVM outputs, which do not saturate.
        keep = box_ops.grouped_nms(rois[rows], logits[rows, class_indices + 1], class_indices, spec.iou)
        rows, labels = rows[keep], class_indices[keep] + 1
        boxes = box_ops.decode_boxes(deltas.unflatten(1, (-1, 4))[rows, labels], rois[rows], spec.weights)
        boxes = box_ops.clip_boxes(boxes, sizes)
        keep = box_ops.has_min_side(boxes, spec.min_side).nonzero()[: spec.detections, 0]
        boxes = boxes[keep] * box_ops.compute_resize_ratio(sizes)
        return [boxes, scores[rows, labels - 1][keep], labels[keep].to(torch.int32)]


class RCNN(RegionNetwork):
    """The backbone runs once for each warped region."""

    def compute_shared_features(self, images: Tensor) -> Tensor:
        """Return `images`, because the regions share no computation."""
        return images.contiguous()

    def warp_regions(self, images: Tensor, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Return the backbone's input for (S, 4) `boxes`. The profiler times this method."""
        return warps.warp_regions(images, image_indices, boxes, self.config)

    def pool_regions(self, features: Tensor, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Return (S, C, P, P): the backbone's max-pooled output for each warped region."""
        # At 227 pixels this is exactly the last pooling layer of AlexNet (13 to 6) and of VGG (14 to 7).
        feature_map = self.trunk(self.warp_regions(features, image_indices, boxes))[0]
        return functional.adaptive_max_pool2d(feature_map, self.config.roi_size)


class SPPNet(RegionNetwork):
    """Spatial pyramid pooling: each region is pooled on several grids."""

    def pool_regions(self, features: Tensor, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Return (S, C, bins): each grid's bins in row-major order, those of `roi_size` first."""
        spec = self.config.roi_align
        grids = (replace(spec, bins=bins) for bins in (spec.bins, *self.config.spp_levels))
        return torch.cat([pool_rois(grid, image_indices, boxes, [features]).flatten(2) for grid in grids], 2)


class FastRCNN(RegionNetwork):
    """One pooling grid, and a softmax classifier in place of the SVMs."""

    def pool_regions(self, features: Tensor, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Return (S, C, P, P) RoI features."""
        return pool_rois(self.config.roi_align, image_indices, boxes, [features])

    def select_detections(self, sizes: Tensor, rois: Tensor, logits: Tensor, deltas: Tensor) -> list[Tensor]:
        """Return one image's boxes, scores and labels, as Faster R-CNN selects them."""
        spec, counts = self.config.detect, box_ops.count_rows([rois])
        *fields, count = postprocess_detections(spec, sizes, rois[None], counts, logits, deltas)
        return [values[0, : int(count)] for values in fields]
