"""What `auto` opens on a GPU that TensorRT supports: it switches each recurring frame size to an engine."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from rcnn_runtime.backends.base import Backend, Profile
from rcnn_runtime.backends.tensorrt.backend import TensorRTBackend
from rcnn_runtime.backends.tensorrt.background import BackgroundBuild
from rcnn_runtime.backends.tensorrt.engine_cache import (
    check_no_recent_failure,
    get_engine_key,
    strip_runtime_settings,
)
from rcnn_runtime.errors import BackendError, get_first_line
from rcnn_runtime.log import log
from rcnn_runtime.media.yuv import YuvFrame
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS, Outputs, concatenate_outputs
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.cache import find_entry

MAX_ENGINES = 4
"""Each holds the weights and its own buffers in the GPU's memory."""
WINDOW_FRAMES = 100
MIN_WINDOW_FRAMES_PER_SIZE = 20
"""Without a hint, a size recurs if a window of at most `MAX_ENGINES` sizes has so many frames of it."""


class SwitchingBackend(Backend):
    """Runs `fallback` until there is an engine for exactly a frame's size, so no frame waits for a build.

    `name`, `device` and `compute_dtype` are those of the backend that got the latest batch. An engine loads
    in the calling thread, between two batches, because another thread's setup could break a graph capture.
    """

    on_gpu = takes_yuv_frames = True

    def __init__(self, model: Model, fallback: Backend, index: int, precision: str) -> None:
        self._model, self._model_key = model, model.get_cache_key()
        self._fallback, self._index, self._precision = fallback, index, precision
        self.metadata, self.max_batch = fallback.metadata, fallback.max_batch
        self.takes_device_frames, self.pipeline_depth = fallback.takes_device_frames, fallback.pipeline_depth
        self._engines: dict[Size, Backend] = {}
        self._engines_by_byte_count: dict[int, Backend] = {}
        self._recurring_sizes = {self.metadata.frame_size} if self.metadata.frame_size else set()
        self._requested_keys: list[object] = []
        self._queued_sizes: set[Size] = set()
        self._failed_sizes: set[Size] = set()
        self._window: Counter[Size] = Counter()
        self._build: tuple[Size, BackgroundBuild] | None = None
        self._set_current_backend(fallback)

    @property
    def compute_dtype(self) -> str:
        return self._current.compute_dtype

    @property
    def precision(self) -> str:
        return self._current.precision

    def expect_frame_size(self, size: Size) -> None:
        """Request an engine when the first frame of `size` arrives."""
        self._recurring_sizes.add(size)
        self._fallback.expect_frame_size(size)

    def allocate_host_buffer(self, byte_count: int) -> np.ndarray:
        """Allocate from the backend that runs frames of `byte_count` bytes."""
        return self._engines_by_byte_count.get(byte_count, self._fallback).allocate_host_buffer(byte_count)

    def submit(
        self, frames: Sequence[Any], output_names: Sequence[str] = DETECTION_OUTPUTS
    ) -> Callable[[], Outputs]:
        """Start `frames` on the engine for their size, or else on the fallback."""
        backend, batches = self._route_frames(frames)
        waits = [backend.submit(batch, output_names) for batch in batches]
        return lambda: concatenate_outputs([wait() for wait in waits])

    def infer(self, frames: Sequence[Any], output_names: Sequence[str] = DETECTION_OUTPUTS) -> Outputs:
        """Return the outputs `output_names` for `frames`."""
        return self.submit(frames, output_names)()

    def profile(self, frames: Iterable[np.ndarray]) -> Profile:
        """Profile the backend that got the latest batch."""
        return self._current.profile(frames)

    def close(self) -> None:
        """Close every backend, and stop an unfinished build."""
        with ExitStack() as stack:
            for backend in (self._fallback, *self._engines.values()):
                stack.callback(backend.close)
            if self._build and not self._build[1].future.done():
                self._build[1].cancel()
                log.info(
                    "The unfinished engine build was stopped. rcnn build --size %s builds ahead of time.",
                    self._build[0],
                )

    def _set_current_backend(self, backend: Backend) -> None:
        self._current = backend
        self.name, self.device = backend.name, backend.device  # type: ignore[misc]

    def _route_frames(self, frames: Sequence[Any]) -> tuple[Backend, list[Sequence[Any]]]:
        """The backend for `frames`, which have one size, and the frames as batches that it takes."""
        size = Size.from_image(frames[0])
        if size not in self._engines:
            self._count_frames(size, len(frames))
            self._collect_build()
            self._request_engine(size)
        self._set_current_backend(backend := self._engines.get(size, self._fallback))
        if not backend.takes_yuv_frames:
            frames = [frame.to_bgr() if isinstance(frame, YuvFrame) else frame for frame in frames]
        elif backend is not self._fallback and isinstance(frames[0], YuvFrame):
            self._engines_by_byte_count[frames[0].data.nbytes] = backend
        step = backend.max_batch
        return backend, [frames[start : start + step] for start in range(0, len(frames), step)]

    def _count_frames(self, size: Size, frame_count: int) -> None:
        self._window[size] += frame_count
        if self._window.total() >= WINDOW_FRAMES:
            if len(self._window) <= MAX_ENGINES:
                self._recurring_sizes.update(
                    size for size, count in self._window.items() if count >= MIN_WINDOW_FRAMES_PER_SIZE
                )
            self._window.clear()

    def _collect_build(self) -> None:
        if self._build and self._build[1].future.done():
            (size, build), self._build = self._build, None
            self._queued_sizes.discard(size)
            if error := build.future.exception():
                self._report_failure(size, error)

    def _request_engine(self, size: Size) -> None:
        """Load the engine for a recurring `size` from the cache, or build it once no other build runs."""
        if size not in self._recurring_sizes or size in self._failed_sizes:
            return
        if len(self._engines) >= MAX_ENGINES or (self._build and size in self._queued_sizes):
            return
        try:
            self._load_or_build_engine(size)
        except Exception as error:  # A broken CUDA installation fails in many ways, and the fallback works.
            self._report_failure(size, error)

    def _load_or_build_engine(self, size: Size) -> None:
        if self._model.get_cache_key() != self._model_key:
            raise BackendError(f"{self._model.source} has changed since it was loaded")
        precision = self._precision
        if precision == "auto":  # A GPU backend is then in fp32 only if the model overflows fp16.
            precision = self._fallback.compute_dtype if self._fallback.on_gpu else "fp16"
        model = strip_runtime_settings(self._model, self.metadata.config.box_score_thresh)
        model = model if self.metadata.frame_size else replace(model, frame_size=size)
        engine_key = get_engine_key(model, precision, self._index)
        if path := find_entry(engine_key, ".engine"):
            self._add_engine(size, TensorRTBackend(Model(path, "engine"), device=f"cuda:{self._index}"))
            return
        if engine_key in self._requested_keys:
            raise BackendError("the engine was built, but is no longer in the cache")
        check_no_recent_failure(engine_key)
        self._queued_sizes.add(size)
        if not self._build:
            self._requested_keys.append(engine_key)
            self._build = size, BackgroundBuild(model, precision, self._index, engine_key)
            log.info(
                "Building a TensorRT engine for %s frames in the background, which can take minutes. "
                "They run on %s meanwhile.",
                *(size, self._fallback.name),
            )

    def _add_engine(self, size: Size, engine: Backend) -> None:
        self._engines[size] = engine
        self.pipeline_depth = max(self.pipeline_depth, engine.pipeline_depth)
        log.info(
            "Switched %s frames from %s to %s on %s, %s.",
            *(size, self._fallback.name, engine.name, engine.device, engine.precision),
        )

    def _report_failure(self, size: Size, error: BaseException) -> None:
        self._failed_sizes.add(size)
        log.warning(
            "%s frames stay on %s, without TensorRT: %s", size, self._fallback.name, get_first_line(error)
        )
