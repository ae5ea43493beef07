import shutil
import struct
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

from rcnn_runtime.errors import RcnnError, SourceError
from rcnn_runtime.streams import Stream, VideoWriter, read_video, resolve_sources, video_info
from rcnn_runtime.streams.sinks.result_sinks import ResultSinks
from tests.runtime.streams.fixtures import (
    FakeDetector,
    make_numbered_frame,
    read_frame_number,
    read_with_opencv,
    write_clip,
)

VARIABLE_TIMESTAMPS = [0, 0.02, 0.04, 0.5, 0.51, 1.7, 1.8]


def run_ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg on PATH")
    return subprocess.check_output(["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)])


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a:b 猫 %d.MP4", "libx264"),
        ("a.mov", "libx265"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("a.avi", "mpeg4"),
    ],
)
def test_every_frame_comes_with_its_time_and_colours(tmp_path, name, codec):
    frames, times = zip(*read_video(write_clip(tmp_path / name, 20, codec=codec)), strict=True)
    assert [read_frame_number(frame) for frame in frames] == list(range(20))
    assert frames[0][80, 80].tolist() == pytest.approx([30, 60, 200], abs=5)
    assert times[0] == 0 and (np.diff(times) > 0).all()
    if not name.endswith("h264"):
        assert times == pytest.approx(np.arange(20) / 30, abs=1e-3)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_phone_video_is_upright_as_ffmpeg_plays_it(tmp_path, degrees, mirror):
    path = tmp_path / "phone.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", width=160, height=96)
        stream.set_display_rotation(degrees, hflip=mirror)
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(make_numbered_frame(3), "bgr24")) + stream.encode()
        )
    size = (96, 160) if degrees % 180 else (160, 96)
    shown = np.frombuffer(run_ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "bgr24", "-"), np.uint8)
    [(frame, _)] = read_video(path)
    assert video_info(path).size == size == frame.shape[1::-1]
    assert np.abs(frame.ravel().astype(int) - shown).mean() < 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_variable_frame_rate_survives_reading_and_writing(tmp_path, suffix):
    with VideoWriter(tmp_path / f"out{suffix}") as writer:
        for frame, time in read_video(write_clip(tmp_path / f"in{suffix}", times=VARIABLE_TIMESTAMPS)):
            writer.write(frame, time)
    with av.open(writer.path) as container:
        assert [frame.time for frame in container.decode()] == pytest.approx(VARIABLE_TIMESTAMPS, abs=1e-3)
    assert [time for _, time in read_video(writer.path)] == pytest.approx(VARIABLE_TIMESTAMPS, abs=1e-3)


@pytest.mark.parametrize("live", [False, True])
def test_odd_sizes_are_saved_as_browsers_need(tmp_path, live):
    with VideoWriter(tmp_path / "out.mp4", live=live) as writer:
        for frame, time in read_video(write_clip(tmp_path / "in.mkv", 5, size=(161, 97))):
            assert frame.shape == (97, 161, 3) and frame.flags.c_contiguous
            writer.write(frame, time)
    with av.open(writer.path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 162, 98)
    assert [read_frame_number(frame) for frame in read_with_opencv(writer.path)] == list(range(5))
    content = writer.path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    shown = run_ffmpeg("-i", writer.path, "-frames", 1, "-f", "rawvideo", "-pix_fmt", "bgr24", "-")
    assert np.frombuffer(shown, np.uint8).reshape(98, 162, 3)[80, 80] == pytest.approx([30, 60, 200], abs=6)


def save_detections(source, output_path, **options):
    sources = resolve_sources(source)
    with ResultSinks(sources, save=output_path) as sinks:
        list(Stream(FakeDetector(), sources, sinks=[sinks], **options))
    return output_path


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(("degrees", "expected"), [(0, Fraction(16, 11)), (90, Fraction(11, 16))])
def test_a_saved_video_keeps_its_pixel_aspect_ratio(tmp_path, suffix, degrees, expected):
    with av.open(tmp_path / "in.mp4", "w") as container:
        stream = container.add_stream("libx264", width=160, height=96)
        stream.codec_context.sample_aspect_ratio = Fraction(16, 11)
        stream.set_display_rotation(degrees)
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(make_numbered_frame(3), "bgr24")) + stream.encode()
        )
    with av.open(save_detections(tmp_path / "in.mp4", tmp_path / f"out{suffix}")) as container:
        assert container.streams.video[0].sample_aspect_ratio == expected


