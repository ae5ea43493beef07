"""Selective search (Uijlings et al., 2013), by OpenCV, with a disk cache."""

import ctypes
import hashlib
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.log import log
from rcnn_runtime.models.config import ModelConfig
from rcnn_runtime.system.cache import get_cache_directory

MIN_REGION_SIDE = 8
"""Thinner regions, in pixels of the resized image, are edges and noise."""
CACHE_FILE = "selective-search-1.sqlite"
CACHE_MIB = 1024

_DEFAULT_CONFIG = ModelConfig.model_construct(class_names=(), class_ids=())
_RAND_LOCK = threading.Lock()


def selective_search(
    image: np.ndarray, config: ModelConfig = _DEFAULT_CONFIG, *, cache: bool = True
) -> np.ndarray:
    """Return the (M, 4) float32 xyxy region proposals of an (H, W, 3) BGR `image`, in rank order.

    The result is deterministic. It depends on the `search_*` settings of `config`, and with `cache` it is
    stored on disk.
    """
    original_size = np.array(image.shape[1::-1])
    search_size = np.maximum(
        np.rint(original_size * min(config.search_size / original_size.max(), 1)), 1
    ).astype(int)
    resized = cv2.resize(image, search_size.tolist(), interpolation=cv2.INTER_AREA)
    settings = (cv2.__version__, resized.shape, config.search_mode, config.search_scale, MIN_REGION_SIDE)
    key = hashlib.sha256(repr(settings).encode() + resized.tobytes()).digest()

    def compute_value() -> bytes:
        return _run_search(resized, config).astype("<u2").tobytes()

    stored = _get_or_compute(key, compute_value) if cache else compute_value()
    boxes = np.frombuffer(stored, "<u2").reshape(-1, 4)[: config.search_proposals]
    return (boxes * np.tile(original_size, 2) / np.tile(search_size, 2)).astype(np.float32)


def _run_search(image: np.ndarray, config: ModelConfig) -> np.ndarray:
    if min(image.shape[:2]) < MIN_REGION_SIDE:
        return np.zeros((0, 4))
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(image)
    is_fast = config.search_mode == "fast"
    select_mode = search.switchToSelectiveSearchFast if is_fast else search.switchToSelectiveSearchQuality
    select_mode(config.search_scale, config.search_scale)
    # A region's rank is its depth in the hierarchy times C's rand(), which OpenCV's seed does not control.
    with _RAND_LOCK:
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).srand(1)
        boxes = np.array(search.process()).reshape(-1, 4)
    boxes = boxes[boxes[:, 2:].min(1) >= MIN_REGION_SIDE]
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _get_or_compute(key: bytes, compute_value: Callable[[], bytes]) -> bytes:
    """Return the cached value of `key`, or compute and store it. A full cache evicts the oldest values."""
    limit_mib = os.environ.get("RCNN_SEARCH_CACHE_MIB") or str(CACHE_MIB)
    if not limit_mib.isdecimal():
        raise RcnnError(f"RCNN_SEARCH_CACHE_MIB must be a whole number, or 0 for no cache; not {limit_mib!r}")
    if not int(limit_mib):
        return compute_value()
    path = get_cache_directory() / CACHE_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return _read_or_insert(path, key, compute_value, int(limit_mib) << 20)
        except (sqlite3.Error, UnicodeError, MemoryError) as error:  # A damaged file raises any of these.
            if "locked" in str(error):
                raise
            path.unlink(missing_ok=True)
            log.warning("The cache %s is damaged (%s), so it is rebuilt.", path, error)
            return _read_or_insert(path, key, compute_value, int(limit_mib) << 20)
    except (OSError, sqlite3.Error) as error:
        raise RcnnError(
            f"cannot use the cache {path}: {error}. Delete it, or set RCNN_CACHE to another directory"
        ) from error


def _read_or_insert(path: Path, key: bytes, compute_value: Callable[[], bytes], max_bytes: int) -> bytes:
    """SQLite does not verify a value, so each is stored after a checksum."""

    def prepend_checksum(value: bytes) -> bytes:
        return zlib.crc32(key + value).to_bytes(4, "little") + value

    # A connection may cross neither threads nor a loader's fork, and a new one costs little.
    with closing(sqlite3.connect(path, timeout=60)) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS regions (key BLOB UNIQUE, boxes BLOB)")
        for (stored,) in connection.execute("SELECT boxes FROM regions WHERE key = ?", (key,)).fetchall():
            if isinstance(stored, bytes) and stored == prepend_checksum(stored[4:]):
                return stored[4:]
        value = compute_value()
        with connection:
            connection.execute("INSERT OR REPLACE INTO regions VALUES (?, ?)", (key, prepend_checksum(value)))
            while _count_used_bytes(connection) > max_bytes:
                connection.execute("DELETE FROM regions WHERE rowid = (SELECT min(rowid) FROM regions)")
        return value


def _count_used_bytes(connection: sqlite3.Connection) -> int:
    pragmas = ("page_count", "freelist_count", "page_size")
    pages, free_pages, page_size = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas)
    return (pages - free_pages) * page_size
