import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from rcnn_runtime import Detector
from rcnn_train.checkpoint import save_checkpoint
from rcnn_train.data import open_data
from rcnn_train.evaluation import Recall, evaluate_with_recall
from rcnn_train.evaluation.report import format_recall
from rcnn_train.ops.selective_search import selective_search
from tests.support import variants
from tests.train.data import writers


def test_recall_matches_a_hand_computed_case():
    recall = Recall()
    # The first object is covered at IoU 0.6 by the second proposal, and at 1 by the twelfth.
    proposals = np.array([[50, 50, 60, 60], [0, 0, 10, 6], *[[90, 90, 99, 99]] * 9, [0, 0, 10, 10]])
    recall.add_image(proposals, np.array([[0, 0, 10, 10], [50, 50, 60, 60], [20, 20, 30, 30]]))
    recall.add_image(np.zeros((0, 4)), np.array([[0, 0, 5, 5]]))
    recall.add_image(proposals[:3], np.zeros((0, 4)))
    assert recall.to_json() == {
        "objects": 4,
        "proposals_per_image": 5,
        "counts": [1, 10, 12],
        "recall50": [0.25, 0.5, 0.5],
        "recall70": [0.25, 0.25, 0.5],
        "average_recall": pytest.approx([0.25, 0.325, 0.5]),
    }
    assert format_recall({"rpn": recall}).splitlines()[2].split() == ["10", "0.500", "0.250", "0.325"]


def test_a_crowded_image_against_torchvision():
    corners = torch.rand(1000, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 40
    proposals, objects = torch.cat([corners, corners + 10], 1).split([400, 600])
    recall = Recall()
    recall.add_image(proposals.numpy(), objects.numpy())
    for count in (1, 37, 400):
        best = box_iou(proposals[:count], objects).amax(0).numpy()
        assert recall.at(count) == pytest.approx([np.mean(best >= iou / 20) for iou in range(10, 20)])


def make_dataset(directory, propose):
    """An image whose objects are its first five proposals, and one of a class that no model knows."""
    path = writers.write_image(directory / "0.png", (96, 64), 0)
    rows = [f"0.png,cat,{','.join(map(str, box))}" for box in propose(path)[:5]]
    writers.write_text(
        directory / "labels.csv",
        "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows, "0.png,yak,1,1,3,3"]),
    )
    return open_data(directory).all


def test_the_rpn_beside_selective_search_in_one_pass(tiny_onnx, tmp_path, monkeypatch):
    with Detector(tiny_onnx, backend="onnxruntime", score=None) as detector:
        dataset, passes = make_dataset(tmp_path, detector.proposals), []
        run = detector.backend.infer
        monkeypatch.setattr(detector.backend, "infer", lambda *batch: passes.append(1) or run(*batch))
        result, recalls = evaluate_with_recall(detector, dataset, search=True)
    assert len(passes) == result.images == 1
    assert recalls["rpn"].object_count == 5 and (recalls["rpn"].at(1)[-1], recalls["rpn"].at(5)[-1]) == (
        0.2,
        1,
    )
    assert recalls["selective_search"].max_proposals == len(selective_search(dataset.read_image(0))) > 0


def test_fast_rcnn_has_only_selective_search_recall(tmp_path):
    save_checkpoint(
        variants.build_seeded_network(variants.SINGLE_LEVEL | {"system": "fast-rcnn"}),
        tmp_path / "model.safetensors",
    )
    with Detector(tmp_path / "model.safetensors", score=None) as detector:
        dataset = make_dataset(tmp_path, detector.proposals)
        _, recalls = evaluate_with_recall(detector, dataset, search=True)
    assert list(recalls) == ["selective_search"] and recalls["selective_search"].at(5)[-1] == 1
