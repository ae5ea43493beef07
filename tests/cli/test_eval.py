import json
import shutil

import pytest
from typer.testing import CliRunner

from rcnn_cli.main import app
from rcnn_edge import evaluate_model
from rcnn_runtime import Detector, RcnnError
from rcnn_train.data import open_data, split_train_val
from tests.train.data import writers


@pytest.fixture(scope="module")
def self_labelled_data(tiny_onnx, tmp_path_factory):
    """Images labelled with the model's detections, with other ids and in capitals."""
    root = tmp_path_factory.mktemp("set")
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    with Detector(tiny_onnx, backend="onnxruntime", score=None) as detector:
        for seed in range(3):
            path = writers.write_image(root / f"{seed}.png", (160, 96), seed)
            rows += [
                f"{path.name},{name.upper()},{','.join(map(str, box))}" for box, _, _, name in detector(path)
            ]
    writers.write_text(root / "labels.csv", "\n".join([*rows, "0.png,yak,1,1,9,9"]))
    return root


def run_eval(*arguments):
    command = ["eval", *map(str, arguments), "--backend", "onnxruntime"]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def test_a_model_has_full_ap_on_its_detections(rcnn, tiny_onnx, self_labelled_data, tmp_path):
    json_path = tmp_path / "out.json"
    process = rcnn("eval", tiny_onnx, self_labelled_data, "--backend", "onnxruntime", "--json", json_path)
    assert process.returncode == 0, process.stderr
    report = json.loads(json_path.read_text())
    assert [report[key] for key in ("ap", "ap50", "voc_ap", "voc07_ap")] == pytest.approx([1] * 4, abs=0.01)
    assert (report["images"], report["unknown_classes"]) == (3, ["yak"])
    assert "No threshold to suggest from fewer than 20" in process.stdout and "RPN (" in process.stdout
    assert list(report["proposal_recall"]) == ["rpn"]


def test_evaluation_uses_max_detections_and_reports_reaching_it(tiny_onnx, self_labelled_data):
    low, high = (
        json.loads(run_eval(tiny_onnx, self_labelled_data, "--max-detections", limit, "--json", "-"))
        for limit in (2, 300)
    )
    assert (low["detections"], low["capped_images"]) == (6, 3) and low["ar"] < 0.9
    assert (high["max_detections"], high["capped_images"]) == (300, 0)


def test_no_class_in_common(tiny_onnx, tmp_path):
    with pytest.raises(RcnnError, match="share no class name"):
        run_eval(tiny_onnx, writers.write_csv(tmp_path, {"a": [("yak", 1, 1, 9, 9)]}))


def test_a_report_inside_the_data_can_be_repeated(tiny_onnx, self_labelled_data, tmp_path):
    root = shutil.copytree(self_labelled_data, tmp_path / "set")
    for _ in range(2):
        report = json.loads(run_eval(tiny_onnx, root, "--report", root / "report", "--json", "-"))
    predictions = json.loads((root / "report/predictions.json").read_text())
    assert len(predictions) == report["detections"] and report["errors"]["costs"]["missed"] == 0
    assert {(row["image_id"], row["image_name"]) for row in predictions} == {
        (n + 1, f"{n}.png") for n in range(3)
    }
    assert "Worst images" in (root / "report/index.html").read_text()


def test_a_model_without_a_record_is_scored_on_the_first_releases_split(tiny_onnx, tmp_path):
    with Detector(tiny_onnx, backend="onnxruntime") as detector:
        boxes = [(detector.class_names[0], 1, 1, 9, 9)]
    names = "abcdefghij"
    labels = writers.write_csv(tmp_path, dict.fromkeys(names, boxes))
    for name in names[1:4]:
        shutil.copy(tmp_path / "images/a.jpg", tmp_path / f"images/{name}.jpg")
    data = open_data(labels)
    expected = split_train_val(data.all, by_content=False)[1].paths.tolist()
    assert expected != data.split("val").paths.tolist()
    result = evaluate_model(tiny_onnx, labels, split="val", backend="onnxruntime")
    assert result.errors.dataset.paths.tolist() == expected
