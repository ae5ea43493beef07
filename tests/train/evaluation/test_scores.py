import contextlib
import copy
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn_runtime import Detections
from rcnn_train.data import DataError, open_data
from rcnn_train.evaluation import evaluate

COCO_FIELDS = [
    "ap",
    "ap50",
    "ap75",
    "ap_small",
    "ap_medium",
    "ap_large",
    "ar1",
    "ar10",
    "ar",
    "ar_small",
    "ar_medium",
    "ar_large",
]
A, B, FAR = [10, 10, 20, 20], [50, 50, 20, 20], [150, 150, 20, 20]


def make_detections(rows):
    """Build `Detections` from (name, xywh, score) rows."""
    boxes = np.array([box for _, box, _ in rows], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    scores, names = np.array([row[2] for row in rows], np.float32), np.array([row[0] for row in rows], str)
    return Detections(boxes, scores, np.zeros(len(rows), np.int64), names)


def open_document(root, document):
    for image in document["images"]:
        image["file_name"] = f"{image['id']}.png"
        Image.new("1", (image["width"], image["height"])).save(root / image["file_name"])
    (root / "labels.json").write_text(json.dumps(document))
    return open_data(root, warn=False).all


def make_document(*images):
    """Build a COCO document from each image's (name, xywh, other fields) rows."""
    rows = [(image_id, *row) for image_id, rows in enumerate(images) for row in rows]
    names = sorted({row[1] for row in rows})
    return {
        "images": [{"id": image_id, "width": 300, "height": 300} for image_id in range(len(images))],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(names)],
        "annotations": [
            {"id": i + 1, "image_id": image_id, "category_id": names.index(name), "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": 0}
            | dict(*rest)
            for i, (image_id, name, box, *rest) in enumerate(rows)
        ],
    }


def test_published_coco_values(data, tmp_path):
    directory = data / "eval_reference/test_coco_eval"
    ground_truth, predictions = (
        json.loads(next((directory / part).iterdir()).read_text()) for part in ("gts", "dets")
    )
    names = {category["id"]: category["name"] for category in predictions["categories"]}
    ground_truth["images"].sort(key=lambda image: image["id"])  # The published run breaks ties in this order.
    rows = {image["id"]: [] for image in ground_truth["images"]}
    for row in predictions["annotations"]:
        rows[row["image_id"]].append((names[row["category_id"]], row["bbox"], row["score"]))
    result = evaluate(
        open_document(tmp_path, ground_truth), [make_detections(part) for part in rows.values()]
    )
    published = "503647 696973 571667 593252 557991 489363 386813 593680 595353 654764 603130 553744"
    assert [getattr(result, name) for name in COCO_FIELDS] == pytest.approx(
        [int(value) / 1e6 for value in published.split()], abs=1e-6
    )