def test_a_recording_keeps_its_cameras_pixel_aspect_ratio(rtsp, tmp_path):
    run_ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "testsrc=s=160x96:r=30:d=1,setsar=2",
        "-pix_fmt",
        "yuv420p",
        "-bf",
        0,
        "-g",
        5,
        tmp_path / "in.mp4",
    )
    rtsp.publish("open/a", tmp_path / "in.mp4")
    with av.open(save_detections(rtsp.url("open/a"), tmp_path / "out.mp4", max_frames=2)) as container:
        assert container.streams.video[0].sample_aspect_ratio == 2


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("durations", [[1, 4, 1, 14, 1], [1, 1, 1, 1, 17]])
def test_a_saved_video_keeps_its_duration(tmp_path, suffix, durations):
    with av.open(tmp_path / "in.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"tune": "zerolatency"}, width=160, height=96)
        for index, duration in enumerate(durations):
            frame = av.VideoFrame.from_ndarray(make_numbered_frame(index), "bgr24")
            frame.pts, frame.time_base = sum(durations[:index]), Fraction(1, 10)
            [packet] = stream.encode(frame)
            packet.duration = duration
            container.mux(packet)
    with av.open(save_detections(tmp_path / "in.mp4", tmp_path / f"out{suffix}")) as container:
        assert container.duration / 1e6 == pytest.approx(2.1, abs=0.01)


def test_a_gap_before_the_last_frame_is_not_its_duration(tmp_path):
    with VideoWriter(tmp_path / "out.mp4") as writer:
        for time in (0, 0.1, 5):
            writer.write(make_numbered_frame(0), time)
    with av.open(writer.path) as container:
        assert container.duration / 1e6 == pytest.approx(5.1, abs=0.01)


@pytest.mark.parametrize(
    ("transfer", "white", "grey", "red"),
    [(16, 0.58, 0.38, (0.5325, 0.3270, 0.2201)), (18, 0.75, 0.38, (0.6603, 0.2764, 0.1518))],
)
def test_hdr_is_tone_mapped(tmp_path, transfer, white, grey, red):
    """The signals are reference white (203 nits), a grey card (26 nits) and BT.709's red in BT.2020."""
    signals = np.array([[(0, 0, 0), (grey,) * 3, (white,) * 3, (1, 1, 1), red]])
    rgb = (signals * 0xFFFF).astype(np.uint16).repeat(32, 0).repeat(32, 1)
    with av.open(tmp_path / "hdr.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=160, height=32, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = 9, 9, transfer
        frame = av.VideoFrame.from_ndarray(rgb, "rgb48le")
        frame = frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
        container.mux(stream.encode(frame) + stream.encode())
    [(frame, _)] = read_video(tmp_path / "hdr.mp4")
    expected = [(0, 0, 0), (100,) * 3, (238,) * 3, (255,) * 3]
    assert frame[16, 16:128:32] == pytest.approx(np.array(expected), abs=4)
    assert frame[16, 144, :2].max() < 25 and frame[16, 144, 2] > 230


def test_thermal_video_is_scaled_as_images_are(tmp_path):
    with av.open(tmp_path / "thermal.mkv", "w") as container:
        stream = container.add_stream("ffv1", width=160, height=96, pix_fmt="gray16le")
        grey = make_numbered_frame(5)[..., 1]
        frame = av.VideoFrame.from_ndarray(grey.astype(np.uint16) * 4 + 7000, "gray16le")
        container.mux(stream.encode(frame) + stream.encode())
    assert (next(read_video(tmp_path / "thermal.mkv"))[0] == grey[..., None]).all()


def test_a_dahua_export_is_read(tmp_path):
    content = b""
    with av.open(write_clip(tmp_path / "raw.h264", 5)) as container:
        for index, data in enumerate(bytes(packet) for packet in container.demux() if packet.size):
            # The size in units of 8 pixels, then the codec and the frame rate.
            payload = bytes([0x80, 0, 20, 12, 0x81, 0, 8, 25]) + data
            length, kind, date = len(payload) + 32, 0xFC if index else 0xFD, 0x60443000
            content += b"DHAV" + struct.pack("<4I H 2B", kind, index, length, date, 40 * index, 8, 0)
            content += payload + b"dhav" + struct.pack("<I", length)
    (tmp_path / "raw.h264").unlink()
    (tmp_path / "channel1.dav").write_bytes(content)
    assert [read_frame_number(result.frame) for result in Stream(FakeDetector(), tmp_path)] == list(range(5))


def test_a_directory_reads_or_names_every_possible_video(tmp_path, clip, caplog):
    for name in ("a.mp4", "b.lrv", "c"):
        shutil.copy(clip, tmp_path / name)
    (tmp_path / "d.g64").write_bytes(bytes(range(256)))
    (tmp_path / "link").symlink_to(clip.parent)
    (tmp_path / "labels.unknown").write_text("0 0.5 0.5 0.1 0.1")
    np.save(tmp_path / "depth.npy", np.zeros(9))
    [source] = resolve_sources(tmp_path)
    assert [file.path.name for file in source.files] == ["a.mp4", "b.lrv", "c"]
    assert len(caplog.messages) == 2 and "link is a link" in caplog.text and "d.g64 is not" in caplog.text


def test_a_clock_that_jumps_back_loses_no_frame(tmp_path):
    with VideoWriter(tmp_path / "out.mp4") as writer:
        for number, time in enumerate([5, 5.1, 5.1, 0, 0.1]):
            writer.write(make_numbered_frame(number), time)
    assert [time for _, time in read_video(writer.path)] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def test_failure_leaves_the_old_file(tmp_path):
    with VideoWriter(path := tmp_path / "out.mp4") as writer:
        writer.write(make_numbered_frame(1), 0)
    old_content = path.read_bytes()
    with pytest.raises(KeyError), VideoWriter(path) as writer:
        writer.write(make_numbered_frame(0), 0)
        raise KeyError
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old_content]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_live_file_plays_up_to_its_last_second_while_it_is_open(tmp_path, suffix):
    with VideoWriter(tmp_path / f"out{suffix}", live=True) as writer:
        for number in range(50):
            writer.write(make_numbered_frame(number), number / 10)
        (truncated := tmp_path / f"torn{suffix}").write_bytes(writer.path.read_bytes()[:-7])
    numbers = [read_frame_number(frame) for frame, _ in read_video(truncated)]
    assert numbers[:35] == list(range(35)) and len(read_with_opencv(truncated)) >= 35


def test_a_live_writer_never_replaces_a_recording(tmp_path):
    late_writer = VideoWriter(path := tmp_path / "out.mp4", live=True)
    with VideoWriter(path, live=True) as writer:
        writer.write(make_numbered_frame(1), 0)
    with pytest.raises(RcnnError, match="will not overwrite the recording"):
        VideoWriter(path, live=True)
    with pytest.raises(RcnnError, match="will not overwrite the recording"), late_writer:
        late_writer.write(make_numbered_frame(2), 0)
    assert [read_frame_number(frame) for frame in read_with_opencv(path)] == [1]


def test_full_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # The device refuses it for another reason.
    (path := tmp_path / "out.mp4").symlink_to("/dev/full")
    with pytest.raises(RcnnError, match=r"out.mp4: No space left"), VideoWriter(path, live=True) as writer:
        for number in range(60):
            writer.write(make_numbered_frame(number), number / 30)


@pytest.mark.parametrize("kept", [0.05, 0.5, 0.99])
@pytest.mark.parametrize("name", ["a.mp4", "faststart.mp4", "a.mkv", "a.avi"])
def test_truncated_video_is_refused(tmp_path, name, kept):
    muxing = {"movflags": "faststart"} if name.startswith("fast") else {}
    noise = np.random.default_rng(0).integers(0, 256, (60, 48, 160, 3))
    path = write_clip(tmp_path / name, 60, scene=noise.__getitem__, **muxing)
    assert video_info(path).frames == 60
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(SourceError, match="cut short"):
        video_info(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_longer_sound_and_trimming_are_not_truncation(tmp_path, clip, suffix):
    path = tmp_path / f"a{suffix}"
    sound = ["-f", "lavfi", "-i", "sine=d=4", "-c:a", "aac"]
    run_ffmpeg("-ss", 8.2, "-i", clip, *sound, "-c:v", "copy", path)
    assert read_frame_number(list(read_video(path))[-1][0]) == 299


def test_a_meaningless_colour_tag_is_ignored_and_a_rare_one_named(tmp_path, clip):
    def read_tagged_frame(matrix):
        tag = f"h264_metadata=matrix_coefficients={matrix}"
        run_ffmpeg(
            "-i", clip, "-frames:v", 3, "-c", "copy", "-bsf:v", tag, path := tmp_path / f"{matrix}.mp4"
        )
        return next(read_video(path))[0]

    for matrix in (0, 3, 200):
        assert (read_tagged_frame(matrix) == next(read_video(clip))[0]).all()
    with pytest.raises(SourceError, match=r"8.mp4 has a rare colour matrix"):
        read_tagged_frame(8)


def test_files_that_are_not_videos(tmp_path, clip):
    shutil.copy(clip, tmp_path / "other.mp4")
    for content, message in [
        (b"", "is empty"),
        (b"hello\n" * 500, "not a video"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
    ]:
        (tmp_path / "a.mp4").write_bytes(content)
        with pytest.raises(SourceError, match=message):
            video_info(tmp_path / "a.mp4")
    run_ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", tmp_path / "sound.mp4")
    with pytest.raises(SourceError, match="no video"):
        video_info(tmp_path / "sound.mp4")


def test_a_repeated_frame_is_not_damage(tmp_path, capsys):
    """Theora marks one with an empty packet."""
    run_ffmpeg("-f", "lavfi", "-i", "color=red:s=64x64:r=10:d=3", "-c:v", "libtheora", tmp_path / "still.ogv")
    with av.open(tmp_path / "still.ogv") as container:
        sizes = [packet.size for packet in container.demux()]
    assert len(list(read_video(tmp_path / "still.ogv"))) == np.count_nonzero(sizes) < 30
    assert capsys.readouterr().err == ""


def test_a_replaced_file_is_probed_again(tmp_path):
    assert [video_info(write_clip(tmp_path / "a.mp4", count)).frames for count in (3, 5)] == [3, 5]


@pytest.mark.parametrize("live", [False, True])
def test_large_frames_keep_their_colours_and_order(tmp_path, live):
    with VideoWriter(tmp_path / "out.mp4", live=live) as writer:
        for number in range(2):
            writer.write(make_numbered_frame(number, 2240, 1152), number / 10)
    frames = read_with_opencv(writer.path)
    assert [read_frame_number(frame) for frame in frames] == [0, 1]
    assert next(read_video(writer.path))[0][-9, 9] == pytest.approx([30, 60, 200], abs=6)
