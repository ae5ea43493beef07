"""Each command keeps the files that it did not write, and can be repeated."""

import json
import shutil
from pathlib import Path

import cv2
import pytest

from rcnn_cli.main import app
from rcnn_runtime import RcnnError, sample
from tests.runtime.streams.fixtures import make_numbered_frame, write_clip
from tests.train.data import writers


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(line):
    """In this process, which saves each case a start of Python."""
    assert not app(line.split(), standalone_mode=False)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "detect --json day1/a.jpg day2/a.jpg",
        "detect --json holiday.mp4",
        "detect --save holiday.mp4",
        "detect --save day1 day2",
        "detect 0 --json holiday.mp4",
        "detect day1 --model parts --json parts/rpn.onnx",
        "data set --json notes.json",
        "data set --sheet day1/a.jpg",
        "data set --json EMPTY_LABELS",
        "eval model.onnx set --classes classes.txt --json classes.txt",
        "eval parts set --json parts/rpn.onnx",
        "bench model.onnx --json notes.json",
        "doctor --json notes.json",
        "optimize model.onnx --data holiday.mp4 --out other.onnx",
        "optimize model.onnx --data holiday.mp4 --out model.onnx",
        "optimize model.onnx --data holiday.mp4 --out new.onnx --json notes.json",
        "build model.onnx --out other.engine",
        "export weights.pth --out other.onnx",
        "units weights.pth set --out day1/a.jpg",
    ],
)
def test_a_file_of_the_user_is_kept(line):
    if line.startswith("export"):
        pytest.importorskip("torch")
    for number, directory in enumerate(map(Path, ["day1", "day2"])):
        directory.mkdir()
        cv2.imwrite(str(directory / "a.jpg"), make_numbered_frame(number))
    if "holiday" in line:
        write_clip(Path("holiday.mp4"), 200 if line.startswith("optimize") else 2)
    writers.write_yolo(Path("set").resolve())
    (empty_labels := next(Path("set").rglob("labels/**/*.txt"))).write_text("")
    shutil.copyfile(sample.MODEL, "model.onnx")
    Path("parts").mkdir()
    for name in ["parts/backbone.onnx", "parts/rpn.onnx", "parts/roi_heads.onnx", "other.onnx"]:
        Path(name).write_text("mine")
    for name in ["notes.json", "classes.txt", "other.engine", "weights.pth"]:
        Path(name).write_text('{"version": 1}')
    expected_files = read_files()
    with pytest.raises(RcnnError, match="overwrite"):
        run_command(line.replace("EMPTY_LABELS", str(empty_labels)))
    assert read_files() == expected_files


@pytest.mark.parametrize(
    ("line", "write_data"),
    [
        ("detect set --model MODEL --save set/out --json set/boxes.jsonl", writers.write_voc),
        ("detect clips --model MODEL --save clips", writers.write_voc),
        ("detect clips --model MODEL --save clips/out.mp4", writers.write_voc),
        ("data set --json set/report.json --sheet IMAGES/sheet.png", writers.write_yolo),
        ("eval MODEL set --json set/report.json", writers.write_labelme),
    ],
)
def test_repeating_a_command_inside_its_input_replaces_its_outputs_and_keeps_their_mode(
    tiny_onnx, line, write_data
):
    write_data(Path("set").resolve())
    Path("clips").mkdir()
    write_clip(Path("clips/a.mkv"), 2)
    image_directory = next(path for path in read_files() if path.suffix in (".jpg", ".png")).parent
    line = line.replace("MODEL", f"{tiny_onnx} --backend onnxruntime").replace("IMAGES", str(image_directory))
    input_files = read_files()
    run_command(line)
    expected_files = read_files()
    inodes = {path: path.stat().st_ino for path in expected_files.keys() - input_files.keys()}
    assert inodes
    for path in inodes:
        path.chmod(0o640)
    run_command(line)
    assert read_files() == expected_files
    assert all(path.stat().st_mode & 0o777 == 0o640 for path in inodes)
    assert any(path.stat().st_ino != inode for path, inode in inodes.items())


def test_a_report_on_redirected_standard_output_keeps_what_is_there(tmp_path):
    with Path("log").open("a") as log_file:
        print("earlier", file=log_file, flush=True)
        run_command(f"data {writers.write_csv(tmp_path / 'set')} --json /dev/fd/{log_file.fileno()}")
    first_line, report = Path("log").read_text().split("\n", 1)
    assert first_line == "earlier" and json.loads(report)["boxes"] == 3
