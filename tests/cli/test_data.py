import json

import numpy as np

from rcnn_runtime.media.drawing import get_class_colour
from rcnn_runtime.pictures import read_image
from tests.train.data import writers


def test_report_json_and_image_grid(rcnn, tmp_path):
    scene = writers.SCENE | {"flat": [("[red]cat", 5, 5, 5, 9), ("[red]cat", 1, 1, 3, 9)]}
    writers.write_voc(tmp_path / "set", scene)
    process = rcnn(
        "data", tmp_path / "set", "--json", tmp_path / "out.json", "--sheet", tmp_path / "sheet.png"
    )
    assert process.returncode == 0
    assert "4 images, 4 boxes, 3 classes" in process.stdout
    assert "[red]cat" in process.stdout and "flat.xml" in process.stdout
    assert "trains on 3 images and holds out 1" in process.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["images"], report["boxes"], report["background_images"]) == (4, 4, 1)
    assert report["classes"] == {"[red]cat": 1, "café au lait": 1, "cat": 2}
    assert report["spread"]["box_width"]["max"] == 69.5
    assert [(problem["kind"], problem["count"]) for problem in report["problems"]] == [("no_area", 1)]
    grid = read_image(tmp_path / "sheet.png")
    assert all(np.all(grid == get_class_colour(class_id), axis=2).sum() > 100 for class_id in (1, 2, 3))


def test_json_on_standard_output_is_only_json(run_in_process, tmp_path):
    _, stdout, _ = run_in_process("data", writers.write_csv(tmp_path), "--json", "-")
    assert json.loads(stdout)["boxes"] == 3


def test_the_report_never_replaces_the_labels(run_in_process, tmp_path):
    labels = writers.write_coco(tmp_path)
    before = labels.read_bytes()
    status, _, stderr = run_in_process("data", tmp_path, "--json", labels)
    assert status == 1 and len(stderr.splitlines()) == 1
    assert labels.read_bytes() == before
