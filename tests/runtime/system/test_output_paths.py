import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from rcnn_export.destination import check_destination, write_model
from rcnn_runtime import pictures, sample
from rcnn_runtime.backends.tensorrt.engine_file import ENGINE, HEADER_MEMBER, PLAN_MEMBER
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.media.image_writer import save_image
from rcnn_runtime.media.video_writer import FORMATS
from rcnn_runtime.models.metadata import PARTS
from rcnn_runtime.streams import VideoWriter
from rcnn_runtime.system.output_kinds import ANNOTATED_MEDIA, DETECTION_LOG, IMAGE_GRID, RECORDING
from rcnn_runtime.system.output_paths import check_outputs, write_output
from tests.runtime.streams.fixtures import (
    make_numbered_frame,
    read_frame_number,
    read_with_opencv,
    write_clip,
)

REFUSAL = "will not overwrite"
NOISE = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
"""Large enough in every format that a marker in the middle of the file would be missed."""
RECORD = json.dumps({"source": 'a "b".mp4', "frame": 0, "time": 0.0, "detections": []}) + "\n"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_video(path, number, **options):
    with VideoWriter(path, **options) as writer:
        writer.write(make_numbered_frame(number), 0)


@pytest.mark.parametrize("suffix", sorted(pictures.WRITABLE_SUFFIXES & Image.registered_extensions().keys()))
def test_an_image_replaces_only_an_image_of_its_kind(suffix):
    path, photo_path = Path(f"a{suffix}"), Path(f"photo{suffix}")
    save_image(NOISE, path, ANNOTATED_MEDIA)
    save_image(make_numbered_frame(5), path, ANNOTATED_MEDIA)
    assert read_frame_number(pictures.read_image(path)) == 5
    Image.fromarray(make_numbered_frame(1)).save(photo_path)
    for other_path in (path, photo_path):
        content = other_path.read_bytes()
        with pytest.raises(RcnnError, match=REFUSAL):
            save_image(make_numbered_frame(2), other_path, IMAGE_GRID)
        assert other_path.read_bytes() == content


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_video_writer_replaces_only_its_own_video(suffix, live):
    path, holiday_path = Path(f"a{suffix}"), write_clip(Path(f"holiday{suffix}"), 3)
    with VideoWriter(path, live=live) as writer:
        for index in range(3):
            writer.write(np.roll(NOISE, index), index)
    assert RECORDING.matches(path) == live
    if live:
        with pytest.raises(RcnnError, match="will not overwrite the recording"):
            write_video(path, 2, live=live)
        assert len(read_with_opencv(path)) == 3
    else:
        write_video(path, 2, live=live)
        assert [read_frame_number(frame) for frame in read_with_opencv(path)] == [2]
    with pytest.raises(RcnnError, match=REFUSAL):
        write_video(holiday_path, 2, live=live)
    assert len(read_with_opencv(holiday_path)) == 3


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg on PATH")
def test_a_video_that_the_user_edited_loses_the_marker():
    write_video("a.mp4", 1)
    subprocess.run(["ffmpeg", "-v", "error", "-i", "a.mp4", "-vf", "hflip", "edited.mp4"], check=True)
    assert ANNOTATED_MEDIA.matches(Path("a.mp4")) and not ANNOTATED_MEDIA.matches(Path("edited.mp4"))


@pytest.mark.parametrize(
    ("content", "is_ours"),
    [
        (RECORD * 2, True),
        (RECORD[:15], True),
        (f"{RECORD[:15]}\n{RECORD}", True),
        ('{"source": "survey", "images": []}', False),
        ('{\n  "source": "a", "frame": 1, "time": 2}', False),
        ("person\ncar\n", False),
    ],
)
def test_json_lines_are_recognised_by_their_first_record(content, is_ours):
    Path("a.jsonl").write_text(content)
    assert DETECTION_LOG.matches(Path("a.jsonl")) == is_ours


def test_an_empty_file_may_be_replaced_unless_it_is_an_input():
    (path := Path("empty")).touch()
    check_outputs([(path, DETECTION_LOG)])
    with pytest.raises(RcnnError, match="would overwrite the input"):
        check_outputs([(path, DETECTION_LOG)], [None, "empty"])


def test_two_outputs_that_meet_through_a_link_are_refused():
    Path("link").symlink_to("a.jsonl")
    with pytest.raises(RcnnError, match="two outputs"):
        check_outputs([(Path("a.jsonl"), DETECTION_LOG), (Path("link"), DETECTION_LOG)])


def test_a_file_that_appears_during_the_work_is_kept():
    path = Path("a.onnx")
    for output in (write_output(path, DETECTION_LOG), write_model(path, ".onnx", split=False)):
        with pytest.raises(RcnnError, match=REFUSAL), output as temporary_path:
            temporary_path.write_text(RECORD)
            path.write_text("mine")
        assert [file.read_text() for file in Path().iterdir()] == ["mine"]
        path.unlink()


@pytest.mark.parametrize("split", [False, True])
def test_a_model_replaces_only_a_model_of_ours_that_is_not_its_source(split):
    out = Path("parts" if split else "a.onnx")
    path = out / f"{PARTS[1]}.onnx" if split else out
    path.parent.mkdir(exist_ok=True)
    shutil.copyfile(sample.MODEL, path)
    check_destination(out, ".onnx", split=split)
    with pytest.raises(RcnnError, match="would overwrite the input"):
        check_destination(out, ".onnx", split=split, inputs=[path])
    for content in (onnx.ModelProto(producer_name="pytorch").SerializeToString(), b"not a model"):
        path.write_bytes(content)
        with pytest.raises(RcnnError, match=REFUSAL):
            check_destination(out, ".onnx", split=split)


def test_an_engine_of_another_program_is_kept():
    with zipfile.ZipFile("ours.engine", "w") as archive:
        archive.writestr(HEADER_MEMBER, "{}"), archive.writestr(PLAN_MEMBER, "plan")
    assert ENGINE.matches(Path("ours.engine"))
    Path("trtexec.engine").write_bytes(b"ftrt" + bytes(100))
    with pytest.raises(RcnnError, match=REFUSAL):
        check_destination(Path("trtexec.engine"), ".engine", split=False)
