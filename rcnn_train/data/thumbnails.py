"""Small grey thumbnails, by which images are compared. Those of a large data set are cached."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from rcnn_runtime.errors import SourceError
from rcnn_runtime.pictures import read_reduced_grey_image
from rcnn_runtime.progress import iterate_with_progress
from rcnn_runtime.system.cache import read_entry, store_entry
from rcnn_train.data.dataset import Dataset

THUMBNAIL_SIDE = 16
MIN_CACHED_IMAGES = 1000
_CHUNK_SIZE, _MAX_THREADS = 32, 8

T = TypeVar("T")


def map_image_files(function: Callable[[Path], T], paths: np.ndarray, description: str) -> Iterator[T]:
    """Yield `function(path)` for each of the (N,) encoded `paths`, computed in threads, with progress."""

    def map_chunk(start: int) -> list[T]:
        return [function(Path(os.fsdecode(path))) for path in paths[start : start + _CHUNK_SIZE]]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        try:
            chunks = pool.map(map_chunk, range(0, len(paths), _CHUNK_SIZE))
            yield from iterate_with_progress(chain.from_iterable(chunks), description, len(paths))
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the remaining files.


def load_thumbnails(dataset: Dataset) -> np.ndarray:
    """Return (N, 16, 16) uint8 thumbnails of the upright images. That of an unreadable image is black."""
    shape = (len(dataset), THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    key = ["thumbnails", shape, _hash_file_versions(dataset)] if len(dataset) >= MIN_CACHED_IMAGES else None
    if not (key and (pixels := read_entry(key, ".bin"))):
        pixels = b"".join(map_image_files(_read_thumbnail, dataset.paths, "Comparing images"))
        if key:
            store_entry(key, ".bin", pixels)
    return np.frombuffer(pixels, np.uint8).reshape(shape)


def _read_thumbnail(path: Path) -> bytes:
    try:
        image = read_reduced_grey_image(path, min_side=4 * THUMBNAIL_SIDE)
    except SourceError:  # Training and evaluation report it when they read it.
        return bytes(THUMBNAIL_SIDE**2)
    return cv2.resize(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).tobytes()


def _hash_file_versions(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for path in dataset.paths.tolist():
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (the path is bytes)
            digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
