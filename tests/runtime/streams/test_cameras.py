import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import closing, contextmanager
from itertools import islice

import numpy as np
import pytest

from rcnn_runtime.errors import SourceError
from rcnn_runtime.media import gstreamer, jetson
from rcnn_runtime.media.conversion import FrameConverter
from rcnn_runtime.streams import Stream, cameras, resolve_sources
from rcnn_runtime.streams.arrival_clock import ArrivalClock
from tests.runtime.streams.fixtures import (
    PASSWORD,
    FakeDetector,
    find_free_port,
    read_frame_number,
    wait_until,
    write_clip,
)


def require_elements(*elements):
    if not all(map(gstreamer.has_element, elements)):
        pytest.skip(f"needs GStreamer with {', '.join(elements)}")


@pytest.mark.parametrize(("encoder", "codec"), [("libx264", "h264"), ("libx265", "hevc")])
def test_rtsp(rtsp, tmp_path, encoder, codec):
    rtsp.publish("locked/a", write_clip(tmp_path / "a.mp4", 300, codec=encoder))
    start = time.time()
    results = list(stream := Stream(FakeDetector(), {"door": rtsp.url("locked/a", PASSWORD)}, max_frames=10))
    assert len(results) == 10 and stream.statistics["door"].decoder == f"{codec} on the CPU"
    assert len({read_frame_number(result.frame) - result.index for result in results}) == 1
    assert all(start < result.timestamp < time.time() for result in results)


def test_a_slow_caller_gets_the_newest_frame_and_only_that_is_converted(mjpeg, monkeypatch):
    converted, convert = [], FrameConverter.__call__
    monkeypatch.setattr(
        FrameConverter, "__call__", lambda *arguments: converted.append(1) or convert(*arguments)
    )
    with Stream(FakeDetector(), {"a": mjpeg.url()}) as stream:
        first = next(stream)
        wait_until(lambda: stream.statistics["a"].dropped > first.index + 20)
        mjpeg.frozen.set()
        time.sleep(0.5)
        second = next(stream)
        assert read_frame_number(second.frame) == mjpeg.number
        assert second.age > 0.2 and second.index - first.index > 20
        statistics = stream.statistics["a"]
        assert (statistics.frames, statistics.dropped, len(converted)) == (2, second.index - 1, 2)
        mjpeg.frozen.clear()
    wait_until(lambda: not mjpeg.clients)


def test_a_decoder_that_falls_behind_skips_to_a_fresh_key_frame(rtsp, clip):
    rtsp.publish("open/a", clip)
    [source], skipped = resolve_sources(rtsp.url("open/a")), []
    camera = cameras.Camera(
        source, cameras.ConnectionOptions(), threading.Event(), on_skip=lambda: skipped.append(1)
    )
    frames = camera.read_frames()
    first = next(frames).frame
    time.sleep(cameras.MAX_BACKLOG_SECONDS + 0.2)
    before, after = (read_frame_number(FrameConverter(frame)(frame)) for frame in (first, next(frames).frame))
    frames.close()
    assert after % 15 == 0 and len(skipped) >= after - before - 1 > 15


def test_results_resume_after_the_server_is_killed(rtsp, clip):
    rtsp.publish("open/a", clip)
    with Stream(FakeDetector(), {"a": rtsp.url("open/a")}) as stream:
        next(stream)
        rtsp.kill()
        wait_until(lambda: "cannot reach" in stream.statistics["a"].error)
        rtsp.start()
        restarted = time.time()
        assert sum(result.timestamp < restarted for result in islice(stream, 5)) <= 1
        assert (stream.statistics["a"].reconnections, stream.statistics["a"].error) == (1, "")


def test_a_silent_camera_times_out_and_no_frame_is_invented(mjpeg):
    with Stream(FakeDetector(), {"a": mjpeg.url()}, timeout=0.5) as stream:
        numbers = [read_frame_number(next(stream).frame)]
        mjpeg.frozen.set()
        threading.Timer(1, mjpeg.frozen.clear).start()
        while not stream.statistics["a"].reconnections:
            numbers.append(read_frame_number(next(stream).frame))
        assert (np.diff(numbers) > 0).all()


@contextmanager
def stall_server(rtsp):
    """The server sends nothing, and its connections stay open."""
    rtsp.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        rtsp.process.send_signal(signal.SIGCONT)


