"""The newest frame of a camera, over one connection that is open only while a client requests frames."""

import threading
import time
from collections.abc import Sequence

import numpy as np

from rcnn_runtime.errors import SourceError, get_first_line
from rcnn_runtime.streams import Source, redact, resolve_sources
from rcnn_runtime.streams.cameras import ConnectionOptions
from rcnn_runtime.streams.readers import JOIN_TIMEOUT, LOGIN_RETRY_DELAY, CameraReader, QueuedFrame

IDLE_SECONDS = 10.0
_FRAME_TIMEOUT = 1.0


class CameraFeed:
    """A thread-safe `CameraReader`. A `Stream` would tie the camera to one model and one client."""

    def __init__(self, source: Source, connection: ConnectionOptions, *, gpu: bool = False) -> None:
        self._source, self._connection, self._gpu = source, connection, gpu
        self._condition, self._conversion_lock = threading.Condition(), threading.Lock()
        self._reader: CameraReader | None = None
        self._last_request_time = 0.0

    def wait_for_frame(self) -> QueuedFrame:
        """Return a frame that arrives after this call. Raises `SourceError` if the camera is not running."""
        with self._condition:
            request_time = self._last_request_time = time.monotonic()
            if self._reader is None:
                self._reader = CameraReader(
                    self._source, self._condition, self._gpu, connection=self._connection
                )
                self._reader.start()
            reader = self._reader
            self._condition.wait_for(
                lambda: reader.queue and reader.queue[-1].arrival_time > request_time, _FRAME_TIMEOUT
            )
            state, error = reader.statistics.state, reader.statistics.error
            if state == "running" and reader.queue:  # A slow camera's last frame is still its newest.
                return reader.queue[-1]
        if state == "finished":
            reason = get_first_line(reader.fatal_error) if reader.fatal_error else "the stream has ended"
            raise SourceError(redact(reason))
        raise SourceError(f"{redact(error)}; trying again" if error else "connecting…")

    def convert_frame(self, queued: QueuedFrame) -> np.ndarray:
        """Return the (H, W, 3) BGR uint8 image of a frame from `wait_for_frame`."""
        with self._conversion_lock:  # A connection's frames share one converter.
            return queued.get_image()

    def close_if_idle(self) -> None:
        """Disconnect if no frame was requested for `IDLE_SECONDS`. The next request reconnects."""
        with self._condition:
            # A new reader would retry a refused password too soon, which can lock the account.
            is_failing = self._reader and self._reader.statistics.error
            if time.monotonic() - self._last_request_time > (
                LOGIN_RETRY_DELAY if is_failing else IDLE_SECONDS
            ):
                self._stop_reader()

    def close(self) -> None:
        """Disconnect, and wait for the reader's thread."""
        with self._condition:
            reader = self._stop_reader()
        if reader:
            reader.thread.join(JOIN_TIMEOUT)

    def _stop_reader(self) -> CameraReader | None:
        reader, self._reader = self._reader, None
        if reader:
            reader.stop_event.set()
        return reader


def resolve_cameras(cameras: Sequence[str]) -> list[Source]:
    """Resolve `cameras` as `rcnn detect` does. Raises `SourceError` if one of them is a file."""
    sources = resolve_sources(cameras) if cameras else []
    for source in sources:
        if not source.live:
            raise SourceError(f"{source.name} is not a camera: upload files on the page instead")
    return sources
