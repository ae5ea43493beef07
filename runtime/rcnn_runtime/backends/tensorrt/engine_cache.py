"""The cache keys of engines that are built automatically, and the record of such builds that failed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rcnn_runtime.backends.tensorrt import engine_file, loading
from rcnn_runtime.backends.tensorrt.library import load_library
from rcnn_runtime.errors import BackendError, get_first_line
from rcnn_runtime.models.overrides import ConfigOverrides
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.cache import find_entry, read_entry, store_entry

RUNTIME_SETTINGS = ("class_names", "class_ids")
"""The only settings that are not built into an engine."""
BUILD_TIMEOUT = 12 * 3600
"""Seconds. A small board may need hours for a large batch."""
RETRY_SECONDS = 24 * 3600
"""A failed build is retried after this time, since its cause may be transient, such as low memory."""


def strip_runtime_settings(model: Model, score_threshold: float) -> Model:
    """Return `model` without the overrides that do not change its engine: class names, a higher score.

    `score_threshold` is the `box_score_thresh` of `model` with all its overrides.
    """
    built_in = {name: value for name, value in model.overrides.values.items() if name not in RUNTIME_SETTINGS}
    return replace(model, overrides=ConfigOverrides(built_in, score_threshold))


def get_engine_key(model: Model, precision: str, index: int | None) -> list[object]:
    """Return the cache key of the engine of `model` for GPU `index` and this TensorRT."""
    environment = loading.get_environment_key(load_library(), loading.require_gpu(index))
    return [engine_file.FORMAT, model.get_cache_key(), precision, environment]


def check_no_recent_failure(engine_key: object) -> None:
    """Raise `BackendError` if this engine's build failed recently. On a Jetson a retry costs minutes."""
    timestamp, _, reason = read_entry(engine_key, ".failed").decode().partition(" ")
    # The age may be negative: a board without a clock battery boots with an earlier time.
    if timestamp and abs(time.time() - int(timestamp)) < RETRY_SECONDS:
        path = find_entry(engine_key, ".failed")
        raise BackendError(f"an earlier build failed (delete {path} to try again): {reason}")


@contextmanager
def record_failure(engine_key: object) -> Iterator[None]:
    """Store a `BackendError` of the block for `check_no_recent_failure`."""
    try:
        yield
    except BackendError as error:
        record = f"{time.time():.0f} {get_first_line(error)}"
        store_entry(engine_key, ".failed", record.encode(errors="replace"))
        raise
