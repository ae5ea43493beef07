"""A decoded video frame in the decoder's own layout, which a GPU backend converts in its preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
"""The weights of red and blue in each standard's luma."""


@dataclass(frozen=True, eq=False)
class YuvFrame:
    """An upright 8-bit YUV 4:2:0 frame whose width and height are even."""

    data: np.ndarray = field(repr=False)
    """(H * W * 3 / 2,) uint8 without row padding: the Y plane, then the chroma."""
    shape: tuple[int, int, int]
    """(H, W, 3), as the BGR frame has it."""
    interleaved: bool
    """True for NV12, whose chroma is one plane of (U, V) pairs; False for a U plane and then a V plane."""
    luma_weights: tuple[float, float]
    full_range: bool
    """Whether the samples span 0 to 255, and not 16 to 235 (16 to 240 for chroma)."""
    to_bgr: Callable[[], np.ndarray] = field(repr=False)
    """Converts the frame on the host, to (H, W, 3) BGR uint8."""
