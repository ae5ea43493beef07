"""The network's inputs and outputs on the GPU, which all graphs of one batch size share."""

import math

import numpy as np
import torch
from torch import Tensor

from rcnn_runtime.models.config import SIZE_DIVISOR, Size
from rcnn_runtime.models.outputs import Outputs
from rcnn_train.backend.cuda.network import OVERFLOW_FLAGS, Network
from rcnn_train.backend.cuda.session import Session

OVERFLOW_FLAG_COUNT = 128


class BatchBuffers:
    """`results` is the range of bytes that is copied back: the detections and the overflow flags."""

    def __init__(self, session: Session, network: Network, batch: int) -> None:
        config = network.config
        rows = batch, config.box_detections_per_img
        fields = {
            "boxes": ((*rows, 4), "float32"),
            "scores": (rows, "float32"),
            "labels": (rows, "int32"),
            "count": ((batch,), "int32"),
            OVERFLOW_FLAGS: ((OVERFLOW_FLAG_COUNT,), "uint8"),
        }
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields.values()]
        self.results = session.allocate_bytes(sum(sizes)).zero_()
        self._tensors, self._layouts = {}, []
        for (name, (shape, dtype)), part in zip(fields.items(), self.results.split(sizes), strict=True):
            self._tensors[name] = part.view(getattr(torch, dtype)).view(shape)
            self._layouts.append((name, shape, np.dtype(dtype), part.data_ptr() - self.results.data_ptr()))
        self._tensors["sizes"] = sizes_tensor = self.results.new_empty(6, dtype=torch.float32)
        self._tensors["proposals"] = sizes_tensor.new_empty(batch, config.rpn_post_nms_top_n_test, 4)
        self._tensors["proposal_count"] = sizes_tensor.new_empty(batch, dtype=torch.int32)

        longer = config.max_size + -config.max_size % SIZE_DIVISOR
        shorter = min(config.min_size + -config.min_size % SIZE_DIVISOR, longer)
        self._pixels = sizes_tensor.new_empty(
            batch * longer * shorter, network.image_channels, dtype=network.dtype
        )

    def get_tensors(self, padded: Size) -> dict[str, Tensor]:
        """The network's buffers for images of the `padded` size."""
        batch = len(self._tensors["count"])
        pixels = self._pixels[: batch * padded.height * padded.width]
        return self._tensors | {
            "images": pixels.view(batch, padded.height, padded.width, -1).permute(0, 3, 1, 2)
        }

    def parse_results(self, received: np.ndarray) -> Outputs | None:
        """The outputs in a host copy of `results`; None after an overflow."""
        outputs = {
            name: np.ndarray(shape, dtype, received, offset) for name, shape, dtype, offset in self._layouts
        }
        return None if np.count_nonzero(outputs.pop(OVERFLOW_FLAGS)) else outputs
