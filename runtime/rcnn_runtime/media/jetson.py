"""A Jetson's hardware decoder, which PyAV's wheel cannot use. FFmpeg demuxes, and GStreamer decodes."""

import heapq
import io
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

from rcnn_runtime.errors import SourceError
from rcnn_runtime.media import gstreamer

DECODER = "nvv4l2decoder ! nvvidconv ! video/x-raw,format=I420"
_PARSERS = {"h264": "h264parse", "hevc": "h265parse"}
_FILE_TIMEOUT = 15.0
_MILLISECOND = Fraction(1, 1000)


def is_available() -> bool:
    """Return whether GStreamer has the Jetson's decoder."""
    return gstreamer.has_element(DECODER.split()[0])


def can_decode(codec: Any) -> bool:
    """Return whether the hardware decoder is available and supports the PyAV `codec` context."""
    return codec.name in _PARSERS and is_available()


def can_decode_file(codec: Any) -> bool:
    """Only 8-bit limited-range 4:2:0 frames whose rows GStreamer does not pad come back unchanged."""
    is_padded = codec.width % 8 or codec.height % 2
    return codec.pix_fmt == "yuv420p" and codec.color_range != 2 and not is_padded and can_decode(codec)


def describe_decoder(codec: Any, *, live: bool) -> str:
    """Return the pipeline's parser and decoder, with the latency settings that this platform supports."""
    element, *rest = DECODER.split()
    settings = ["enable-max-performance"]
    if live and not codec.has_b_frames:  # Without its picture buffer, the decoder cannot reorder frames.
        settings.append("disable-dpb")
    supported = [f"{name}=true" for name in settings if name in gstreamer.list_properties(element)]
    return " ".join([_PARSERS[codec.name], "!", element, *supported, *rest])


def decode_file(stream: Any, packets: Iterator[Any]) -> Generator[Any, None, None]:
    """Yield the PyAV frames of `stream`'s `packets`, with their original `pts` and `duration`.

    Raises `SourceError` as soon as the decoder fails, or omits or reorders a frame.
    """
    # A heap of each packet's milliseconds in the pipeline, pts, duration, and whether it is trimmed away.
    pending: list[tuple[int, int, int, bool]] = []
    description = f"fdsrc ! matroskademux ! {describe_decoder(stream.codec_context, live=False)}"
    lock, time_base = threading.Lock(), Fraction(stream.time_base.numerator, stream.time_base.denominator)

    def retime_packets() -> Iterator[Any]:
        origin = None
        for packet in packets:
            origin = packet.pts if origin is None else origin
            if packet.pts is None or packet.pts < origin:
                raise SourceError("the video's timestamps are missing or precede its first frame's")
            milliseconds = round((packet.pts - origin) * time_base / _MILLISECOND)
            with lock:
                heapq.heappush(pending, (milliseconds, packet.pts, packet.duration or 0, packet.is_discard))
            # Matroska stores no dts, but its muxer requires one that never decreases or exceeds pts.
            packet.time_base, packet.pts, packet.dts, packet.duration = _MILLISECOND, milliseconds, 0, 0
            yield packet

    data = _mux_as_matroska(stream, retime_packets())
    with closing(gstreamer.decode_data(description, data, _FILE_TIMEOUT, threading.Event())) as frames:
        for frame in frames:
            with lock:
                if not pending or pending[0][0] != round(frame.time * 1000):
                    raise SourceError("the hardware decoder omitted or reordered a frame")
                _, frame.pts, frame.duration, is_trimmed = heapq.heappop(pending)
            if not is_trimmed:
                yield frame
    if pending:
        raise SourceError("the hardware decoder omitted the last frames")


def _mux_as_matroska(stream: Any, packets: Iterator[Any]) -> Iterator[bytes]:
    """Unlike a raw stream, a container carries each frame's time through the decoder."""
    import av

    buffer = io.BytesIO()

    def drain_buffer() -> bytes:
        data = buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()
        return data

    try:
        # Without `seek`, the muxer writes a stream and never returns to an earlier position.
        with av.open(SimpleNamespace(write=buffer.write), "w", "matroska") as output:
            output_stream = output.add_stream_from_template(stream)
            for packet in packets:
                packet.stream = output_stream
                output.mux(packet)
                yield drain_buffer()
    except av.FFmpegError as error:
        raise SourceError(f"the video cannot be passed to GStreamer: {error.strerror}") from error
    yield drain_buffer()
