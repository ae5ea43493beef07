"""`Stream` on an asynchronous backend that takes YUV frames."""

import dataclasses
import pickle
import threading
import time
import weakref
from itertools import islice
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from rcnn_runtime.media import jetson, video_reader
from rcnn_runtime.media.conversion import FrameConverter
from rcnn_runtime.media.yuv import YuvFrame
from rcnn_runtime.streams import Stream, read_video
from rcnn_runtime.system.background import map_in_background
from tests.runtime.streams.fixtures import (
    FakeDetector,
    make_numbered_frame,
    read_frame_number,
    wait_until,
    write_clip,
)


@pytest.fixture(autouse=True)
def decode_on_the_cpu(monkeypatch):
    monkeypatch.setattr(video_reader, "get_nvdec_hwaccel", lambda: None)
    monkeypatch.setattr(jetson, "is_available", lambda: False)


def convert_to_bgr(frame):
    """What the GPU's kernel computes, from the frame's buffer and stated colours alone."""
    if not isinstance(frame, YuvFrame):
        return frame
    height, width, _ = frame.shape
    luma, chroma = np.split(frame.data.astype(np.float32), [height * width])
    planes = chroma.reshape(-1, 2).T if frame.interleaved else chroma
    u, v = planes.reshape(2, height // 2, width // 2).repeat(2, 1).repeat(2, 2) - 128
    luma = luma.reshape(height, width)
    if not frame.full_range:
        luma, u, v = (luma - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    red_weight, blue_weight = frame.luma_weights
    red, blue = luma + 2 * (1 - red_weight) * v, luma + 2 * (1 - blue_weight) * u
    green = (luma - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
    return np.dstack([blue, green, red]).clip(0, 255).round().astype(np.uint8)


class AsyncDetector(FakeDetector):
    """Reads its frames only when it is waited for. Buffers are reused as soon as they are free."""

    def __init__(self, delay=0.0, max_batch=1, depth=3):
        super().__init__(delay, max_batch, on_gpu=True)
        self.announced_sizes, self.frame_types, self.free_buffers = [], set(), []
        self.in_flight_count = self.max_in_flight_count = self.buffer_count = 0
        self.allocating_threads = set()
        self.backend.pipeline_depth, self.backend.takes_yuv_frames = depth, True
        self.backend.expect_frame_size = self.announced_sizes.append
        self.backend.allocate_host_buffer = self.allocate_host_buffer

    def allocate_host_buffer(self, byte_count):
        self.allocating_threads.add(threading.current_thread())
        try:
            memory = self.free_buffers.pop()
        except IndexError:
            memory = bytearray(1 << 16)
            self.buffer_count += 1
        array = np.frombuffer(memory, np.uint8, byte_count)
        weakref.finalize(array, self.free_buffers.append, memory)
        return array

    def submit(self, frames):
        self.frame_types.update(map(type, frames))
        self.in_flight_count += 1
        self.max_in_flight_count = max(self.max_in_flight_count, self.in_flight_count)

        def wait():
            self.in_flight_count -= 1
            return self([convert_to_bgr(frame) for frame in frames])

        return wait


@pytest.mark.parametrize(("max_batch", "depth"), [(1, 2), (4, 3)])
def test_results_keep_their_order_and_frames_across_sources(clip, max_batch, depth):
    detector = AsyncDetector(0.003, max_batch, depth)
    results = list(Stream(detector, {"a": clip, "b": clip}, max_frames=100))
    for name in "ab":
        source_results = [result for result in results if result.source == name]
        assert [result.index for result in source_results] == list(range(100))
        for result in source_results:
            assert result.index == result.detections.class_id[0] == read_frame_number(result.frame)
    assert detector.max_in_flight_count == depth and detector.frame_types == {YuvFrame}
    assert threading.current_thread() not in detector.allocating_threads


def test_kept_results_hold_no_buffer_and_convert_only_on_access(clip, monkeypatch):
    expected = [frame for frame, _ in islice(read_video(clip), 3)]
    detector, conversions, convert = AsyncDetector(), [], FrameConverter.__call__
    stream = Stream(detector, clip)
    monkeypatch.setattr(
        FrameConverter, "__call__", lambda *arguments: conversions.append(1) or convert(*arguments)
    )
    results = list(stream)
    assert {(result.record()["width"], result.record()["height"]) for result in results} == {(160, 96)}
    assert "Result(" in repr(results[0]) and not conversions
    assert len(detector.free_buffers) == detector.buffer_count < 20
    assert results[0].frame is results[0].frame and len(conversions) == 1
    copies = results[0], pickle.loads(pickle.dumps(results[1])), dataclasses.replace(results[2], source="b")
    for copy, frame in zip(copies, expected, strict=True):
        np.testing.assert_array_equal(copy.frame, frame)


def test_processors_run_after_the_class_filter_and_before_the_sinks_without_converting(clip, monkeypatch):
    def shift_boxes(result):
        assert result.detections.class_name.tolist() == ["cat"]
        return result.with_detections(dataclasses.replace(result.detections, xyxy=result.detections.xyxy + 1))

    written = []
    sink = SimpleNamespace(write=lambda result, block: written.append(result))
    stream = Stream(AsyncDetector(), clip, only="cat", max_frames=3, processors=[shift_boxes], sinks=[sink])
    with monkeypatch.context() as patch:
        patch.setattr(FrameConverter, "__call__", lambda *_: pytest.fail("a frame was converted"))
        assert list(stream) == written
    assert [(read_frame_number(result.frame), result.detections.xyxy[0, 0]) for result in written] == [
        (index, 5) for index in range(3)
    ]


def test_closing_releases_the_frames_in_flight(clip):
    detector = AsyncDetector(0.02)
    with Stream(detector, clip) as stream:
        next(stream), next(stream)
    wait_until(lambda: len(detector.free_buffers) == detector.buffer_count)
    assert stream.statistics[str(clip)].state == "finished"


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "nv12"])
@pytest.mark.parametrize("color_range", [0, 1, 2])
@pytest.mark.parametrize("colorspace", [0, 1, 2, 5, 6, 9])
def test_a_yuv_frame_states_the_colours_of_the_host_conversion(pixel_format, color_range, colorspace):
    colours = np.uint8([[(30, 60, 200), (200, 40, 30)], [(20, 190, 40), (225, 225, 225)]])
    bgr = np.ascontiguousarray(colours.repeat(20, 0).repeat(25, 1))  # FFmpeg pads rows of 50 pixels.
    frame = av.VideoFrame.from_ndarray(bgr, "bgr24").reformat(format=pixel_format)
    frame.colorspace, frame.color_range = colorspace, color_range
    yuv_frame = FrameConverter(frame).copy_as_yuv(frame, lambda byte_count: np.empty(byte_count, np.uint8))
    difference = cv2.absdiff(convert_to_bgr(yuv_frame), yuv_frame.to_bgr())
    assert difference[10::20, 12::25].max() <= 3


def test_other_frames_stay_bgr_and_only_videos_announce_their_size(tmp_path):
    write_clip(tmp_path / "a.mp4", 3, size=(161, 97))
    cv2.imwrite(str(tmp_path / "b.png"), make_numbered_frame(0, 200))
    detector = AsyncDetector()
    assert len(list(Stream(detector, tmp_path))) == 4
    assert detector.frame_types == {np.ndarray} and detector.announced_sizes == [(161, 97)]


def test_rotated_and_hdr_frames_are_left_to_the_host():
    frame = av.VideoFrame(16, 16, "yuv420p")
    allocate = AsyncDetector().allocate_host_buffer
    assert FrameConverter(frame).copy_as_yuv(frame, allocate)
    assert FrameConverter(frame, orientation=3).copy_as_yuv(frame, allocate) is None
    frame.color_trc = 18
    assert FrameConverter(frame).copy_as_yuv(frame, allocate) is None


def test_a_decoding_error_follows_the_frames_before_it():
    def generate_values():
        yield from range(5)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(map_in_background(str, generate_values(), 2))
    assert results == list("01234")


@pytest.mark.parametrize(("core_count", "source_count", "expected"), [(4, 1, 1), (16, 1, 0), (16, 4, 4)])
def test_nvdec_is_for_files_that_have_few_cores(clip, monkeypatch, core_count, source_count, expected):
    requests = []
    monkeypatch.setattr(video_reader, "get_nvdec_hwaccel", lambda: requests.append(1))
    monkeypatch.setattr("rcnn_runtime.streams.stream.CORE_COUNT", core_count)
    list(Stream(AsyncDetector(), dict.fromkeys(range(source_count), clip), max_frames=1))
    assert len(requests) == expected


def test_a_change_of_size_is_announced(tmp_path):
    parts = [write_clip(tmp_path / f"{width}.h264", 5, size=(width, 96)) for width in (160, 192)]
    (tmp_path / "both.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    detector = AsyncDetector(max_batch=4)
    widths = [result.size.width for result in Stream(detector, tmp_path / "both.h264")]
    assert widths == [160] * 5 + [192] * 5 and detector.announced_sizes == [(160, 96), (192, 96)]


def test_a_result_does_not_wait_for_a_further_frame(tmp_path, monkeypatch):
    for name in "01":
        cv2.imwrite(str(tmp_path / f"{name}.png"), make_numbered_frame(int(name)))
    first_is_delivered = threading.Event()

    def read_image(path):
        assert path.stem == "0" or first_is_delivered.wait(20)
        return cv2.imread(str(path))

    monkeypatch.setattr("rcnn_runtime.streams.readers.read_image", read_image)
    stream = Stream(AsyncDetector(), tmp_path)
    assert next(stream).detections.class_id[0] == 0
    first_is_delivered.set()
    assert next(stream).detections.class_id[0] == 1


def test_a_source_is_running_while_its_last_frame_is_in_flight(tmp_path):
    cv2.imwrite(str(path := tmp_path / "a.png"), make_numbered_frame(0))
    states = []

    class ObservingDetector(FakeDetector):
        def __call__(self, frames):
            wait_until(lambda: not any(str(path) in thread.name for thread in threading.enumerate()))
            states.append(stream.statistics[str(path)].state)
            return super().__call__(frames)

    stream = Stream(ObservingDetector(), path)
    assert len(list(stream)) == 1
    assert (states, stream.statistics[str(path)].state) == (["running"], "finished")


def test_a_dead_camera_does_not_end_the_stream_before_the_frames_in_flight(clip, mjpeg):
    stream = Stream(AsyncDetector(0.01), {"file": clip, "dead": mjpeg.url("locked")}, max_frames=30)
    assert len(list(stream)) == 30


def wait_for_frames_after(stream, unix_time):
    queues = [reader.queue for reader in stream._readers]
    wait_until(lambda: all(any(frame.timestamp > unix_time for frame in queue.copy()) for queue in queues))


def test_a_slow_caller_gets_fresh_frames_from_every_camera(mjpeg):
    detector = AsyncDetector(0.05, max_batch=2)
    with Stream(detector, {name: mjpeg.url() for name in "abc"}) as stream:
        while not all(source.frames > 1 for source in stream.statistics.values()):
            next(stream)
        assert detector.max_in_flight_count > 1 and detector.frame_types == {YuvFrame}
        names = set()
        for _ in range(3):
            paused_at = time.time()
            time.sleep(0.1)
            wait_for_frames_after(stream, paused_at)
            result = next(stream)
            assert result.timestamp > paused_at
            names.add(result.source)
    assert names == set("abc") and len(detector.announced_sizes) == 3