def test_a_stalled_camera_fails_at_its_first_timeout_and_its_age_grows(rtsp, clip, monkeypatch):
    read_seconds, read_packets = [], cameras.video_reader.demux_packets

    def time_reads(*arguments):
        packets = read_packets(*arguments)
        while True:
            start = time.monotonic()
            try:
                packet = next(packets)
            finally:
                read_seconds.append(time.monotonic() - start)
            yield packet

    monkeypatch.setattr(cameras.video_reader, "demux_packets", time_reads)
    rtsp.publish("open/a", clip)
    with Stream(FakeDetector(), {"a": rtsp.url("open/a")}, timeout=1) as stream:
        next(stream)
        read_seconds.clear()
        with stall_server(rtsp):
            stalled_at = time.time()
            wait_until(lambda: stream.statistics["a"].error)
            assert sum(seconds >= 1 for seconds in read_seconds) == 1
            assert all(queued.timestamp < stalled_at + 0.9 for queued in stream._readers[0].queue)
            first_age = stream.statistics["a"].age
            time.sleep(0.05)
            assert 1 <= first_age < stream.statistics["a"].age


def test_frames_that_a_short_stall_delayed_are_dated_when_they_were_due(rtsp, clip):
    sent = rtsp.publish("open/a", clip)
    [source] = resolve_sources(rtsp.url("open/a"))
    camera = cameras.Camera(source, cameras.ConnectionOptions(timeout=20), threading.Event())
    with closing(camera.read_frames()) as frames:
        while time.monotonic() - sent[get_number(next(frames))] > 0.2:  # Those read while connecting.
            pass
        with stall_server(rtsp):
            time.sleep(0.9)
        resumed_at = time.monotonic()
        delayed = [frame for frame in islice(frames, 15) if sent[get_number(frame)] < resumed_at - 0.4]
    assert len(delayed) > 5 and all(frame.time < resumed_at for frame in delayed)


def get_number(frame):
    return read_frame_number(FrameConverter(frame.frame)(frame.frame))


@pytest.mark.parametrize(
    ("received", "camera_times", "expected"),
    [
        ([0, 0.1, 3, 3, 3], [5, 5.1, 5.2, 6, 8], [0, 0.1, 0.2, 1, 3]),  # A burst follows the stall.
        ([0, 3, 3.4, 3.8, 4.2], [0, 0.4, 0.8, 1.2, 1.6], [0, 0.4, 0.8, 1.2, 4.2]),  # The clock paused too.
        ([0, 2, 4], [0, 2, 4], [0, 2, 4]),
        ([0, 0.1, 3], [None] * 3, [0, 0.1, 3]),
        ([0, 0.1, 3], [9, 9.1, 0], [0, 0.1, 0.1]),
    ],
)
def test_arrival_clock(received, camera_times, expected):
    assert list(map(ArrivalClock().estimate_arrival_time, received, camera_times)) == pytest.approx(expected)


def test_age_grows_before_a_silent_camera_times_out(mjpeg):
    with Stream(FakeDetector(), {"a": mjpeg.url()}, timeout=60) as stream:
        result = next(stream)
        mjpeg.frozen.set()
        wait_until(lambda: stream.statistics["a"].age > result.age + 0.5)
        assert stream.statistics["a"].state == "running"
        mjpeg.frozen.clear()


@pytest.mark.parametrize("path", ["snapshot.jpg", "locked/snapshot.cgi?channel=1", "unsized/snapshot"])
def test_a_snapshot_url_is_polled_as_a_camera(mjpeg, path):
    started = time.monotonic()
    stream = Stream(FakeDetector(), {"a": mjpeg.url(path, PASSWORD)}, max_frames=3)
    results = list(stream)
    assert [read_frame_number(result.frame) for result in results] == [result.index + 1 for result in results]
    assert len(results) == 3 and results[0].live and not stream.statistics["a"].reconnections
    assert mjpeg.number <= 1 + (time.monotonic() - started) / cameras.SNAPSHOT_INTERVAL


def test_a_camera_whose_video_stops_decoding_is_reported(mjpeg, monkeypatch):
    monkeypatch.setattr(cameras, "DECODE_TIMEOUT", 0.5)
    with Stream(FakeDetector(), {"a": mjpeg.url()}) as stream:
        next(stream)
        mjpeg.jpegs = [b"\xff\xd8" + b"scrambled" * 50 + b"\xff\xd9"] * len(mjpeg.jpegs)
        wait_until(lambda: "cannot be decoded" in stream.statistics["a"].error, 10)


def test_a_dead_camera_does_not_block_the_round_robin(rtsp, clip):
    rtsp.publish("open/a", clip)
    sources = {"dead": f"rtsp://127.0.0.1:{find_free_port()}/"} | dict.fromkeys("abcdefg", rtsp.url("open/a"))
    with Stream(FakeDetector(0.02), sources) as stream:
        while not all(stream.statistics[name].frames for name in "abcdefg"):
            next(stream)
        counts = Counter(result.source for result in islice(stream, 70))
        assert set(counts) == set("abcdefg") and min(counts.values()) >= 0.8 * max(counts.values())
        assert "cannot reach" in stream.statistics["dead"].error


def test_a_dead_camera_is_skipped_when_the_other_sources_end(clip):
    stream = Stream(
        FakeDetector(), {"file": clip, "dead": f"rtsp://127.0.0.1:{find_free_port()}/"}, max_frames=5
    )
    assert len(list(stream)) == 5 and "cannot reach" in stream.failures["dead"]


