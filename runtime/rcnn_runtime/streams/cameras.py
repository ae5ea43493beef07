"""One connection to a camera, which yields decoded frames until it fails."""

import errno
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing, suppress
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

from rcnn_runtime.errors import RcnnError, SourceError
from rcnn_runtime.log import log
from rcnn_runtime.media import gstreamer, jetson, video_reader
from rcnn_runtime.media.conversion import get_pixel_aspect_ratio
from rcnn_runtime.pictures import MAX_PIXELS
from rcnn_runtime.streams.arrival_clock import ArrivalClock
from rcnn_runtime.streams.sources import Source
from rcnn_runtime.streams.tls import TlsVerifier
from rcnn_runtime.system.background import run_in_background

MAX_BACKLOG_SECONDS = 1.0
"""Seconds that decoding may fall behind a camera before it skips to a fresh key frame."""
DECODE_TIMEOUT = 60.0
"""Seconds for which a camera may send data that gives no frame. Some send few key frames."""
SNAPSHOT_INTERVAL = 0.2
"""The minimum seconds between two requests to a snapshot URL. Each makes the camera encode a JPEG."""
_SNAPSHOT_FORMATS = ("image2", "jpeg_pipe")
_FORMATS_WITHOUT_CLOCK = (*_SNAPSHOT_FORMATS, "mpjpeg", "mjpeg", "h264", "hevc")
"""FFmpeg synthesises their timestamps from an assumed frame rate."""
_MAX_REORDERED_FRAMES = 64
_NOT_LIVE = "the address gives a file, not a live stream: download it first"


class LoginError(SourceError):
    """The camera refused the user name or password."""


class CameraFrame(NamedTuple):
    frame: Any
    """PyAV's, not yet converted."""
    time: float
    """On the monotonic clock. For a frame that a stall delayed, when it was due."""
    decoder: str
    pixel_aspect_ratio: Fraction = Fraction(1)


class ConnectionOptions:
    """RTSP's `transport`, the read `timeout` in seconds, and a PEM file of certificates to `trust`."""

    def __init__(
        self, transport: str = "tcp", timeout: float = 5.0, trust: str | os.PathLike[str] | None = None
    ) -> None:
        if transport not in ("tcp", "udp"):
            raise RcnnError(f"transport must be tcp or udp, not {transport}")
        if timeout <= 0:
            raise RcnnError(f"timeout must be above 0 seconds, got {timeout}")
        self.transport, self.timeout, self.verifier = transport, timeout, TlsVerifier(trust)


