import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from rcnn_cli.console.stream_progress import format_statistics, render_panel
from rcnn_runtime import Detector, sample
from rcnn_runtime.pictures import picture_size
from rcnn_runtime.streams import Statistics, read_video
from tests.runtime.streams.fixtures import (
    PASSWORD,
    MjpegServer,
    find_free_port,
    read_frame_number,
    read_with_opencv,
    wait_until,
    write_clip,
)
from tests.support.images import write_heic, write_image_variants

DOCS = Path(__file__).resolve().parents[2] / "docs"
CLUTTERED_IMAGE = np.kron(np.random.default_rng(0).integers(0, 256, (12, 20, 3)), np.ones((8, 8, 1))).astype(
    np.uint8
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tiny_onnx):
    return ["--model", str(tiny_onnx), "--backend", "onnxruntime", "--score", "0.1"]


@contextmanager
def start_detect(*arguments, **options):
    command = [sys.executable, "-m", "rcnn_cli", "detect", *arguments]
    with subprocess.Popen(
        command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def parse_records(text):
    return [json.loads(row) for row in text.splitlines()]


def test_directory_with_a_bad_image(rcnn, model, tiny_onnx):
    Path("in").mkdir()
    cv2.imwrite("in/a 猫 [b].PNG", CLUTTERED_IMAGE)
    Path("in/bad.jpg").write_bytes(cv2.imencode(".jpg", CLUTTERED_IMAGE)[1].tobytes()[:900])
    process = rcnn("detect", "in", *model, "--save", "out", "--json", "-")
    assert process.returncode == 1 and "skipped: in/bad.jpg is damaged" in process.stderr
    with Detector(tiny_onnx, backend="onnxruntime", score=0.1) as detector:
        detections = detector(CLUTTERED_IMAGE)
    [record] = parse_records(process.stdout)
    reported = record.pop("detections")
    assert record == {"source": "in/a 猫 [b].PNG", "frame": 0, "time": 0, "width": 160, "height": 96}
    assert len(detections) and np.allclose([row["box"] for row in reported], detections.xyxy, atol=0.01)
    assert [row["label"] for row in reported] == detections.class_name.tolist()
    assert os.listdir("out") == ["a 猫 [b].PNG"]  # noqa: PTH208
    assert (cv2.imread("out/a 猫 [b].PNG") == detections.draw(CLUTTERED_IMAGE)).all()
    summary_line, name = process.stderr.splitlines()[-1], detections.class_name[0]
    assert "fps" in summary_line and detector.description in summary_line
    assert f"{name} {(detections.class_name == name).sum()}" in summary_line


def test_image_formats_give_the_plain_result(rcnn, model, tiny_onnx, tmp_path):
    variants = write_image_variants(tmp_path, CLUTTERED_IMAGE)
    for path in (tmp_path / "IMG_1.HEIC", tmp_path / "IMG_2"):
        variants[write_heic(path, Image.fromarray(CLUTTERED_IMAGE[..., ::-1]))] = CLUTTERED_IMAGE
    process = rcnn("detect", tmp_path, tmp_path / "IMG_2", *model, "--save", "out", "--json", "-")
    assert process.returncode == 0, process.stderr
    reported = {Path(record["source"]): record["detections"] for record in parse_records(process.stdout)}
    assert reported.keys() == variants.keys()
    with Detector(tiny_onnx, backend="onnxruntime", score=0.1) as detector:
        for path, plain in variants.items():
            detections = detector(plain)
            assert len(detections) and np.array_equal(detector(path).xyxy, detections.xyxy)
            assert np.allclose([row["box"] for row in reported[path]], detections.xyxy, atol=0.01)
            saved_name = f"{path.name}.jpg" if path.name.startswith("IMG") else path.name
            assert picture_size(Path("out", saved_name)) == (160, 96)


def test_video_in_a_terminal(model):
    write_clip("in.mkv", times=(times := [0, 0.1, 0.15, 0.9, 1, 1.5]), size=(161, 97))
    screen, terminal = pty.openpty()
    arguments = ["in.mkv", *model, "--save", "out.mp4", "--json", "out.jsonl", "--max-frames", "5"]
    with start_detect(*arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), os.fdopen(screen, "rb") as output:
            while chunk := output.read1():
                shown += chunk
        assert process.wait() == 0 and b"5/5" in shown
    assert [record["time"] for record in parse_records(Path("out.jsonl").read_text())] == times[:5]
    assert [time for _, time in read_video("out.mp4")] == pytest.approx(times[:5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg"], "missing.jpg: no such file"),
        (["empty.mp4"], "empty.mp4 is empty"),
        (["notes.txt"], "notes.txt is not a known kind of image or video"),
        (["a.png", "--save", "a.png"], "would overwrite the input"),
    ],
)
def test_errors_are_reported_before_the_model_loads(run_in_process, arguments, message):
    (
        Path("empty.mp4").touch(),
        Path("notes.txt").write_text("hello\n" * 99),
        cv2.imwrite("a.png", CLUTTERED_IMAGE),
    )
    status, _, stderr = run_in_process("detect", *arguments, "--model", "absent.onnx", "--json", "out.jsonl")
    assert status == 1 and message in stderr and len(stderr.splitlines()) == 1
    assert len(list(Path().iterdir())) == 3


def test_a_disk_that_fills_leaves_nothing_behind(rcnn, model):
    write_clip("in.mp4", 10, scene=lambda number: np.roll(CLUTTERED_IMAGE[:48], number * 777))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    process = rcnn("detect", "in.mp4", *model, "--save", "out.mp4", preexec_fn=limit_file_size)
    assert process.returncode == 1 and "cannot write out.mp4: File too large" in process.stderr
    assert list(Path().iterdir()) == [Path("in.mp4")]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stopping_a_file_leaves_a_video_that_plays(model, stop):
    write_clip("in.mp4", 1000)
    options = {"bufsize": 0, "preexec_fn": lambda: signal.signal(stop, signal.SIG_DFL)}
    with start_detect("in.mp4", *model, "--save", "out.mp4", "--json", "-", **options) as process:
        first = process.stdout.readline()
        process.send_signal(stop)
        count = len(parse_records(first + process.communicate()[0]))
    assert process.returncode == 128 + stop
    assert len(read_with_opencv("out.mp4")) == count < 1000
    assert sorted(Path().iterdir()) == [Path("in.mp4"), Path("out.mp4")]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_camera_recording_survives(model, stop):
    with MjpegServer() as camera:
        Path("cameras.txt").write_text(f"door=env:DOOR\nrtsp://a:{PASSWORD}@127.0.0.1:{find_free_port()}/\n")
        arguments = ["--sources", "cameras.txt", *model, "--score", "1", "--save", "out", "--json", "a.jsonl"]
        with start_detect(*arguments, env=os.environ | {"DOOR": camera.url("locked", PASSWORD)}) as process:
            wait_until(lambda: any(len(read_with_opencv(path)) > 5 for path in Path().glob("out/*.mp4")))
            process.send_signal(stop)
            stderr = process.communicate()[1].decode()
    [recording], lines = Path("out").iterdir(), parse_records(Path("a.jsonl").read_text())
    numbers = [read_frame_number(frame) for frame in read_with_opencv(recording)]
    assert len(numbers) > 5 and (np.diff(numbers) > 0).all()
    assert {record["source"] for record in lines} == {"door"} and recording.name.startswith("door-")
    assert "cannot reach the camera" in stderr and "mjpeg on the CPU" in stderr and "s3cr" not in stderr
    if stop == signal.SIGTERM:
        assert process.returncode == 0 and (len(numbers) == len(lines) or "left out" in stderr)


def test_a_closed_pipe_ends_it_quietly(model):
    write_clip("in.mp4", 1000)
    with start_detect("in.mp4", *model, "--json", "-") as process:
        process.stdout.close()
        assert b"rror" not in process.stderr.read() and process.wait() == 141


def test_no_arguments_run_the_sample_and_overwrite_nothing(rcnn):
    shutil.copy(sample.CLIP, "rcnn-sample.mp4")
    process = rcnn("detect", "--max-frames", 3)
    assert process.returncode == 0 and "Saved rcnn-sample-2.mp4" in process.stderr
    assert "person" in process.stderr.splitlines()[-1] and len(read_with_opencv("rcnn-sample-2.mp4")) == 3
    assert Path("rcnn-sample.mp4").read_bytes() == sample.CLIP.read_bytes()


def test_the_python_example_of_the_manual(monkeypatch, tiny_onnx):
    monkeypatch.setattr(sample, "MODEL", tiny_onnx)
    monkeypatch.setattr(sample, "CLIP", write_clip(Path("in.mp4"), 8))
    [example] = re.findall(r"```python\n(.*?)```", (DOCS / "detect.md").read_text(), re.DOTALL)
    exec(example, {})
    assert len(read_with_opencv("boxes.mp4")) == 5


def test_panel_and_log_line_show_the_figures_and_names_stay_text():
    source = Statistics("[red]a\x1b[2J", True, "running", "h264 on NVDEC", 120, 45, 2, 14.96, 0.083)
    dead = Statistics("yard", True, "reconnecting", error="no [b]answer")
    with (console := Console(width=100)).capture() as captured:
        console.print(render_panel({source.name: source, dead.name: dead}))
    assert captured.get().endswith("yard: no [b]answer\n\n")
    row = r"[red]a\x1b[2J running 15.0 83 45 2 h264 on NVDEC"
    assert row in " ".join(captured.get().split())
    assert (
        format_statistics(source)
        == r"[red]a\x1b[2J: running, 120 frames, 15.0 fps, age 83 ms, 45 dropped, 2 reconnections"
    )
