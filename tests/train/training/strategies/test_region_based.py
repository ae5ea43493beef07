"""R-CNN, SPP-net and Fast R-CNN, from training to detection."""

import json

import numpy as np
import pytest
import torch

from rcnn_runtime import Detector
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.source import Model
from rcnn_train import checkpoint
from rcnn_train.data import open_data
from rcnn_train.evaluation import evaluate_detector
from rcnn_train.model.region_based.activations import compute_region_activations
from rcnn_train.model.region_based.networks import MARGIN_SLOPE
from rcnn_train.ops.selective_search import selective_search
from rcnn_train.training.strategies.calibration import calibrate_svms
from tests.support import oracle
from tests.train.model.small_networks import REGION_BASED, SETTINGS, make_network
from tests.train.training.command import run_train_command
from tests.train.training.shapes import CLASSES


@pytest.mark.parametrize("architecture_name", REGION_BASED)
def test_each_learns_and_its_file_detects_as_it_validated(
    architecture_name, train_small, dataset_paths, tmp_path
):
    recipe = {"rois": {"samples": 16, "least_iou": 0}, "learning_rate": 3e-3, "svm_c": 0.1}
    epochs = 15 if architecture_name == "fast-rcnn" else 5
    scores = train_small(architecture_name, epochs=epochs, batch=2, config={"recipe": recipe})
    assert scores.ap50 > 0.8
    val = open_data(dataset_paths[1]).all
    with Detector(tmp_path / "run/best.safetensors", device="cpu", score=None) as detector:
        assert detector.backend.name == "torch"
        assert evaluate_detector(detector, val).ap == pytest.approx(scores.ap, abs=0.01)
        assert dict(zip(detector.class_names, detector.config.class_ids, strict=True)) == CLASSES
        regions = selective_search(val.read_image(0), detector.config)
        np.testing.assert_allclose(detector.proposals(val.get_path(0)), regions, atol=1e-3)
        actual = detector(val.get_path(0))
        assert len(detector(np.zeros((4, 4, 3), np.uint8))) == 0
    with Detector(
        tmp_path / "run/best.safetensors", device="cpu", score=None, config={"box_regression": False}
    ) as detector:
        unmoved = detector(val.get_path(0))
    gaps = [np.abs(result.xyxy[:, None] - regions).max(2).min(1) for result in (actual, unmoved)]
    assert gaps[0].max() > 0.1 and gaps[1].max() < 1e-3

    before, after = (
        checkpoint.load_network(Model.find(tmp_path / name))[0].trunk
        for name in (f"{architecture_name}.safetensors", "run/best.safetensors")
    )
    assert before.layer1[0].conv1.weight.equal(after.layer1[0].conv1.weight) == (
        architecture_name == "spp-net"
    )


@pytest.mark.parametrize(
    ("architecture_name", "stops"),
    [
        ("rcnn", [(0, 1), (1, 3), (2, 4), (3, 5)]),
        ("spp-net", [(1, 8), (2, 8), (3, 8)]),
        ("fast-rcnn", [(0, 1)]),
    ],
)
def test_each_resumes_to_the_same_weights(architecture_name, stops, check_resumes):
    check_resumes(architecture_name, stops)


def test_svm_outputs_become_scores_and_nms_is_within_a_class_and_before_regression():
    regions = torch.tensor([[0.0, 0, 20, 20], [0, 0, 20, 16], [30, 0, 50, 20]])
    outputs = torch.tensor([[9.0, 1, -2], [9, 0.5, 0], [9, -1, -2]])
    deltas = torch.zeros(3, 12)
    deltas[0, 4] = 10  # One width to the right, clear of the second region.
    sizes = torch.tensor([128.0, 128, 64, 64, 64, 64])
    boxes, scores, labels = make_network("rcnn").select_detections(sizes, regions, outputs, deltas)
    assert boxes.tolist() == [[40, 0, 80, 40], [0, 0, 40, 32]] and labels.tolist() == [1, 2]
    assert scores.tolist() == pytest.approx([0.9526, 0.5], abs=1e-4)


def test_calibration_finds_each_classs_odds_and_leaves_absent_classes_unchanged():
    head = make_network("rcnn", class_names=list("abcd"), class_ids=range(4)).head
    head.svm.weight.data[:], head.svm.bias.data[:] = torch.tensor([[0.0], [1], [1], [1], [0]]), 0
    head.svm.bias.data[4] = -10
    # Scores of 0.1 and 0.9 have odds of 1/9 and 9. Class 1 is right at odds of 1 and 9, class 2 at 1/3 and 3,
    # and class 3 splits cleanly, which earns only the usual margins. Each new score has twice its odds.
    correct_counts = {(1, 0.1): 500, (1, 0.9): 900, (2, 0.1): 250, (2, 0.9): 750, (3, 0.1): 0, (3, 0.9): 1000}
    calibrate_svms(
        head, np.array([(*key, n < right) for key, right in correct_counts.items() for n in range(1000)])
    )
    features = torch.tensor([[-1.0], [1]]).expand(2, 32) * np.log(9) / MARGIN_SLOPE / 32
    odds = (MARGIN_SLOPE * head.svm(features)).exp().T.detach()
    np.testing.assert_allclose(odds[1:4], [[2, 18], [2 / 3, 6], [2 / np.e**3, 2 * np.e**3]], rtol=0.05)
    assert head.svm.bias[4] == -10


