"""The one rule that reduces 16-bit samples to 8 bits, for images and grey video alike."""

import cv2
import numpy as np

OUTLIER_FRACTION = 1e-4
"""Of the samples at each end of the range, so that a few dead or hot pixels do not set the scale."""
MAX_STRETCHED_SPAN = (1 << 14) - 1


def reduce_to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Scale (H, W) or (H, W, 3) integer `samples` to uint8, with one scale for all channels.

    Samples that span more than 14 bits use the whole 16-bit range, and keep their top 8 bits. Others are a
    sensor's raw values, and their own range is stretched to 0–255.
    """
    quantiles = np.quantile(samples, [0, OUTLIER_FRACTION, 1 - OUTLIER_FRACTION, 1], method="nearest")
    minimum, low, high, maximum = map(int, quantiles)
    if low == high:  # The outliers are all that the image shows.
        low, high = minimum, maximum
    if low == high or (high - low > MAX_STRETCHED_SPAN and low >= 0 and high <= 0xFFFF):
        return (samples.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    scale = 255 / (high - low)
    return cv2.convertScaleAbs(samples.clip(low, high), alpha=scale, beta=-low * scale)
