import json

import numpy as np
import pytest

from rcnn_train.evaluation import analyze_errors, evaluate
from rcnn_train.evaluation.error_types import Outcome
from tests.train.evaluation.test_scores import FAR, A, B, make_detections, make_document, open_document

SHIFTED_A = [20, 10, 20, 20]  # IoU 1/3 with A.
HALF, ONE_OF_TWO = 0.5, 51 / 101  # The AP of (false, true) for one object, and of (true) for two.
NO_COSTS = {error.name.lower(): 0 for error in Outcome if error != Outcome.CORRECT}


def make_random_case(seed, image_count=30):
    """Return each image's labels and detections, with every type of error and no equal scores."""
    generator, labels, detections = np.random.default_rng(seed), [], []
    for _ in range(image_count):
        boxes = np.hstack([generator.uniform(30, 180, (6, 2)), generator.uniform(20, 80, (6, 2))]).round(1)
        names = generator.choice(["cat", "dog", "emu"], 6)
        crowds = [{"iscrowd": int(value)} for value in generator.random(6) < 0.1]
        rows = list(zip(names.tolist(), boxes.tolist(), crowds, strict=True))
        labels.append(rows[: generator.integers(7)])
        detections.append([])
        for index in generator.integers(6, size=generator.integers(12)):
            box = (boxes[index] + generator.uniform(-1, 1, 4) * generator.choice([2, 15])).round(1)
            name = names[index if generator.random() < 0.7 else generator.integers(6)]
            detections[-1].append((str(name), box.tolist(), generator.random()))
    return labels, detections


@pytest.mark.parametrize(
    ("labels", "detections", "outcomes", "ap50", "costs"),
    [
        ([("cat", A)], [("cat", A, 0.9)], ["CORRECT"], 1, {}),
        (
            [("cat", A)],
            [("cat", FAR, 0.9), ("cat", A, 0.8)],
            ["BACKGROUND", "CORRECT"],
            HALF,
            {"background": HALF},
        ),
        ([("cat", A)], [("cat", SHIFTED_A, 0.9)], ["POOR_LOCALIZATION"], 0, {"poor_localization": 1}),
        ([("cat", A), ("cat", B)], [("cat", A, 0.9)], ["CORRECT"], ONE_OF_TWO, {"missed": 1 - ONE_OF_TWO}),
        (
            [("cat", A), ("dog", B)],
            [("dog", A, 0.9), ("dog", B, 0.8)],
            ["WRONG_CLASS", "CORRECT"],
            (0 + HALF) / 2,
            {"wrong_class": 0.75},
        ),
        (
            [("cat", A), ("cat", B)],
            [("cat", A, 0.9), ("cat", A, 0.8), ("cat", B, 0.7)],
            ["CORRECT", "DUPLICATE", "CORRECT"],
            (51 + 50 * 2 / 3) / 101,
            {"duplicate": 50 / 3 / 101},
        ),
        (
            [("cat", A), ("dog", B)],
            [("dog", SHIFTED_A, 0.9), ("dog", B, 0.8), ("cat", A, 0.7)],
            ["CLASS_AND_LOCALIZATION", "CORRECT", "CORRECT"],
            (1 + HALF) / 2,
            {"class_and_localization": 0.25},
        ),
        (  # Only the better of two detections of one object is corrected. The other is removed.
            [("cat", A), ("cat", B)],
            [("cat", SHIFTED_A, 0.9), ("cat", SHIFTED_A, 0.8), ("cat", B, 0.7)],
            ["POOR_LOCALIZATION", "POOR_LOCALIZATION", "CORRECT"],
            51 / 3 / 101,
            {"poor_localization": 1 - 51 / 3 / 101},
        ),
        (  # A detection in a crowd costs nothing.
            [("cat", A), ("cat", [140, 140, 100, 100], {"iscrowd": 1})],
            [("cat", FAR, 0.9), ("cat", A, 0.8)],
            ["BACKGROUND", "CORRECT"],
            1,
            {},
        ),
        ([("cat", A)], [], [], 0, {"missed": 1}),
        (  # The data has no dogs, so only the one in place of a cat is an error.
            [("cat", A), ("cat", B)],
            [("dog", A, 0.9), ("dog", B, 0.9), ("dog", FAR, 0.9), ("cat", B, 0.8)],
            ["WRONG_CLASS", "CORRECT"],
            ONE_OF_TWO,
            {"wrong_class": 1 - ONE_OF_TWO},
        ),
    ],
)
def test_cases_worked_by_hand(tmp_path, labels, detections, outcomes, ap50, costs):
    errors = analyze_errors(open_document(tmp_path, make_document(labels)), [make_detections(detections)])
    assert [Outcome(value).name for value in errors.matches.outcomes] == outcomes
    assert errors.ap50 == pytest.approx(ap50)
    assert errors.costs == pytest.approx(NO_COSTS | costs)


