"""A synthetic frame, on which a model is checked without any of the user's images."""

import cv2
import numpy as np

from rcnn_runtime.models.config import Size

TILE = Size(81, 81)


def resize_nearest(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize `image` to `size` with nearest-neighbour interpolation."""
    return cv2.resize(image, size, interpolation=cv2.INTER_NEAREST)


def make_synthetic_image(size: Size) -> np.ndarray:
    """Return a deterministic (H, W, 3) BGR uint8 image of `size`, with noise at four scales."""
    generator = np.random.default_rng(0)
    octaves = [resize_nearest(generator.random((side, side, 3), np.float32), TILE) for side in (3, 9, 27, 81)]
    return resize_nearest((np.mean(octaves, 0) * 510 - 127).clip(0, 255).astype(np.uint8), size)
