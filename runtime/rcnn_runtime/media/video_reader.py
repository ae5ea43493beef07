"""Decodes video files to upright frames, as a player shows them. PyAV is imported on first use."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rcnn_runtime.errors import SourceError
from rcnn_runtime.log import log
from rcnn_runtime.media import gstreamer, jetson
from rcnn_runtime.media.conversion import FrameConverter, get_orientation, get_pixel_aspect_ratio
from rcnn_runtime.media.truncation import is_truncated
from rcnn_runtime.models.config import Size
from rcnn_runtime.pictures import MAX_PIXELS, check_size
from rcnn_runtime.system.formatting import format_count
from rcnn_runtime.system.redaction import escape_unprintable

_SUFFIXES = """.mp4 .m4v .mov .qt .f4v .3gp .3g2 .mkv .webm .avi .divx .ts .mts .m2ts .m2t .mpg .mpeg .vob
    .flv .wmv .asf .ogv .mxf .y4m .dav .dv .ivf .nut .h264 .264 .h265 .265 .hevc .mjpeg .mjpg"""
SUFFIXES = frozenset(_SUFFIXES.split())
# FFmpeg also reads playlists, which would let one file open others, and shows any text file as a video.
FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,yuv4mpegpipe,h264,hevc,mjpeg,jpeg_pipe,gif,ivf,dv,nut,dhav"
)
CORES_TO_MATCH_NVDEC = 8
"""With this many cores for each file, the CPU decodes it. One file can use only one of a GPU's decoders."""


class VideoInfo(NamedTuple):
    """A video's size, frame count and frames per second."""

    size: Size
    """Upright."""
    frames: int | None
    """As the header states or implies, so only for showing progress."""
    rate: float | None


class VideoProbe(NamedTuple):
    info: VideoInfo
    orientation: int
    """As in EXIF, 1 to 8."""
    pixel_aspect_ratio: Fraction
    """The width of an upright frame's pixel over its height."""


class DecodedFrame(NamedTuple):
    frame: Any
    time: float
    """Seconds into the file."""
    duration: float
    """Seconds for which the frame is shown, or 0 if the file does not say."""
    decoder: str


def read_video(path: str | os.PathLike[str]) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each upright (H, W, 3) BGR uint8 frame of `path`, with its timestamp in seconds."""
    video_info(path)
    for decoded in decode_to_bgr(Path(path)):
        yield decoded.frame, decoded.time


def video_info(path: str | os.PathLike[str]) -> VideoInfo:
    """Return a video's size, frame count and rate. Raises `SourceError` unless it is a complete video."""
    return probe_video(path).info


