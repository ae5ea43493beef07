"""GStreamer pipelines, run in the system's `gst-launch-1.0` because PyAV's wheel has no GStreamer."""

import os
import re
import select
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from typing import Any

from rcnn_runtime.errors import SourceError
from rcnn_runtime.system.background import run_in_background
from rcnn_runtime.system.redaction import redact

LAUNCH = "gst-launch-1.0"

# Matroska carries the size and colours along. GStreamer pads I420 rows in a way that FFmpeg does not expect,
# so widths that would be padded travel as BGR.
_OUTPUT_ELEMENTS = (
    "videoconvert ! video/x-raw,format=I420,width=[8,32768,8],height=[2,32768,2];video/x-raw,format=BGR"
    " ! matroskamux streamable=true ! fdsink"
)
_BT709, _UNSPECIFIED = 1, 2
_START_TIMEOUT = 15.0
"""A Jetson's camera daemon, and GStreamer's first scan of its plugins, take several seconds."""


class PipelineError(SourceError):
    """GStreamer failed, and not the source of its data."""


@cache
def _inspect_element(*arguments: str) -> str | None:
    """What `gst-inspect-1.0` prints, or None if it fails or is not installed."""
    if not (program := shutil.which("gst-inspect-1.0")):
        return None
    process = subprocess.run(
        [program, *arguments], capture_output=True, text=True, errors="replace", check=False
    )
    return None if process.returncode else process.stdout


def has_element(name: str) -> bool:
    """Return whether GStreamer and its element `name` are installed."""
    return _inspect_element("--exists", name) is not None


def list_properties(element: str) -> list[str]:
    """Return the property names of `element`, or none if it is not installed."""
    return re.findall(r"^  ([a-z][\w-]*) *:", _inspect_element(element) or "", re.MULTILINE)


def is_finite(pipeline: str) -> bool:
    """Return whether `pipeline` is meant to end. A failed camera may also end one without an error."""
    return bool(re.search(r"num[-_]buffers|filesrc|file://", pipeline))


def get_decoder_name(pipeline: str) -> str:
    """Return a display name for the decoder in the description `pipeline`."""
    decoder = re.search(r"(?:^|!)\s*(\w*dec\w*)", pipeline)
    return f"GStreamer's {decoder[1]}" if decoder else "GStreamer"


class Pipeline:
    """A running pipeline. `timeout` is the maximum wait for a frame, and `stop_event` interrupts any wait."""

    def __init__(self, description: str, timeout: float, stop_event: threading.Event) -> None:
        if not shutil.which(LAUNCH):
            raise PipelineError(
                f"{LAUNCH} is missing: install gstreamer1.0-tools and gstreamer1.0-plugins-good"
            )
        self._description, self._timeout, self._stop_event = description, timeout, stop_event
        self._read_timeout = max(timeout, _START_TIMEOUT)
        # Pipelines written for OpenCV end in its sink.
        head = re.sub(r"!\s*appsink\b[^!]*$", "", description)
        if re.search(r"videotestsrc|filesrc|file://", head):
            head += " ! identity sync=true"  # Unthrottled, nearly every frame would be dropped.
        # gst-launch takes each argument as one word, and reads the quotes inside it by itself.
        words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", f"{head} ! {_OUTPUT_ELEMENTS}")
        # Frames get their own pipe, because NVIDIA's elements print to standard output.
        read_fd, write_fd = os.pipe()
        self._frame_pipe = os.fdopen(read_fd, "rb", buffering=0)
        try:
            self._process = subprocess.Popen(
                [LAUNCH, "--quiet", "--", *words, f"fd={write_fd}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[write_fd],
                env=os.environ | {"LC_ALL": "C.UTF-8"},
                start_new_session=True,
            )
        except OSError:
            self._frame_pipe.close()
            raise
        finally:
            os.close(write_fd)
        self._stderr_lines: deque[bytes] = deque(maxlen=50)
        self._stderr_thread = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_thread.start()
        self._has_ended = self._has_timed_out = False

    def _read_stderr(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            self._stderr_lines.extend(lines)

    def write_packets(self, packets: Iterator[bytes]) -> None:
        """Pass `packets` to the pipeline's `fdsrc` until either ends."""
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            for packet in packets:
                pipe.write(packet)
                pipe.flush()

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes for PyAV, or none if the pipeline has ended, stalled or been stopped."""
        deadline = time.monotonic() + self._read_timeout
        while not (self._has_ended or self._stop_event.is_set()) and time.monotonic() < deadline:
            if select.select([self._frame_pipe], [], [], 0.1)[0]:
                if data := self._frame_pipe.read(size):
                    return data
                break
        self._has_timed_out |= time.monotonic() >= deadline
        self._has_ended = True
        return b""

    def read_frames(self) -> Iterator[Any]:
        """Yield PyAV frames until the pipeline ends. An error or a timeout raises `PipelineError`."""
        import av

        options = {"probesize": "32", "fpsprobesize": "0"}
        with (
            suppress(av.FFmpegError),
            av.open(self, "r", "matroska", options, buffer_size=1 << 16) as container,
        ):
            for frame in container.decode(video=0):
                self._read_timeout = self._timeout
                if frame.colorspace == _UNSPECIFIED and frame.height > 576:
                    frame.colorspace = _BT709  # GStreamer's default for HD video.
                yield frame
        if self._stop_event.is_set():
            return
        try:
            exit_status = self._process.wait(0 if self._has_timed_out else 1)
        except subprocess.TimeoutExpired:
            raise PipelineError(f"the pipeline gave no frame for {self._read_timeout:g} s") from None
        if exit_status:
            self._stderr_thread.join(1)
            lines = [line.decode(errors="replace").strip() for line in list(self._stderr_lines)]
            reasons = [line for line in lines if line.startswith(("ERROR", "WARNING: erroneous"))]
            reason = re.sub(r"^[A-Z]+: (from element /\S*/)?", "", (reasons or [f"exit {exit_status}"])[0])
            # GStreamer's messages quote the description, which may hold a password.
            if (redacted := redact(self._description)) != self._description:
                for secret in set(re.findall(r"\w+", self._description)) - set(re.findall(r"\w+", redacted)):
                    reason = re.sub(rf"\b{secret}\b", "***", reason)
            raise PipelineError(f"the pipeline failed: {reason}")

    def __enter__(self) -> "Pipeline":
        return self

    def stop(self) -> None:
        """End the process, and wait for it."""
        # An interrupt lets the pipeline free its camera, which a Jetson's daemon needs before the next use.
        self._process.send_signal(signal.SIGINT)
        self._frame_pipe.close()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._stderr_thread.join(1)
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.close()


def decode_data(
    description: str, data: Iterator[bytes], timeout: float, stop_event: threading.Event
) -> Generator[Any, None, None]:
    """Yield the PyAV frames of a pipeline whose `fdsrc` reads `data`. Its errors take precedence."""
    with Pipeline(description, timeout, stop_event) as pipeline:
        writer = run_in_background(lambda: pipeline.write_packets(data))
        failure = None
        try:
            yield from pipeline.read_frames()
        except PipelineError as error:
            failure = error
        finally:
            pipeline.stop()
            wait([writer])
    writer.result()
    if failure:
        raise failure
