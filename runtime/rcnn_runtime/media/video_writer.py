"""Encodes H.264 video that a browser can play."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.system.output_kinds import ANNOTATED_MEDIA, RECORDING
from rcnn_runtime.system.output_paths import check_replaceable, write_output

FORMATS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}

_TIMESCALE = 90_000
_BT709, _LIMITED_RANGE = 1, 1
# Lookahead costs little, and saves a third of the bytes where the background is static.
_FILE_OPTIONS = {"crf": "21", "mbtree": "1", "rc-lookahead": "10"}
_LIVE_OPTIONS = {"crf": "23", "tune": "zerolatency", "g": "60"}
_LARGE_FRAME_PIXELS = 2_500_000
"""Pixels beyond which any but x264's fastest preset takes several times as long as the model."""
_MP4_FRAGMENTS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000"}
_MATROSKA_CLUSTERS = {"cluster_time_limit": "1000"}


@contextmanager
def translate_write_errors(path: object) -> Iterator[None]:
    """Convert an `OSError` in the block, other than a broken pipe, to an `RcnnError` that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RcnnError(f"cannot write {path}: {error.strerror or error}") from error


class VideoWriter:
    """A context manager that encodes (H, W, 3) BGR uint8 frames, each at its own time, as yuv420p.

    The file appears when the block ends without an error, if there was a frame. A `live` file instead grows
    in place and reaches the disk every second, so it plays up to its last moments after a power cut.
    An existing file is replaced only if a `VideoWriter` wrote it, and neither of the two is `live`.
    An odd width or height gains one pixel. Frames of another size than the first are stretched to it.
    `pixel_aspect_ratio` is a pixel's width over its height, as the source's `Result`s have it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        rate: float | None = None,
        live: bool = False,
        pixel_aspect_ratio: Fraction = Fraction(1),
    ) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() not in FORMATS:
            raise RcnnError(f"cannot write {path}: a video's name must end in {', '.join(FORMATS)}")
        self._rate, self._live = Fraction(rate or 30).limit_denominator(1001), live
        self._kind = RECORDING if live else ANNOTATED_MEDIA
        self._check_path()
        self._pixel_aspect_ratio = pixel_aspect_ratio
        self._durations: dict[int, int] = {}
        """By pts, for the frames that are in the encoder."""
        self._cleanup = ExitStack()
        self._stream: Any = None
        self._start_timestamp, self._last_sync_time = 0.0, 0.0
        self._pts, self._interval = -1, round(_TIMESCALE / self._rate)

    def write(self, frame: np.ndarray, timestamp: float, duration: float = 0.0) -> None:
        """Add a frame. `timestamp` is in seconds, and the first frame's becomes zero.

        A frame is shown until the next. The last is shown for `duration` seconds or, with 0, for the shorter
        of the two intervals before it, since a long one is more likely a gap than the frame rate.
        """
        import av

        height, width = frame.shape[:2]
        if height % 2 or width % 2:
            frame = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        with translate_write_errors(self.path):
            if self._stream is None:
                self._start_timestamp = timestamp
                self._open_container(frame.shape[1], frame.shape[0])
            video_frame = self._reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(frame), "bgr24"),
                self._stream.codec_context.width,
                self._stream.codec_context.height,
                "yuv420p",
                dst_colorspace=_BT709,
                dst_color_range=_LIMITED_RANGE,
                threads=1,
            )
            pts = round((timestamp - self._start_timestamp) * _TIMESCALE)
            previous_interval = self._interval
            if pts <= self._pts:  # The source's clock stopped or jumped back: continue from here.
                pts = self._pts + self._interval
                self._start_timestamp = timestamp - pts / _TIMESCALE
            elif self._pts >= 0:
                self._interval = pts - self._pts
            if self._pts in self._durations:
                self._durations[self._pts] = pts - self._pts
            self._durations[pts] = round(duration * _TIMESCALE) or min(self._interval, previous_interval)
            video_frame.pts, video_frame.time_base = pts, Fraction(1, _TIMESCALE)
            self._pts = pts
            self._encode_frame(video_frame)
            if self._live and time.monotonic() - self._last_sync_time >= 1:
                os.fsync(self._file.fileno())
                self._last_sync_time = time.monotonic()

    def close(self) -> None:
        """Flush the encoder and finish the file."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, *error: Any) -> None:
        with translate_write_errors(self.path):
            self._cleanup.__exit__(*error)

    def _check_path(self) -> None:
        check_replaceable(self.path, self._kind)
        if self._live and RECORDING.matches(self.path):
            raise RcnnError(f"will not overwrite the recording {self.path}: choose another path")

    def _open_container(self, width: int, height: int) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        container_format = FORMATS[self.path.suffix.lower()]
        is_matroska = container_format == "matroska"
        if self._live:
            self._check_path()  # Another writer may have started since `__init__`.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._cleanup.enter_context(self.path.open("ab"))
            self._cleanup.push(lambda failure, *_: None if failure else os.fsync(self._file.fileno()))
            target = self.path
            options = (_MATROSKA_CLUSTERS if is_matroska else _MP4_FRAGMENTS) | {"flush_packets": "1"}
        else:
            target = self._cleanup.enter_context(write_output(self.path, self._kind))
            options = {} if is_matroska else {"movflags": "faststart"}
        self._cleanup.enter_context(translate_write_errors(self.path))
        container = av.open(f"file:{target}", "w", container_format, container_options=options)
        self._container = self._cleanup.enter_context(container)
        settings = {"preset": "superfast", "bf": "0"} | (_LIVE_OPTIONS if self._live else _FILE_OPTIONS)
        if width * height > _LARGE_FRAME_PIXELS:
            settings |= {"preset": "ultrafast", "crf": "23", "mbtree": "0", "rc-lookahead": "0"}
        self._stream = container.add_stream("libx264", rate=self._rate, options=settings)
        self._stream.metadata["encoder"] = self._kind.marker
        codec = self._stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.time_base = self._stream.time_base = Fraction(1, _TIMESCALE)
        codec.sample_aspect_ratio = self._pixel_aspect_ratio
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.thread_type = _LIMITED_RANGE, "AUTO"
        self._reformatter = VideoReformatter()
        self._cleanup.push(self._flush_encoder)

    def _flush_encoder(self, failure: object, *_: object) -> None:
        if failure is None:
            self._encode_frame(None)

    def _encode_frame(self, video_frame: Any) -> None:
        for packet in self._stream.encode(video_frame):
            # Without a duration the last frame would not be shown.
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)