def test_training_calibrates_on_its_detections(train_small, tmp_path, monkeypatch):
    calls = []

    def record_calibration(head, results):
        calls.extend([head.svm.bias.clone(), results])
        calibrate_svms(head, results)

    monkeypatch.setattr("rcnn_train.training.strategies.calibration.calibrate_svms", record_calibration)
    train_small("spp-net", epochs=3, config={"recipe": {"rois": {"samples": 16}, "svm_c": 0.1}})
    before, (labels, scores, right) = calls[0], calls[1].T
    assert set(labels) == {1, 2} and scores[right == 1].mean() > scores[right == 0].mean()
    after = checkpoint.load_network(Model.find(tmp_path / "run/best.safetensors"))[0].head.svm.bias
    assert (after != before).tolist() == [False, True, True]


@pytest.mark.parametrize("architecture_name", SETTINGS)
def test_activations_belong_to_their_regions(architecture_name):
    network, image = make_network(architecture_name), oracle.make_scene(192, 128, 0)
    boxes, pooled = compute_region_activations(network, image, "pool5")
    _, hidden = compute_region_activations(network, image, "fc7")
    assert pooled.shape == (len(boxes), 64, 14 if architecture_name == "spp-net" else 9) and boxes.max() > 96
    torch.testing.assert_close(
        network.head.extract_features(torch.from_numpy(pooled)), torch.from_numpy(hidden[..., 0])
    )


def test_only_faster_rcnn_exports(rcnn, tiny_checkpoint, tmp_path):
    checkpoint.save_checkpoint(make_network("spp-net"), path := tmp_path / "spp.safetensors")
    assert Model.find(path).needs_torch and not Model.find(tiny_checkpoint).needs_torch
    with pytest.raises(RcnnError, match="only Faster R-CNN exports"):
        checkpoint.load_faster_rcnn(Model.find(path))
    with pytest.raises(RcnnError, match="only Faster R-CNN exports"):
        Detector(path, backend="onnxruntime", device="cpu")
    done = rcnn("build", path, "--out", tmp_path / "spp.engine", "--target", "sm86")
    assert done.returncode and done.stderr.count("\n") == 1 and "only Faster R-CNN exports" in done.stderr


def test_the_command_takes_an_arch_a_backbone_and_a_recipe(dataset_paths, tmp_path, data):
    config = """min_size: 64
trunk_strides: [8]
warp_size: 32
warp_context: 2
search_size: 64
recipe: {svm_c: 0.1}"""
    (tmp_path / "small.yaml").write_text(config)
    options = ["--arch", "rcnn", "--trunk", "mobilenetv3_large_100.ra_in1k", "--epochs", 2, "--device", "cpu"]
    options += ["--config", tmp_path / "small.yaml", "--out", tmp_path / "run"]
    done = run_train_command(dataset_paths[0], "--val", dataset_paths[1], *options)
    assert done.exit_code == 0 and "Stage 4 of 4" in done.stderr and "rcnn export" not in done.stdout
    assert json.loads((tmp_path / "run/run.json").read_text())["recipe"]["svm_c"] == 0.1
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["ap50"] > 0.8


def test_mistakes_show_before_the_run_begins(train_small, tmp_path):
    new = {"source": None, "arch": "fast-rcnn", "trunk": "resnet18"}
    mistakes = {
        "fast-rcnn has no RPN": {"schedule": "alternating"},
        "rpn_nms_thresh is not a setting of fast-rcnn": {"config": {"rpn_nms_thresh": 0.5}},
        "warp is not a setting of fast-rcnn": new | {"config": {"warp": "square"}},
        r"one of timm/resnet18's strides": new | {"config": {"trunk_strides": [8, 16]}},
        "must be the backbone's 256": new | {"trunk": "alexnet", "config": {"pyramid_channels": 64}},
        "comes from --arch": new | {"config": {"system": "rcnn"}},
        r"recipe\.rois\.sample: no such setting": new | {"config": {"recipe": {"rois": {"sample": 3}}}},
        r"recipe\.batch": new | {"config": {"recipe": {"batch": 0}}},
        "no anchor fits": new | {"arch": "faster-rcnn-2015", "config": {"anchor_sizes": [[2000]]}},
        "needs roi_pooling: align": new
        | {"arch": "faster-rcnn-2015", "schedule": "exact", "config": {"roi_pooling": "max"}},
    }
    for message, fields in mistakes.items():
        with pytest.raises(RcnnError, match=message):
            train_small("fast-rcnn", **fields)
        assert not (tmp_path / "run").exists()