@pytest.mark.parametrize(
    ("iou", "eleven_point", "all_point"),
    [
        (0.1, 0.3333333333, 0.3371980676),
        (0.3, 0.2683982683, 0.2456866804),
        (0.5, 0.0303030303, 0.0222222222),
        (0.75, 0, 0),
    ],
)
def test_published_voc_values(iou, eleven_point, all_point, data, tmp_path):
    def read_rows(part):
        files = sorted((data / "eval_reference/test_case_1" / part).iterdir())
        return [
            [list(map(float, line.split()[1:])) for line in file.read_text().splitlines() if line]
            for file in files
        ]

    dataset = open_document(
        tmp_path, make_document(*([("object", box) for box in boxes] for boxes in read_rows("gts")))
    )
    predictions = [
        make_detections([("object", row[1:], row[0]) for row in part]) for part in read_rows("dets")
    ]
    result = evaluate(dataset, predictions, iou=iou)
    assert (result.voc07_ap, result.voc_ap) == pytest.approx((eleven_point, all_point), abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_random_scenes_score_as_in_pycocotools(seed, tmp_path):
    generator = np.random.default_rng(seed)
    ground_truth, predictions = [], []
    for _ in range(12):
        boxes = generator.integers([8, 8, 8, 8], [140, 140, 150, 150], (generator.integers(8), 4))
        names = generator.choice(list("abc"), len(boxes)).tolist()
        crowds = [{"iscrowd": int(generator.random() < 0.2)} for _ in boxes]
        ground_truth.append(list(zip(names, boxes.tolist(), crowds, strict=True)))
        candidates = [
            (name, box + generator.integers(-7, 8, 4)) for name, box in zip(names, boxes, strict=True)
        ] * 2
        candidates += [(generator.choice(list("abc")), generator.integers(8, 140, 4)) for _ in range(seed)]
        predictions.append(
            [
                (n, box.tolist(), generator.integers(1, 16) / 16)
                for n, box in candidates
                if generator.random() < 0.7
            ]
        )
    document = make_document(*ground_truth)
    result = evaluate(open_document(tmp_path, document), list(map(make_detections, predictions)))

    with contextlib.redirect_stdout(None):
        oracle = COCO()
        oracle.dataset = copy.deepcopy(document) | {"info": {}}
        oracle.createIndex()
        rows = [
            {"image_id": image_id, "category_id": "abc".index(name), "bbox": box, "score": score}
            for image_id, part in enumerate(predictions)
            for name, box, score in part
        ]
        evaluator = COCOeval(oracle, oracle.loadRes(rows), "bbox")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert [getattr(result, name) for name in COCO_FIELDS] == pytest.approx(
        [None if s < 0 else s for s in evaluator.stats]
    )
    per_class = evaluator.eval["precision"][..., 0, 2].mean(axis=(0, 1))
    assert [scores.ap for scores in result.classes.values()] == pytest.approx(per_class)


def test_ids_never_affect_ap(tmp_path):
    dataset = open_document(tmp_path, make_document([("a", A, {"id": 0}), ("a", B, {"id": 0})]))
    assert evaluate(dataset, [make_detections([("a", A, 0.9), ("a", B, 0.8)])]).ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("flag", "extra", "ap"),
    [
        ("iscrowd", [], 1),
        ("iscrowd", [("a", [52, 52, 5, 5], 0.9), ("a", [60, 60, 5, 5], 0.9)], 1),
        ("difficult", [], 1),
        ("difficult", [("a", B, 0.9)], 1),
        ("difficult", [("a", [52, 52, 5, 5], 0.9)], 0.5),
    ],
)
def test_crowds_and_difficult_objects_are_ignored(flag, extra, ap, tmp_path):
    dataset = open_document(tmp_path, make_document([("a", A), ("a", B, {flag: 1})]))
    result = evaluate(dataset, [make_detections([*extra, ("a", A, 0.5)])])
    assert (result.ap, result.voc_ap, result.voc07_ap) == pytest.approx((ap,) * 3)
    assert result.confusion.tolist() == [[1, 0], [ap < 1, 0]]


def test_max_detections_can_be_raised(tmp_path):
    boxes = [[20 * x, 20 * y, 10, 10] for x in range(15) for y in range(10)]
    dataset = open_document(tmp_path, make_document([("a", box) for box in boxes]))
    predictions = [make_detections([("a", box, 0.9) for box in boxes])]
    assert evaluate(dataset, predictions).ar == pytest.approx(100 / 150)
    assert evaluate(dataset, predictions, max_detections=150).ap == pytest.approx(1)


def test_classes_are_matched_by_name(tmp_path):
    dataset = open_document(tmp_path, make_document([("traffic light", A), ("yak", B)]))
    predictions = [make_detections([("Traffic_Light", A, 0.9), ("kite", B, 0.9)])]
    result = evaluate(dataset, predictions, class_names=["kite", "Traffic_Light"])
    assert (result.ap, list(result.classes), result.unknown_classes) == (
        pytest.approx(1),
        ["traffic light"],
        ("yak",),
    )
    assert evaluate(dataset, predictions).ap == pytest.approx(0.5)
    with pytest.raises(DataError, match="model has kite; the data has traffic light, yak"):
        evaluate(dataset, predictions, class_names=["kite"])


def test_threshold_curve_and_confusion_by_hand(tmp_path):
    dataset = open_document(tmp_path, make_document([("a", A), ("a", B), ("b", FAR)], [("b", A)]))
    first = [("a", A, 0.9), ("a", FAR, 0.8), ("a", B, 0.605), ("a", A, 0.395), ("b", B, 0.1)]
    result = evaluate(dataset, [make_detections(first), make_detections([])])
    assert result.threshold == 0.5
    assert (result.precision, result.recall, result.f1) == pytest.approx((2 / 3, 2 / 4, 4 / 7))
    assert result.classes["a"].curve.precision == pytest.approx([1] * 51 + [2 / 3] * 50)
    assert result.classes["a"].voc_ap == pytest.approx(5 / 6)
    assert result.confusion.tolist() == [[2, 0, 0], [1, 0, 1], [0, 0, 0]]


def test_no_detections_score_zero(tmp_path):
    result = evaluate(open_document(tmp_path, make_document([("a", A)])), [make_detections([])])
    assert (result.ap, result.voc_ap, result.threshold, result.ap_large) == (0, 0, None, None)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["ap50"] == 0