def test_close_from_another_thread(mjpeg):
    stream = Stream(FakeDetector(), mjpeg.url("locked", PASSWORD))
    next(stream)
    mjpeg.frozen.set()
    threading.Timer(0.3, stream.close).start()
    list(stream)
    assert next(stream, None) is None


def test_each_fault_has_its_own_message_without_the_password(rtsp, mjpeg, clip):
    rtsp.publish("locked/a", clip)
    wrong_password = "hunter@2x"
    for address, message in [
        (rtsp.url("locked/a", wrong_password), "wrong or missing user name or password"),
        (mjpeg.url("locked", wrong_password), "wrong or missing user name or password"),
        (rtsp.url("locked/b", PASSWORD), "no stream at this path"),
        (
            f"rtsp://a:{wrong_password}@127.0.0.1:{find_free_port()}/",
            "cannot reach the camera: Connection refused",
        ),
        (mjpeg.url("clip.mjpeg"), "not a live stream"),
        (mjpeg.url("list.m3u8"), "no video that can be read"),
        ("/dev/video987", "cannot open the webcam /dev/video987: No such file"),
    ]:
        with pytest.raises(SourceError, match=message) as raised:
            next(Stream(FakeDetector(), address))
        error_text = "".join(traceback.format_exception(raised.value))
        assert not any(part in error_text for part in ("hunter", "s3cr"))


@pytest.mark.parametrize(
    ("width", "height", "more"),
    [
        (320, 240, ""),
        (322, 242, ""),
        (161, 97, ""),
        (1280, 720, ""),
        (1280, 720, ",format=I420,colorimetry=bt601"),
    ],
)
def test_pipeline(width, height, more):
    require_elements("videotestsrc", "matroskamux")
    source = 'videotestsrc num-buffers=4 pattern=solid-color foreground-color=0xffc83c1e name="a b"'
    pipeline = f"{source} ! video/x-raw, width={width}, height={height}{more} ! videoconvert ! appsink drop=1"
    *_, last = Stream(FakeDetector(), pipeline)
    assert (last.index, last.frame.shape) == (3, (height, width, 3))
    assert np.abs(last.frame.astype(int) - [30, 60, 200]).max() < 8


def test_pipeline_errors_are_explained_and_no_shell_runs(tmp_path):
    require_elements("videotestsrc")
    with pytest.raises(SourceError, match='no element "nosuchthing"'):
        next(Stream(FakeDetector(), "videotestsrc ! nosuchthing"))
    with pytest.raises(SourceError, match="the pipeline failed"):
        next(Stream(FakeDetector(), f"gst:videotestsrc ; touch {tmp_path}/ran"))
    assert not list(tmp_path.iterdir())
    with pytest.raises(SourceError, match="the pipeline failed") as raised:
        next(Stream(FakeDetector(), "gst:videotestsrc pattern=pwd=hunter2"))
    assert "hunter2" not in str(raised.value)


def test_a_live_pipeline_that_ends_without_an_error_is_started_again():
    require_elements("videotestsrc", "matroskamux")
    with Stream(FakeDetector(), {"a": "videotestsrc is-live=true ! identity eos-after=4"}) as stream:
        assert len(list(islice(stream, 5))) == 5 and stream.statistics["a"].reconnections


def test_closing_ends_the_pipeline_process():
    require_elements("videotestsrc", "matroskamux")
    process = pytest.importorskip("psutil").Process()
    before = set(process.children())
    with Stream(FakeDetector(), "gst:videotestsrc is-live=true") as stream:
        next(stream)
        assert set(process.children()) > before
    wait_until(lambda: set(process.children()) <= before)


@pytest.mark.parametrize(
    ("element", "decoder"), [("openh264dec", "GStreamer's openh264dec"), ("jpegdec", "h264 on the CPU")]
)
def test_jetson_route_with_another_element_instead_of_nvidias(rtsp, clip, monkeypatch, element, decoder):
    require_elements("h264parse", element)
    monkeypatch.setattr(jetson, "DECODER", element)
    monkeypatch.setattr(cameras.video_reader, "get_nvdec_hwaccel", lambda: None)
    rtsp.publish("locked/a", clip)
    process = pytest.importorskip("psutil").Process()
    others = set(process.children())  # The demo's tests start it with a password, and leave it running.
    with Stream(FakeDetector(on_gpu=True), {"a": rtsp.url("locked/a", PASSWORD)}) as stream:
        numbers = [read_frame_number(result.frame) for result in islice(stream, 10)]
        assert (np.diff(numbers) > 0).all() and stream.statistics["a"].decoder == decoder
        children = set(process.children()) - others
        assert not any("s3cr" in " ".join(child.cmdline()) for child in children)
