"""The demo's parts, without a browser."""

import base64
import os
import shutil
import time
from contextlib import closing

import cv2
import numpy as np
import pytest
from PIL import Image

from rcnn_demo import analysis, cameras, markup, models
from rcnn_demo.models import DetectionSettings
from rcnn_demo.storage import IDLE_SECONDS, UNCLAIMED_SECONDS, Storage
from rcnn_demo.video_jobs import VideoJobs
from rcnn_runtime import Detector, RcnnError
from rcnn_runtime.streams.cameras import ConnectionOptions
from tests.runtime.streams.fixtures import MjpegServer, read_frame_number, wait_until, write_clip
from tests.support.oracle import make_scene


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a login"),
        ({"auth": "ada"}, "USER:PASSWORD"),
        ({"auth": "ada:"}, "neither empty"),
        ({"certificate": __file__}, "not a PEM file"),
        ({"cameras": ["door=missing.mp4"]}, "no such file"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, message):
    from rcnn_demo.server import serve_demo

    with pytest.raises(RcnnError, match=message):
        serve_demo(models=["never-reached.onnx"], port=0, **options)


def test_a_port_in_use_is_named(camera):
    from rcnn_demo.server import serve_demo

    with pytest.raises(RcnnError, match=rf"port {camera.server_port}: .* in use"):
        serve_demo(port=camera.server_port)


def test_every_model_is_offered_on_every_backend_under_its_own_label(tiny_checkpoint, tiny_onnx, tmp_path):
    paths = [tmp_path / run / "best.safetensors" for run in ("monday", "friday")]
    for path in paths:
        path.parent.mkdir()
        path.symlink_to(tiny_checkpoint)
    with models.open_detectors([str(path) for path in paths], ["onnxruntime", "torch"]) as detectors:
        assert [(label.split("/")[0], one.backend.name) for label, one in detectors.items()] == [
            (run, backend) for run in ("1. monday", "2. friday") for backend in ("onnxruntime", "torch")
        ]


def test_the_sample_model_has_its_label_also_when_it_is_named():
    with models.open_detectors(["sample"], ["onnxruntime"]) as detectors:
        assert list(detectors) == [f"{models.SAMPLE_LABEL} · onnxruntime"]


def test_the_limit_of_detections_is_reported_only_when_it_hides_some(tiny_onnx):
    with Detector(tiny_onnx, score=models.MIN_SCORE, max_detections=3) as detector:

        def render_report(score):
            settings = DetectionSettings.from_controls(
                {"tiny": detector}, "tiny", ["another model's class"], score
            )
            analysed = analysis.analyse_frame("<b>.png", make_scene(240, 160), settings, analysis.Stopwatch())
            return markup.render_frame_report(analysed, detector)

        assert "limit of 3" in render_report(0.05) and "limit of 3" not in render_report(1)
        assert "&lt;b&gt;.png" in render_report(1)
        for bad in (None, "0.5", float("nan"), 2):
            with pytest.raises(RcnnError, match="minimum score"):
                render_report(bad)


def test_proposals_are_drawn_where_they_are_and_the_best_on_top():
    boxes = np.float32([[200, 100, 1000, 300], [200, 100, 2000, 380]])
    drawn = analysis.draw_proposals(np.zeros((400, 3200, 3), np.uint8), boxes)
    assert drawn.shape == (200, 1600, 3)
    best, worse, shared, inside = (
        drawn[y, x].tolist() for x, y in [(500, 99), (1000, 99), (100, 99), (300, 99)]
    )
    assert shared == best != worse != inside == [0, 0, 0]
    assert not analysis.draw_proposals(np.zeros((9, 9, 3), np.uint8), boxes[:0]).any()


def test_a_webcam_frame_is_a_small_jpeg_or_nothing(detector, tmp_path):
    cv2.imwrite(str(tmp_path / "frame.jpg"), make_scene(64, 48))
    wide = base64.b64encode(cv2.imencode(".jpg", make_scene(1700, 16))[1]).decode()
    for sent in (None, str(tmp_path / "frame.jpg"), "data:image/jpeg;base64,AAAA", wide):
        with pytest.raises(RcnnError, match="webcam's frame"):
            analysis.analyse_webcam(sent, DetectionSettings(detector, 0.5, ()))


@pytest.mark.parametrize(("name", "done"), [("stated.mp4", 0), ("unstated.h264", 4)])
def test_a_video_over_the_limit_is_refused_and_leaves_nothing(detector, tmp_path, monkeypatch, name, done):
    monkeypatch.setattr(analysis, "MAX_VIDEO_FRAMES", 4)
    steps = []
    with pytest.raises(RcnnError, match="use rcnn detect"):
        steps.extend(
            analysis.analyse_video(
                write_clip(tmp_path / name, 6), DetectionSettings(detector, 0.5, ()), tmp_path / "out"
            )
        )
    assert (len(steps), list(tmp_path.glob("out/*"))) == (done, [])


