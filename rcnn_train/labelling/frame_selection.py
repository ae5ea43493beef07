"""Selects diverse frames from a video of any length, in bounded memory."""

from collections.abc import Iterable
from typing import TypeVar

import cv2
import numpy as np

Key = TypeVar("Key")

THUMBNAIL_SIZE = (32, 24)
MIN_POOL_SIZE = 4096


def select_diverse_frames(frames: Iterable[tuple[Key, np.ndarray]], count: int) -> list[Key]:
    """Return the keys of up to `count` of the (key, BGR image) `frames`, in their original order.

    This is farthest-point sampling of thumbnails, so a static scene uses few of the `count`, and identical
    frames are selected once.
    """
    pool_size = max(MIN_POOL_SIZE, count)
    keys: list[Key] = []
    thumbnails: list[np.ndarray] = []
    for key, frame in frames:
        keys.append(key)
        thumbnails.append(_compute_thumbnail(frame))
        if len(keys) == 2 * pool_size:
            indices = _drop_static_frames(np.stack(thumbnails), pool_size)
            keys, thumbnails = [keys[index] for index in indices], [thumbnails[index] for index in indices]
    return [keys[index] for index in _sample_farthest_points(np.stack(thumbnails), count)] if keys else []


def _compute_thumbnail(frame: np.ndarray) -> np.ndarray:
    step = max(min(frame.shape[:2]) // 240, 1)
    thumbnail = cv2.resize(frame[::step, ::step], THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY).ravel().astype(np.float32)


def _drop_static_frames(thumbnails: np.ndarray, count: int) -> list[int]:
    """Return `count` indices. Each pass drops the odd frames that differ least from their predecessor."""
    indices = np.arange(len(thumbnails))
    while len(indices) > count:
        differences = np.abs(np.diff(thumbnails[indices], axis=0)).sum(axis=1)[::2]
        drop_count = max(min(len(indices) - count, len(differences) // 2), 1)
        indices = np.delete(indices, 2 * np.argsort(differences, kind="stable")[:drop_count] + 1)
    return indices.tolist()


def _sample_farthest_points(points: np.ndarray, count: int) -> list[int]:
    indices: list[int] = []
    squared_distances = np.full(len(points), np.inf)
    while len(indices) < count and squared_distances.max() > 0:
        indices.append(int(squared_distances.argmax()))
        differences = points - points[indices[-1]]
        squared_distances = np.minimum(squared_distances, np.einsum("ij,ij->i", differences, differences))
    return sorted(indices)
