"""Converts PyAV's decoded frames to the frames that a `Detector` takes."""

import threading
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import cv2
import numpy as np

from rcnn_runtime.bit_depth import reduce_to_8_bits
from rcnn_runtime.errors import SourceError
from rcnn_runtime.media.tone_mapping import HLG, PQ, tone_map
from rcnn_runtime.media.yuv import BT601, BT709, BT2020, YuvFrame
from rcnn_runtime.pictures import apply_orientation

Allocator = Callable[[int], np.ndarray]
"""`Backend.allocate_host_buffer`."""

# Colour matrices by their numbers in H.273. FFmpeg converts from neither of these sets.
_UNSPECIFIED, _INVALID_MATRICES, _UNSUPPORTED_MATRICES = 2, {0, 3, *range(18, 256)}, {8, *range(10, 18)}
_LUMA_WEIGHTS = {1: BT709, 9: BT2020} | dict.fromkeys({_UNSPECIFIED, 5, 6, *_INVALID_MATRICES}, BT601)
_YUV_FORMATS = ("yuv420p", "yuvj420p", "nv12")
_FULL_RANGE = 2


def get_orientation(frame: Any) -> int:
    """Return the EXIF orientation, 1 to 8, of a PyAV frame's display matrix."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    flips = (c < 0, b < 0) if is_transposed else (a < 0, d < 0)
    return 1 + 4 * is_transposed + [(0, 0), (1, 0), (1, 1), (0, 1)].index(flips)


def get_pixel_aspect_ratio(stream: Any, orientation: int = 1) -> Fraction:
    """Return the width of a pixel of a PyAV stream over its height, once the frame is upright."""
    if not (stored := stream.sample_aspect_ratio):
        return Fraction(1)
    return Fraction(stored.numerator, stored.denominator) ** (-1 if orientation > 4 else 1)


class FrameConverter:
    """Converts the decoded frames of one video to upright (H, W, 3) BGR uint8 arrays. It is thread-safe.

    `orientation` replaces that of the `first_frame` frame, which a hardware decoder may have lost.
    """

    def __init__(
        self, first_frame: Any, origin: object = "the video", orientation: int | None = None
    ) -> None:
        from av.video.reformatter import VideoReformatter

        if first_frame.colorspace in _UNSUPPORTED_MATRICES:
            raise SourceError(f"{origin} has a rare colour matrix: expected BT.601, BT.709 or BT.2020")
        self._reformatter, self._lock = VideoReformatter(), threading.Lock()
        self._orientation = orientation or get_orientation(first_frame)

    def __call__(self, frame: Any) -> np.ndarray:
        if frame.color_trc in (PQ, HLG):
            bgr = tone_map(self._reformat_frame(frame, "rgb48le"), frame.color_trc, frame.color_primaries)
        elif frame.format.name.startswith("gray16"):
            bgr = cv2.cvtColor(reduce_to_8_bits(frame.to_ndarray()), cv2.COLOR_GRAY2BGR)
        else:
            bgr = self._reformat_frame(frame, "bgr24")
        return apply_orientation(bgr, self._orientation)

    def _reformat_frame(self, frame: Any, pixel_format: str) -> np.ndarray:
        with self._lock:
            if frame.colorspace in _INVALID_MATRICES and not frame.format.is_rgb:
                frame.colorspace = _UNSPECIFIED
            return self._reformatter.reformat(frame, format=pixel_format, threads=1).to_ndarray()

    def copy_as_yuv(self, frame: Any, allocate: Allocator | None) -> YuvFrame | None:
        """Copy `frame`'s planes into a buffer from `allocate`.

        Returns None if `allocate` is None, or if a `YuvFrame` cannot describe the frame.
        """
        if allocate is None or self._orientation != 1 or frame.color_trc in (PQ, HLG):
            return None
        width, height, pixel_format = frame.width, frame.height, frame.format.name
        luma_weights = _LUMA_WEIGHTS.get(frame.colorspace)
        if pixel_format not in _YUV_FORMATS or luma_weights is None or width % 2 or height % 2:
            return None
        interleaved = pixel_format == "nv12"
        data, offset = allocate(width * height * 3 // 2), 0
        for index, plane in enumerate(frame.planes):
            if plane.line_size < 0:  # A bottom-up frame.
                return None
            shape = (height // 2, width if interleaved else width // 2) if index else (height, width)
            # NumPy releases the GIL while it copies.
            samples = np.ndarray(shape, np.uint8, plane, strides=(plane.line_size, 1))
            np.ndarray(shape, np.uint8, data, offset)[:] = samples
            offset += shape[0] * shape[1]
        full_range = pixel_format == "yuvj420p" or frame.color_range == _FULL_RANGE
        return YuvFrame(data, (height, width, 3), interleaved, luma_weights, full_range, partial(self, frame))
