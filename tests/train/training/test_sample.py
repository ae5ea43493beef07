"""The bundled person detector and its clip."""

import json
import subprocess
import sys

import av

from rcnn_runtime import sample

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "safetensors", "huggingface_hub"]))
from rcnn_cli.main import main
main()
"""


def test_the_files_are_small_and_credited():
    assert sample.MODEL.stat().st_size <= 8e6 and sample.CLIP.stat().st_size <= 1e6
    credit = sample.CLIP.with_name("CREDITS.md").read_text()
    assert all(words in credit for words in ("OpenCV", "model-labelled", "COCO"))
    with av.open(sample.CLIP) as clip:
        codec = clip.streams.video[0].codec_context
        assert (codec.name, codec.format.name) == ("h264", "yuv420p")


def run_detect(*arguments, directory):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "detect", *arguments]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_detect_alone_saves_a_video_without_torch_or_the_hub(tmp_path):
    done = run_detect("--max-frames", "5", directory=tmp_path)
    assert "rcnn-sample.mp4" in done.stderr
    with av.open(tmp_path / "rcnn-sample.mp4") as saved:
        assert len(list(saved.decode(video=0))) == 5


def test_it_finds_the_people_in_its_clip(tmp_path):
    frame = json.loads(run_detect("--max-frames", "1", "--json", "-", directory=tmp_path).stdout)
    assert {detection["label"] for detection in frame["detections"]} == {"person"}
    assert len(frame["detections"]) >= 3
