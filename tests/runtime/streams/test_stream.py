import subprocess
import sys
import threading

import cv2
import pytest

from rcnn_runtime.errors import BackendError, RcnnError
from rcnn_runtime.streams import Stream
from rcnn_runtime.streams.sources import resolve_sources, select_detector_mode
from tests.runtime.streams.fixtures import FakeDetector, make_numbered_frame, read_frame_number, wait_until


def list_reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("read ")]


@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_file_drops_nothing_and_results_carry_their_own_frame_and_time(clip, max_batch):
    detector = FakeDetector(0.002, max_batch)
    results = list(stream := Stream(detector, clip))
    for number, result in enumerate(results):
        assert number == result.index == read_frame_number(result.frame) == result.detections.class_id[0]
        assert result.timestamp == pytest.approx(number / 30, abs=1e-5)
    statistics = stream.statistics[str(clip)]
    assert (len(results), statistics.frames, statistics.dropped) == (300, 300, 0)
    assert max(detector.batches) == max_batch


def test_named_files_are_read_round_robin(clip):
    stream = Stream(FakeDetector(0.01), {"a": clip, "b": clip}, max_frames=40)
    order = [result.source for result in stream]
    assert order.count("a") == order.count("b") == 40
    assert set(order[:30]) == {"a", "b"}


def test_reading_ahead_is_bounded_and_ends_with_the_loop(clip, monkeypatch):
    from rcnn_runtime.media.conversion import FrameConverter

    stream, converted, convert = Stream(FakeDetector(0.2), clip), [], FrameConverter.__call__
    monkeypatch.setattr(
        FrameConverter, "__call__", lambda *arguments: converted.append(1) or convert(*arguments)
    )
    next(stream)
    assert 1 < len(converted) < 8 and list_reader_threads()
    del stream
    wait_until(lambda: not list_reader_threads())


def test_a_bad_image_is_skipped(tmp_path):
    for number in range(4):
        cv2.imwrite(str(tmp_path / f"{number}.png"), make_numbered_frame(number))
    (tmp_path / "1.png").write_text("no")
    (tmp_path / "1.HEIC").write_text("no")
    stream = Stream(FakeDetector(), tmp_path, max_frames=2)
    assert [read_frame_number(result.frame) for result in stream] == [0, 2]
    assert list(stream.failures) == [str(tmp_path / "1.HEIC"), str(tmp_path / "1.png")]
    assert (
        read_frame_number(
            next(Stream(FakeDetector(), (tmp_path / "3.png").rename(tmp_path / "upload"))).frame
        )
        == 3
    )


def test_the_class_filter(clip):
    assert next(Stream(FakeDetector(), clip, only=" dog")).detections.class_name.tolist() == ["Dog"]
    with pytest.raises(RcnnError, match="no class 'cats'; the nearest are 'cat'"):
        Stream(FakeDetector(), clip, only=["cats"])
    with pytest.raises(RcnnError, match="no class was named"):
        Stream(FakeDetector(), clip, only="")


def test_a_failing_model_ends_the_stream(clip):
    class Broken(FakeDetector):
        def __call__(self, frames):
            raise BackendError("the GPU fell off the bus")

    stream = Stream(Broken(), clip)
    with pytest.raises(BackendError):
        next(stream)
    wait_until(lambda: not list_reader_threads())
    assert list(stream) == []


def test_pyav_is_imported_only_for_video():
    code = "import sys, rcnn_runtime.streams.sinks.result_sinks; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_images_are_decoded_in_parallel_and_come_in_order_in_full_batches(tmp_path, monkeypatch):
    for number in range(24):
        cv2.imwrite(str(tmp_path / f"{number:02}.png"), make_numbered_frame(number, 160 + 16 * (number % 3)))
    second_is_read = threading.Event()

    def read_image(path):
        assert path.stem != "00" or second_is_read.wait(30)
        second_is_read.set()
        return cv2.imread(str(path))

    monkeypatch.setattr("rcnn_runtime.streams.readers.DECODER_THREADS", 2)
    monkeypatch.setattr("rcnn_runtime.streams.readers.read_image", read_image)
    detector = FakeDetector(0.05, 8)
    assert [read_frame_number(result.frame) for result in Stream(detector, tmp_path)] == list(range(24))
    assert max(detector.batches) == 8


def test_reading_ahead_is_bounded_in_bytes_too(clip, monkeypatch):
    monkeypatch.setattr("rcnn_runtime.streams.readers.QUEUED_BYTES", 2 * make_numbered_frame(0).nbytes)
    detector = FakeDetector(0.02, 8)
    assert len(list(Stream(detector, clip, max_frames=12))) == 12 and max(detector.batches) == 2


def test_only_a_camera_or_a_single_frame_selects_latency(clip, tmp_path):
    for name in "ab":
        cv2.imwrite(str(tmp_path / f"{name}.png"), make_numbered_frame(0))
    for sources, max_frames, mode in [
        (clip, None, "throughput"),
        (tmp_path, None, "throughput"),
        (tmp_path / "a.png", None, "latency"),
        (clip, 1, "latency"),
        ([clip, "gst:videotestsrc"], None, "latency"),
    ]:
        assert select_detector_mode(resolve_sources(sources), max_frames) == mode
