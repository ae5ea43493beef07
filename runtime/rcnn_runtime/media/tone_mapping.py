"""HDR video as a standard display shows it. Models are trained on such images, and browsers play them."""

from functools import cache

import cv2
import numpy as np

PQ, HLG = 16, 18
"""The transfer characteristics of HDR, by their numbers in H.273."""
REFERENCE_WHITE_NITS, PEAK_NITS = 203, 1000
_KNEE = 0.6
"""Light is unchanged up to this fraction of reference white, and compressed above it."""
_MAX_CODE = 0xFFFF
# Linear RGB to linear BT.709 RGB, by the number of the source's primaries in H.273.
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_DISPLAY_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_TO_BT709 = {1: np.eye(3).tolist(), 12: _FROM_DISPLAY_P3}


def tone_map(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert (H, W, 3) uint16 `rgb`, whose `transfer` is PQ or HLG, to (H, W, 3) BGR uint8 sRGB."""
    to_bgr = np.array(_TO_BT709.get(primaries, _FROM_BT2020)[::-1], np.float32)
    linear_bgr: np.ndarray = cv2.transform(_get_linear_table(transfer)[rgb], to_bgr)
    return _get_display_table()[linear_bgr]


@cache
def _get_linear_table(transfer: int) -> np.ndarray:
    """The light of each code as a uint16 fraction of `PEAK_NITS`, by the formulas of BT.2100."""
    signal = np.linspace(0, 1, _MAX_CODE + 1)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / PEAK_NITS
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # The system gamma of a 1000-nit display, applied to each channel and not to the luminance.
        light = np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    return (light.clip(0, 1) * _MAX_CODE).round().astype(np.uint16)


@cache
def _get_display_table() -> np.ndarray:
    """The sRGB code of each value of `_get_linear_table`."""
    light = np.linspace(0, PEAK_NITS / REFERENCE_WHITE_NITS, _MAX_CODE + 1)
    light = np.where(light <= _KNEE, light, 1 - (1 - _KNEE) * np.exp((_KNEE - light) / (1 - _KNEE)))
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (encoded * 255).round().astype(np.uint8)
