"""Seeded images that need no data and no torch."""

import cv2
import numpy as np


def make_scene(width, height, seed=0):
    """A BGR frame of coloured shapes on a smooth background, so that the features vary with position."""
    random = np.random.default_rng(seed)
    frame = cv2.resize(
        random.integers(0, 256, (6, 8, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC
    )
    for _ in range(30):
        centre = random.integers(0, (width, height)).tolist()
        axes = random.integers(1, max(min(width, height) // 5, 2), 2).tolist()
        cv2.ellipse(
            frame, centre, axes, random.uniform(0, 180), 0, 360, random.integers(0, 256, 3).tolist(), -1
        )
    return cv2.add(frame, random.integers(0, 24, frame.shape, np.uint8))
