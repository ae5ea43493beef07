"""The Jetson's decoding route, with a software element in place of NVIDIA's."""

from types import SimpleNamespace

import numpy as np
import pytest

from rcnn_runtime.media import gstreamer, jetson, video_reader
from rcnn_runtime.streams import Stream
from tests.runtime.media.test_video import run_ffmpeg
from tests.runtime.streams.fixtures import FakeDetector
from tests.runtime.streams.test_cameras import require_elements


@pytest.fixture(scope="module")
def phone_clip(clip, tmp_path_factory):
    """With B-frames, BT.709 colours and a rotation, and trimmed by an edit list."""
    directory = tmp_path_factory.mktemp("phone")
    encoding = ["-frames:v", 40, "-r", "30000/1001", "-x264-params", "b-adapt=0:colormatrix=bt709"]
    run_ffmpeg("-i", clip, *encoding, directory / "whole.mp4")
    run_ffmpeg(
        "-ss",
        0.2,
        "-i",
        directory / "whole.mp4",
        "-c",
        "copy",
        "-metadata:s:v",
        "rotate=90",
        directory / "a.mp4",
    )
    return directory / "a.mp4"


@pytest.mark.parametrize(
    ("elements", "decoder"),
    [
        ("openh264dec", "GStreamer's openh264dec"),
        ("jpegdec", "h264 on the CPU"),
        ("openh264dec ! identity error-after=20", "h264 on the CPU"),
        ("openh264dec ! identity eos-after=20", "h264 on the CPU"),
        ("openh264dec ! identity drop-probability=0.5", "h264 on the CPU"),
    ],
)
def test_a_file_gives_the_cpus_frames_whether_or_not_the_decoder_fails(
    phone_clip, monkeypatch, elements, decoder
):
    require_elements("h264parse", "matroskademux", elements.split()[0])
    monkeypatch.setattr(jetson, "DECODER", elements)
    monkeypatch.setattr(video_reader, "get_nvdec_hwaccel", lambda: None)
    results = list(stream := Stream(FakeDetector(on_gpu=True), {"a": phone_clip}))
    assert stream.statistics["a"].decoder == decoder
    for result, expected in zip(results, video_reader.decode_to_bgr(phone_clip), strict=True):
        assert (result.timestamp, result.duration) == (expected.time, expected.duration)
        np.testing.assert_array_equal(result.frame, expected.frame)


@pytest.mark.parametrize(
    ("properties", "live", "has_b_frames", "expected"),
    [
        (
            ["disable-dpb", "enable-max-performance"],
            True,
            False,
            "enable-max-performance=true disable-dpb=true !",
        ),
        (["disable-dpb", "enable-max-performance"], True, True, "enable-max-performance=true !"),
        (["disable-dpb"], False, False, "!"),
        ([], True, False, "!"),
    ],
)
def test_latency_properties_are_set_where_they_exist_and_are_safe(
    monkeypatch, properties, live, has_b_frames, expected
):
    monkeypatch.setattr(gstreamer, "list_properties", {"nvv4l2decoder": properties}.get)
    description = jetson.describe_decoder(SimpleNamespace(name="hevc", has_b_frames=has_b_frames), live=live)
    assert description.startswith(f"h265parse ! nvv4l2decoder {expected} nvvidconv")


def test_an_elements_properties_are_listed():
    require_elements("identity")
    assert {"drop-probability", "signal-handoffs", "sync"} <= set(gstreamer.list_properties("identity"))
    assert gstreamer.list_properties("nosuchthing") == []