def test_a_file_on_the_wrong_tab_is_sent_to_the_right_one(detector, tmp_path):
    settings, photo = DetectionSettings(detector, 0.5, ()), tmp_path / "photo.JPG"
    cv2.imwrite(str(photo), make_scene(64, 48))
    with pytest.raises(RcnnError, match="use the Image tab"):
        next(analysis.analyse_video(photo, settings, tmp_path))
    with pytest.raises(RcnnError, match="use the Video tab"):
        analysis.analyse_image(write_clip(tmp_path / "clip.mp4", 2), settings)
    first, second = (Image.fromarray(make_scene(64, 48, seed=seed)) for seed in (1, 2))
    first.save(gif := tmp_path / "moving.gif", save_all=True, append_images=[second], duration=100)
    assert len(list(analysis.analyse_video(gif, settings, tmp_path))) == 2
    assert analysis.analyse_image(gif, settings).annotated.shape == (48, 64, 3)


def test_an_uploaded_playlist_opens_nothing_that_it_names(detector, tmp_path):
    clip = write_clip(tmp_path / "private.ts", 4)
    with MjpegServer() as server:
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            hls.format(clip),
            hls.format(server.url("a.ts")),
            "ffconcat version 1.0\nfile private.ts\n",
        ):
            (tmp_path / "list.m3u8").write_text(text)
            with pytest.raises(RcnnError, match=r"list\.m3u8 is not"):
                next(
                    analysis.analyse_video(
                        tmp_path / "list.m3u8", DetectionSettings(detector, 0.5, ()), tmp_path
                    )
                )
        assert server.requests == 0


def test_a_video_can_be_dropped_after_its_session_has_ended(detector, tmp_path):
    clip, directory = write_clip(tmp_path / "clip.mp4", 120), tmp_path / "out"
    steps = analysis.analyse_video(clip, DetectionSettings(detector, 1, ()), directory)
    while not list(directory.glob("*.mp4")):
        next(steps)
    shutil.rmtree(directory)
    steps.close()
    assert not directory.exists()


def test_a_camera_is_shared_fresh_and_disconnected_when_idle(monkeypatch):
    with MjpegServer() as server:
        (source,) = cameras.resolve_cameras([server.url()])
        with closing(cameras.CameraFeed(source, ConnectionOptions())) as feed:

            def read_number():
                try:
                    return read_frame_number(feed.convert_frame(feed.wait_for_frame()))
                except RcnnError:
                    return None

            first = wait_until(read_number)
            wait_until(lambda: server.number > first + 30)
            assert read_number() > first + 5
            feed.close_if_idle()
            assert read_number() and server.clients == 1
            monkeypatch.setattr(cameras, "IDLE_SECONDS", 0)
            feed.close_if_idle()
            wait_until(lambda: server.clients == 0)
            wait_until(read_number)


def test_files_are_removed_when_replaced_or_expired(tmp_path, monkeypatch):
    storage, now = Storage(tmp_path), time.time()
    upload = storage.root / "content" / "photo.jpg"
    upload.parent.mkdir()
    upload.write_bytes(b"same for both")
    mine, yours = (storage.claim_upload(session_id, "image", upload) for session_id in ("../me", "you"))
    old, new = (storage.create_result_directory("you", "image") for _ in range(2))
    assert mine.resolve().is_relative_to(storage.root) and not old.exists()
    assert storage.is_upload(os.fspath(upload)) and not storage.is_upload(os.fspath(yours))

    def check_existence_after(seconds):
        monkeypatch.setattr(time, "time", lambda: now + seconds)
        storage.remove_expired_files()
        return [path.exists() for path in (upload, mine, yours, new)]

    storage.remove_session("../me")
    assert check_existence_after(0) == [True, False, True, True]
    assert check_existence_after(UNCLAIMED_SECONDS + 10) == [False, False, True, True]
    assert check_existence_after(IDLE_SECONDS + 10) == [False] * 4


def test_a_heartbeat_keeps_a_session_and_its_video_job_ends_with_it(detector, tmp_path, monkeypatch):
    (tmp_path / "storage").mkdir()
    storage, settings = Storage(tmp_path / "storage"), DetectionSettings(detector, 0.5, ())
    (tmp_path / "notes.mp4").write_text("not a video")
    with closing(VideoJobs(storage)) as jobs:
        jobs.start_job("me", tmp_path / "notes.mp4", settings)
        wait_until(lambda: not jobs.get_status("me").is_running)
        assert 'role="alert">notes.mp4 ' in jobs.get_status("me").view
        assert [storage.renew_session("me"), storage.renew_session("me")] == [True, False]

        for path in storage.root.rglob("*"):
            os.utime(path, (0, 0))
        storage.renew_session("me")
        storage.remove_expired_files(), jobs.remove_expired_jobs()
        assert jobs.get_status("me")
        monkeypatch.setattr("rcnn_demo.storage.IDLE_SECONDS", -10)
        storage.remove_expired_files(), jobs.remove_expired_jobs()
        assert jobs.get_status("me") is None and storage.renew_session("me")


@pytest.mark.parametrize(("width", "height"), [(4033, 301), (7000, 200)])
def test_a_large_image_is_shown_as_averaging_would_shrink_it(width, height):
    frame = cv2.resize(make_scene(240, 160), (width, height))
    shown = cv2.imdecode(
        np.frombuffer(base64.b64decode(analysis.encode_data_url(frame).split(",")[1]), np.uint8), 1
    )
    assert shown.shape[1] == analysis.MAX_PREVIEW_SIDE
    assert cv2.absdiff(shown, cv2.resize(frame, shown.shape[1::-1], interpolation=cv2.INTER_AREA)).mean() < 6