class Camera:
    """Reads `source` until `stop_event` is set. `on_skip` is called for each frame that is not decoded."""

    def __init__(
        self,
        source: Source,
        connection: ConnectionOptions,
        stop_event: threading.Event,
        *,
        gpu: bool = False,
        on_skip: Callable[[], None] = lambda: None,
    ) -> None:
        self._source, self._connection, self._timeout = source, connection, connection.timeout
        self._stop_event, self._gpu, self._on_skip = stop_event, gpu, on_skip
        self._last_frame_time, self._is_connected = 0.0, False
        self._try_jetson = gpu and source.address.startswith("rtsp")

    def read_frames(self) -> Generator[CameraFrame, None, None]:
        """Yield frames until stopped or a finite pipeline ends. Otherwise raise `SourceError`."""
        import av

        address, self._is_connected = self._source.address, False
        try:
            if self._source.kind == "pipeline":
                yield from self._read_pipeline()
                if gstreamer.is_finite(address):
                    return
            else:
                yield from self._read_address()
        except (av.FFmpegError, OSError) as error:
            # Not chained, because PyAV's errors quote the address with its password.
            raise self._translate_error(error) from None
        if not self._stop_event.is_set():
            raise SourceError("the camera ended the stream")

    def _read_pipeline(self) -> Iterator[CameraFrame]:
        clock, decoder = ArrivalClock(), gstreamer.get_decoder_name(self._source.address)
        with gstreamer.Pipeline(self._source.address, self._timeout, self._stop_event) as pipeline:
            for frame in pipeline.read_frames():
                yield CameraFrame(frame, clock.estimate_arrival_time(time.monotonic(), frame.time), decoder)

    def _read_address(self) -> Iterator[CameraFrame]:
        """Yield the frames of one connection or, while each response is one image, of repeated requests."""
        arguments = self._get_open_arguments()
        while True:
            next_request = time.monotonic() + SNAPSHOT_INTERVAL
            is_snapshot = yield from self._read_response(arguments)
            if not is_snapshot or self._stop_event.wait(max(next_request - time.monotonic(), 0)):
                return
            arguments["hwaccel"] = None  # One image is not worth creating a GPU decoder.

    def _read_response(self, arguments: dict[str, Any]) -> Generator[CameraFrame, None, bool]:
        """Connect once, and yield the frames. Returns whether the response was a single image."""
        self._is_connected, frame_count = False, 0
        with video_reader.open_container(self._source.address, **arguments) as container:
            self._is_connected, self._last_frame_time = True, time.monotonic()
            is_image = container.format.name in _SNAPSHOT_FORMATS
            # A stream's size is None or, before PyAV 18, a negative error number.
            is_file = self._source.address.startswith("http") and (container.size or 0) > 0
            if is_file and not is_image:
                raise SourceError(_NOT_LIVE)
            try:
                with closing(self._decode_frames(container)) as frames:
                    for frame_count, frame in enumerate(frames, 1):
                        if is_file and frame_count > 1:
                            raise SourceError(_NOT_LIVE)
                        self._last_frame_time = time.monotonic()
                        yield frame
            except OSError as error:
                # FFmpeg reports the end of a response without a Content-Length as an I/O error.
                if not (error.errno == errno.EIO and is_image and frame_count == 1):
                    raise
        return is_image and frame_count == 1

    def _get_open_arguments(self) -> dict[str, Any]:
        # By default, FFmpeg analyses a stream for five seconds before it returns the first frame.
        options, input_format = {"analyzeduration": "500000", "fpsprobesize": "0"}, None
        options["max_pixels"] = str(MAX_PIXELS)  # PyAV decodes a frame while it opens a stream.
        if self._source.kind == "device":
            if sys.platform != "linux":
                raise SourceError("webcams are read on Linux only")
            input_format = "v4l2"
        else:
            options |= self._connection.verifier.get_ffmpeg_options(self._source.address, self._timeout)
        if self._source.address.startswith("rtsp"):
            options |= {"rtsp_transport": self._connection.transport, "allowed_media_types": "video"}
        elif self._source.kind == "network":
            # No playlists: FFmpeg would fetch their parts without checking certificates.
            options["format_whitelist"] = f"mpjpeg,image2,{video_reader.FORMATS}"
        hwaccel = video_reader.get_nvdec_hwaccel() if self._gpu else None
        return {"format": input_format, "options": options, "timeout": self._timeout, "hwaccel": hwaccel}

    def _decode_frames(self, container: Any) -> Generator[CameraFrame, None, None]:
        import av

        if (stream := video_reader.find_video_stream(container)) is None:
            raise SourceError("the address gives no video")
        codec, aspect_ratio = stream.codec_context, get_pixel_aspect_ratio(stream)
        with closing(self._read_packets(container, stream)) as packets:
            if self._try_jetson and jetson.can_decode(codec):
                yield from self._decode_on_jetson(codec, packets, aspect_ratio)
                if self._try_jetson:
                    return
            # Frame threading would add one frame of latency for each thread.
            codec.thread_type = "SLICE"
            # With B-frames the decoder delays frames, and each must keep the time of its own packet.
            arrival_times: dict[int | None, float] = {}
            frame_time = 0.0
            for packet, arrival_time in packets:
                arrival_times[packet.pts] = arrival_time
                if len(arrival_times) > _MAX_REORDERED_FRAMES:
                    del arrival_times[next(iter(arrival_times))]
                with suppress(av.InvalidDataError):
                    for frame in video_reader.decode_packet(stream, packet):
                        if self._source.kind == "device":
                            frame.make_writable()  # Copies it out of memory that is unmapped on close.
                        frame_time = max(frame_time, arrival_times.pop(frame.pts, arrival_time))
                        if frame.is_corrupt:
                            self._on_skip()
                        else:
                            decoder = video_reader.get_decoder_name(codec, frame)
                            yield CameraFrame(frame, frame_time, decoder, aspect_ratio)

    def _decode_on_jetson(
        self, codec: Any, packets: Iterator[tuple[Any, float]], aspect_ratio: Fraction
    ) -> Iterator[CameraFrame]:
        """GStreamer gets the packets and not the address, so no password shows in the list of processes."""
        description = f"fdsrc do-timestamp=true ! {jetson.describe_decoder(codec, live=True)}"
        decoder, has_decoded = gstreamer.get_decoder_name(description), False
        if (first_packet := next(packets, None)) is None:
            return
        last_arrival_time = first_packet[1]

        def iterate_data() -> Iterator[bytes]:
            nonlocal last_arrival_time
            yield codec.extradata or b""
            for packet, last_arrival_time in chain([first_packet], packets):  # noqa: B007
                yield bytes(packet)

        try:
            with closing(
                gstreamer.decode_data(description, iterate_data(), self._timeout, self._stop_event)
            ) as frames:
                for frame in frames:
                    has_decoded = True
                    yield CameraFrame(frame, last_arrival_time, decoder, aspect_ratio)
        except gstreamer.PipelineError as error:
            if has_decoded:
                raise
            log.warning("%s: decoding on the CPU, because %s", self._source.name, error)
            self._try_jetson = False

    def _read_packets(self, container: Any, stream: Any) -> Generator[tuple[Any, float], None, None]:
        """Yield packets and their arrival times, starting at a key frame.

        A separate thread drains the connection, so that a backlog builds up in its queue, where it can be
        measured and dropped, and not in the network's buffers.
        """
        packet_queue: queue.SimpleQueue[tuple[Any, float] | None] = queue.SimpleQueue()
        done_event, clock = threading.Event(), ArrivalClock()
        has_clock = container.format.name not in _FORMATS_WITHOUT_CLOCK

        def receive_packets() -> None:
            try:
                previous_time = time.monotonic()
                for packet in video_reader.demux_packets(container, stream):
                    if done_event.is_set() or self._stop_event.is_set():
                        break
                    # When a read times out, FFmpeg first returns the frame that its parser held back.
                    if (receive_time := time.monotonic()) - previous_time >= self._timeout:
                        raise TimeoutError
                    packet_queue.put((packet, previous_time := receive_time))
            finally:
                packet_queue.put(None)

        receiver, is_decoding = run_in_background(receive_packets), False
        try:
            for packet, receive_time in iter(packet_queue.get, None):
                if receive_time - self._last_frame_time > DECODE_TIMEOUT:
                    raise SourceError("the camera sends video that cannot be decoded: is it encrypted?")
                ticks = packet.pts if packet.dts is None else packet.dts
                camera_time = float(ticks * packet.time_base) if has_clock and ticks is not None else None
                arrival_time = clock.estimate_arrival_time(receive_time, camera_time)
                backlog = time.monotonic() - receive_time
                can_resume = packet.is_keyframe and backlog < MAX_BACKLOG_SECONDS / 2
                is_decoding = backlog < MAX_BACKLOG_SECONDS if is_decoding else can_resume
                if is_decoding:
                    yield packet, arrival_time
                else:
                    self._on_skip()
        finally:
            done_event.set()
            wait([receiver])
        receiver.result()

    def _translate_error(self, error: Any) -> SourceError:
        import av

        if isinstance(error, av.error.HTTPUnauthorizedError | av.error.HTTPForbiddenError):
            return LoginError("the camera refused the login: wrong or missing user name or password")
        if isinstance(error, av.error.HTTPNotFoundError):
            return SourceError("the server has no stream at this path")
        if isinstance(error, av.ExitError | TimeoutError):
            if self._is_connected:
                return SourceError(f"the camera sent nothing for {self._timeout:g} s")
            return SourceError(f"cannot reach the camera: no answer in {self._timeout:g} s")
        if self._is_connected:
            return SourceError(f"the connection was lost: {error.strerror}")
        if self._source.kind == "device":
            return SourceError(f"cannot open the webcam {self._source.address}: {error.strerror}")
        if isinstance(error, av.InvalidDataError) or error.errno == errno.EINVAL:
            return SourceError("the address gives no video that can be read: expected RTSP, MJPEG or a JPEG")
        return SourceError(f"cannot reach the camera: {error.strerror}")
