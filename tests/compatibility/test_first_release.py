"""What the first release wrote opens with equal results, and the examples of its manual run unchanged.

`first_release/` was written by commit ab9e9ed. Never edit it: if a change fails here, migrate the old form.
The images are synthetic, and a colour threshold stood in for the teacher that labelled them.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rcnn_edge import Detector, open_data, train_model
from rcnn_runtime.streams import VideoWriter

FIXTURES = Path(__file__).with_name("first_release")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
IMAGE = FIXTURES / "labelled/images/0.png"
EXAMPLES = dict(re.findall(r"## (\w+)\n\n```python\n(.*?)```", (FIXTURES / "examples.md").read_text(), re.S))
FINAL_AP = 0.438
"""What the first release reached when it resumed the run itself."""


@pytest.mark.parametrize(
    ("name", "backend"), [("run/best.safetensors", "torch"), ("model.onnx", "onnxruntime")]
)
def test_a_model_file_gives_the_same_detections(name, backend):
    with Detector(FIXTURES / name, backend=backend, device="cpu", score=0.2) as detector:
        detections = detector(IMAGE)
    boxes, scores, class_ids, class_names = zip(*EXPECTED[name], strict=True)
    np.testing.assert_allclose(detections.xyxy, boxes, atol=1e-3)
    np.testing.assert_allclose(detections.confidence, scores, atol=1e-5)
    assert (tuple(detections.class_id), tuple(detections.class_name)) == (class_ids, class_names)


def test_a_labelled_data_set_gives_the_same_boxes():
    splits = open_data(FIXTURES / "labelled")
    actual = {
        name: np.array(getattr(splits.all, name)).tolist()
        for name in EXPECTED["labelled"]
        if name != "teacher"
    }
    assert actual | {"teacher": splits.teacher} == EXPECTED["labelled"]


def test_an_unfinished_run_resumes_from_its_last_step(tmp_path):
    directory, data = shutil.copytree(FIXTURES / "run", tmp_path / "run"), FIXTURES / "labelled"
    earlier_rows = (directory / "metrics.csv").read_text().splitlines()
    run = train_model(data, directory, val=data, resume=True, device="cpu")
    *rows, last_row = (directory / "metrics.csv").read_text().splitlines()
    assert rows == earlier_rows and last_row.startswith("19,95,")
    assert run.metrics.ap == pytest.approx(FINAL_AP, abs=0.03)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """The current directory has the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOOR_URL", "street.mp4")
    shutil.copy(FIXTURES / "model.onnx", "model.onnx")
    shutil.copytree(FIXTURES / "run", "run")
    for directory in ("my-dataset/train", "my-dataset/val", "my-dataset/test", "coco"):
        shutil.copytree(FIXTURES / "labelled", directory)
    with Image.open(IMAGE) as image:
        image.save("street.jpg", quality=95)
        frame = np.array(image)[..., ::-1].copy()
    for name in ("street.mp4", "yard.mp4"):
        with VideoWriter(name) as writer:
            for index in range(3):
                writer.write(frame, index / 10)


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_of_the_first_manual_runs(page, example_files, capsys):
    source = EXAMPLES[page].replace('"yard": 0', '"yard": "yard.mp4"')  # There is no webcam.
    with Detector("model.onnx") as detector:
        exec(compile(source, page, "exec"), variables := {"detector": detector})
    assert bool(capsys.readouterr().out) == ("print(" in source)
    for path in re.findall(r'"(boxes\.mp4|units\.png)"', source):
        assert Path(path).stat().st_size > 0
    if page == "data":
        assert variables["people"].class_names == ("person", "car") and len(variables["sample"].boxes)
    assert len(EXAMPLES) == 8