def probe_video(path: str | os.PathLike[str]) -> VideoProbe:
    """As `video_info`, with the geometry that is needed to convert and save the frames."""
    try:
        status = Path(path).stat()
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from error
    return _probe_file(Path(path), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _probe_file(path: Path, _version: tuple[int, ...]) -> VideoProbe:
    """Cached, because a run probes a file four times and each probe decodes three frames."""
    with _open_video(path) as (container, stream):
        codec = stream.codec_context
        if has_size := codec.width and codec.height:
            check_size(Size(codec.width, codec.height), path)
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        frame_count = stream.frames or round((container.duration or 0) / 1e6 * rate)
        if is_truncated(path, container, stream):
            raise SourceError(f"{path} is cut short. To use what is left: ffmpeg -i FILE -c copy mended.mkv")
        for frame in _decode_with_ffmpeg(path, container, stream, threads=1):
            height, width, _ = FrameConverter(frame, path)(frame).shape
            info = VideoInfo(Size(width, height), frame_count or None, rate or None)
            orientation = get_orientation(frame)
            return VideoProbe(info, orientation, get_pixel_aspect_ratio(stream, orientation))
    # FFmpeg reports no size for frames that exceed `max_pixels`.
    size_hint = "" if has_size else f", or over {MAX_PIXELS:,} pixels"
    raise SourceError(f"{path} is damaged{size_hint}: none of its frames can be decoded")


def decode_to_bgr(path: Path, *, threads: int = 0) -> Iterator[DecodedFrame]:
    """Yield each frame as an upright (H, W, 3) BGR uint8 array. With `threads=0`, FFmpeg chooses."""
    convert = None
    for decoded in decode_frames(path, threads=threads):
        convert = convert or FrameConverter(decoded.frame, path)
        yield decoded._replace(frame=convert(decoded.frame))


def decode_frames(
    path: Path, *, gpu: bool = False, core_count: int = 0, threads: int = 0
) -> Generator[DecodedFrame, None, None]:
    """Yield each frame as a PyAV `VideoFrame`.

    `gpu` selects a Jetson's decoder or NVDEC where they work. `core_count` is the number of cores that this
    file may use: enough of them replace NVDEC.
    """
    delivered_count = 0
    if gpu and jetson.is_available():
        with _open_video(path) as (container, stream):
            if jetson.can_decode_file(stream.codec_context):
                decoder = gstreamer.get_decoder_name(jetson.DECODER)
                try:
                    with closing(jetson.decode_file(stream, demux_packets(container, stream))) as frames:
                        for decoded in _add_timestamps(container, stream, frames, decoder):
                            _restore_colours(decoded.frame, stream.codec_context)
                            delivered_count += 1
                            yield decoded
                    return
                except SourceError as error:
                    log.warning("%s: decoding on the CPU, because %s", escape_unprintable(path), error)
    with _open_video(path, gpu=gpu and core_count < CORES_TO_MATCH_NVDEC) as (container, stream):
        frames = _decode_with_ffmpeg(path, container, stream, threads)
        yield from islice(_add_timestamps(container, stream, frames), delivered_count, None)


def _decode_with_ffmpeg(path: Path, container: Any, stream: Any, threads: int) -> Generator[Any, None, None]:
    import av

    stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads
    damaged_count, has_frames = 0, False
    for packet in chain(demux_packets(container, stream), [None]):
        try:
            frames = decode_packet(stream, packet)
        except av.FFmpegError:
            damaged_count += 1
            continue
        has_frames |= bool(frames)
        yield from frames
    if damaged_count and has_frames:
        damaged_frames = format_count(damaged_count, "damaged frame")
        log.warning("%s: %s could not be decoded", escape_unprintable(path), damaged_frames)


def _add_timestamps(
    container: Any, stream: Any, frames: Iterator[Any], decoder: str = ""
) -> Iterator[DecodedFrame]:
    interval, time_base = 1 / float(stream.guessed_rate or 25), float(stream.time_base)
    start, time = (container.start_time or 0) / 1e6, -interval
    end = ((stream.start_time or 0) + (stream.duration or math.inf)) * time_base - start
    for frame in frames:
        decoder = decoder or get_decoder_name(stream.codec_context, frame)
        # Raw H.264 and H.265 files have no timestamps.
        time = time + interval if frame.pts is None else frame.pts * time_base - start
        # MP4 stores durations in decoding order, so with B-frames the last frame may have another's.
        duration = min(frame.duration * time_base, end - time if end > time else math.inf)
        yield DecodedFrame(frame, max(round(time, 6), 0.0), duration, decoder)


def decode_packet(stream: Any, packet: Any) -> list[Any]:
    """Return the frames that `packet` completes. None flushes the decoder."""
    frames, codec = stream.decode(packet), stream.codec_context
    if codec.is_hwaccel:  # PyAV 17 copies only the pixels and the timestamp from the GPU.
        for frame in frames:
            _restore_colours(frame, codec)
    return frames


def _restore_colours(frame: Any, codec: Any) -> None:
    frame.colorspace, frame.color_range = codec.colorspace, codec.color_range
    frame.color_trc, frame.color_primaries = codec.color_trc, codec.color_primaries


def demux_packets(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the packets that hold data. An empty one repeats a frame, and PyAV's decoders refuse it."""
    for packet in container.demux(stream):
        if packet.size:
            yield packet
        elif not packet.buffer_ptr:
            # PyAV's end marker. Reading further may fail on a stream that starts in the middle of the file.
            return


def get_decoder_name(codec: Any, frame: Any) -> str:
    """Return the codec's name and whether NVDEC or the CPU decoded `frame`."""
    # FFmpeg falls back to the CPU silently, but only NVDEC gives these layouts.
    on_gpu = codec.is_hwaccel and frame.format.name.startswith(("nv", "p0"))
    return f"{codec.name} on {'NVDEC' if on_gpu else 'the CPU'}"


@cache
def get_nvdec_hwaccel() -> Any:
    """Return PyAV's setting for decoding on an NVIDIA GPU, or None where that cannot work."""
    import av
    from av.codec.hwaccel import HWAccel

    with suppress(av.FFmpegError, ValueError):
        if av.CodecContext.create("h264", "r", HWAccel("cuda")).is_hwaccel:
            return HWAccel("cuda")
    return None


def find_video_stream(container: Any) -> Any:
    """Return the first video stream other than cover art, limited to `MAX_PIXELS`, or None."""
    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & type(stream.disposition).attached_pic:
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            return stream
    return None


def open_container(file: Any, **arguments: Any) -> Any:
    """`av.open` for reading, which tolerates metadata that is not UTF-8."""
    import av

    if int(av.__version__.split(".")[0]) < 19:  # Python 3.10 has no later release than 17.
        arguments["metadata_errors"] = "replace"
    return av.open(file, **arguments)


@contextmanager
def _open_video(path: Path, *, gpu: bool = False) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        if not path.stat().st_size:
            raise SourceError(f"{path} is empty")
        options = {"format_whitelist": FORMATS, "max_pixels": str(MAX_PIXELS)}
        hwaccel = get_nvdec_hwaccel() if gpu else None
        with open_container(f"file:{path}", options=options, hwaccel=hwaccel) as container:
            if (stream := find_video_stream(container)) is None:
                raise SourceError(f"{path} holds no video that can be decoded")
            yield container, stream
    except (FileNotFoundError, PermissionError) as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from error
    except (av.FFmpegError, OSError) as error:
        reason = "is not a video, or is damaged or cut short"
        if path.suffix.lower() not in SUFFIXES:
            reason = "is not a known kind of image or video: expected JPEG, PNG, WebP, MP4, MKV or the like"
        raise SourceError(f"{path} {reason}") from error
