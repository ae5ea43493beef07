"""Frames of the sample's clip, and torchvision's detections in them with the sample's weights."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from rcnn_runtime import sample
from rcnn_runtime.detections import Detections
from rcnn_runtime.errors import ModelError
from rcnn_runtime.system.cache import hash_file
from rcnn_runtime.verification.parity import MIN_MATCH_RATE, compare_detections

REFERENCE_PATH = Path(__file__).with_name("reference.json")
FORMAT_VERSION = 1
FRAME_STRIDE = 12
MIN_MATCH_RATES = {"fp32": MIN_MATCH_RATE, "fp16": 0.9, "bf16": 0.85}
"""By compute dtype. Rounding changes which of two nearly equal boxes NMS keeps."""


def read_frames() -> list[np.ndarray]:
    """Return every `FRAME_STRIDE`th frame as (H, W, 3) uint8 BGR, bit-identical on every platform.

    H.264 decoding is exact, but FFmpeg's conversion to BGR differs between CPUs, and a difference of one
    intensity level changes two of the reference detections.
    """
    import av

    with av.open(f"file:{sample.CLIP}") as clip:
        frames = islice(clip.decode(video=0), 0, None, FRAME_STRIDE)
        return [_convert_yuv_to_bgr(frame.to_ndarray()) for frame in frames]


def _convert_yuv_to_bgr(planes: np.ndarray) -> np.ndarray:
    """Convert (3H/2, W) yuv420p `planes` to (H, W, 3) BGR by BT.601, in integer arithmetic."""
    height, width = len(planes) * 2 // 3, planes.shape[1]
    luma = 298 * (planes[:height].astype(np.int32) - 16) + 128
    chroma = planes[height:].reshape(2, -1, width // 2).astype(np.int32) - 128
    u, v = chroma.repeat(2, axis=1).repeat(2, axis=2)
    channels = np.dstack([luma + 516 * u, luma - 100 * u - 208 * v, luma + 409 * v])
    return (channels >> 8).clip(0, 255).astype(np.uint8)


def load_detections() -> list[Detections]:
    """Return the reference detections, one entry per frame of `read_frames()`."""
    stored = json.loads(REFERENCE_PATH.read_text("ascii"))
    expected_header = FORMAT_VERSION, hash_file(sample.MODEL), hash_file(sample.CLIP)
    if (stored["format"], stored["model"], stored["clip"]) != expected_header:
        raise ModelError("the bundled sample does not match its reference.json: install rcnn-edge again")
    # A row is x1, y1, x2, y2, score, class id.
    tables = (np.array(rows, np.float32).reshape(-1, 6) for rows in stored["frames"])
    return [Detections(t[:, :4], t[:, 4], t[:, 5].astype(np.int64), t[:, 5].astype(str)) for t in tables]


def check_detections(detections: Sequence[Detections], compute_dtype: str) -> tuple[bool, str]:
    """Compare a backend's `detections` in `read_frames()` with the reference.

    Returns:
        Whether the match rate reaches `MIN_MATCH_RATES[compute_dtype]`, and a message with both rates.
    """
    # NaN exceeds no score threshold, so the comparison would skip it.
    if not all(np.isfinite(frame.xyxy).all() and np.isfinite(frame.confidence).all() for frame in detections):
        return False, "its boxes or scores contain NaN or infinity"
    result, min_rate = compare_detections(load_detections(), detections), MIN_MATCH_RATES[compute_dtype]
    return result.match_rate >= min_rate, f"{result}; {min_rate:.0%} must"