def test_random_errors_cost_what_tidecv_says(tmp_path):
    """The values are those of tidecv 1.0.1, unchanged."""
    labels, detections = make_random_case(0)
    errors = analyze_errors(
        open_document(tmp_path, make_document(*labels)), [*map(make_detections, detections)]
    )
    assert [errors.ap50, *errors.costs.values()] == pytest.approx(
        [0.1458727, 0.0200278, 0.1765948, 0.0253984, 0.0052022, 0.0380466, 0.0848766], abs=1e-6
    )


def test_the_reference_detections_cost_what_tidecv_says(data, tmp_path):
    """From tidecv 1.0.1, for the classes that have objects. Unlike COCO, it gives the others AP 0."""
    directory = data / "eval_reference/test_coco_eval"
    labels, predictions = (
        json.loads(next((directory / part).iterdir()).read_text()) for part in ("gts", "dets")
    )
    names = {category["id"]: category["name"] for category in predictions["categories"]}
    labels["images"].sort(key=lambda image: image["id"])
    rows = {image["id"]: [] for image in labels["images"]}
    for row in predictions["annotations"]:
        rows[row["image_id"]].append((names[row["category_id"]], row["bbox"], row["score"]))
    errors = analyze_errors(open_document(tmp_path, labels), [*map(make_detections, rows.values())])
    assert np.bincount(errors.matches.outcomes)[:5].tolist() == [83, 1, 0, 1, 0]
    # tidecv reorders equal scores when it corrects errors.
    expected = [0.697083, 0.167428, 0.002474, 0, 0.000206, 0, 0.105071]
    assert [errors.ap50, *errors.costs.values()] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_matches_give_cocos_ap50(tmp_path, seed):
    labels, detections = make_random_case(seed)
    dataset, results = open_document(tmp_path, make_document(*labels)), [*map(make_detections, detections)]
    # The two compute their 101 recalls with different rounding.
    assert analyze_errors(dataset, results).ap50 == pytest.approx(evaluate(dataset, results).ap50, abs=1e-3)


def test_only_a_class_in_enough_images_gets_a_threshold(tmp_path):
    dataset = open_document(tmp_path, make_document([("dog", B)], *[[("cat", A)]] * 20))
    results = [[("dog", B, 0.9)], *[[("cat", A, 0.805), ("cat", FAR, 0.595)]] * 20]
    errors = analyze_errors(dataset, [*map(make_detections, results)])
    assert errors.thresholds == {"cat": 0.7}  # F1 is 1 from 0.6 to 0.8.
    precision, recall, f1, _ = errors.curves["cat"]
    assert (precision[49], recall[49], f1[49], recall[89]) == (0.5, 1, pytest.approx(2 / 3), 0)


def test_label_errors_are_the_unlabelled_and_the_contradicted(tmp_path):
    crowd = ("dog", [140, 140, 100, 100], {"iscrowd": 1})
    cases = [
        ([("cat", A)], [("cat", A, 0.9), ("cat", B, 0.8), ("dog", B, 0.6), ("cat", FAR, 0.3)]),
        ([("dog", A)], [("cat", A, 0.95), ("dog", A, 0.05)]),
        ([("dog", A)], [("dog", A, 0.9), ("cat", A, 0.7)]),  # The model prefers the label's class.
        ([("cat", A), crowd], [("cat", SHIFTED_A, 0.9), ("cat", FAR, 0.9), ("dog", FAR, 0.9)]),
        ([], [("dog", B, 0.7)]),
        ([crowd, ("dog", [151, 151, 20, 20])], [("cat", FAR, 0.6)]),
    ]
    dataset = open_document(tmp_path, make_document(*(labels for labels, _ in cases)))
    errors = analyze_errors(dataset, [make_detections(rows) for _, rows in cases]).label_errors
    assert [error[1:5] for error in errors] == [
        (1, (10, 10, 30, 30), "dog", "cat"),
        (5, (151, 151, 171, 171), "dog", "cat"),
        (0, (50, 50, 70, 70), None, "cat"),
        (4, (50, 50, 70, 70), None, "dog"),
    ]


def test_objects_that_the_model_has_no_class_for_are_not_missed(tmp_path):
    dataset = open_document(tmp_path, make_document([("cat", A), ("yak", B)]))
    errors = analyze_errors(dataset, [make_detections([("cat", A, 0.9)])], class_names=["cat"])
    assert (errors.ap50, errors.costs, list(errors.curves)) == (1, NO_COSTS, ["cat"])
