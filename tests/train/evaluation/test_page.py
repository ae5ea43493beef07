"""The error report's files, and its page in headless Chromium."""

import json
import shlex

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rcnn_runtime import RcnnError
from rcnn_runtime.models.score_thresholds import ScoreThresholds
from rcnn_train.data import open_data
from rcnn_train.evaluation import analyze_errors, evaluate
from rcnn_train.evaluation.page import content, write_error_report
from tests.support.browser import launch_chromium
from tests.train.data import writers
from tests.train.evaluation.test_error_analysis import make_random_case
from tests.train.evaluation.test_scores import FAR, A, B, make_detections, make_document, open_document

MARKUP = "</script><!--<img src=x onerror=alert(1)>$content 'a,b=c'"


def write_report(directory, dataset, rows, **options):
    results = [*map(make_detections, rows)]
    scores = evaluate(dataset, results)
    return scores, write_error_report(directory, scores, analyze_errors(dataset, results), MARKUP, **options)


def test_pycocotools_scores_the_predictions_against_the_users_labels(tmp_path):
    labels, detections = make_random_case(1)
    detections = [
        [*rows, ("yak", objects[0][1] if objects else A, 0.9)]
        for rows, objects in zip(detections, labels, strict=True)
    ]
    document = make_document(*labels)
    for record in document["images"] + document["categories"] + document["annotations"]:
        record |= {key: 7 * record[key] + 3 for key in ("id", "image_id", "category_id") if key in record}
    scores, page = write_report(tmp_path / "report", open_document(tmp_path, document), detections)
    ground_truth = COCO(tmp_path / "labels.json")
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(page.with_name("predictions.json"))), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert len(evaluator.cocoDt.anns) == scores.detections
    assert scores.ap > 0.05 and evaluator.stats[:2] == pytest.approx([scores.ap, scores.ap50], abs=1e-9)


@pytest.mark.parametrize("rows", [[], [("cat", A, 0.9)]])
@pytest.mark.parametrize("name", ["index.html", "predictions.json"])
def test_a_report_replaces_only_an_earlier_one(tmp_path, name, rows):
    dataset, directory = open_document(tmp_path, make_document([("cat", A)])), tmp_path / "report"
    for _ in range(2):
        write_report(directory, dataset, [rows])
    assert len(json.loads((directory / "predictions.json").read_text())) == len(rows)
    (directory / name).write_text(foreign_text := json.dumps([{"image_id": 1, "category_id": 1}], indent=0))
    with pytest.raises(RcnnError, match="will not overwrite"):
        write_report(directory, dataset, [rows])
    assert (directory / name).read_text() == foreign_text


def test_the_page_filters_errors_and_shows_names_as_text(tmp_path, monkeypatch):
    labels = [[(MARKUP, A), ("dog", B)], *[[(MARKUP, A)]] * 21]
    rows = [[("dog", A, 0.9), ("dog", FAR, 0.9)], [], *[[(MARKUP, A, 0.9)]] * 20]
    document, names = make_document(*labels), ["<b>first & worst.png", "ก #2?%41.png"]
    for image in document["images"]:
        image["file_name"] = dict(enumerate(names)).get(image["id"], f"{image['id']}.png")
        writers.write_image(tmp_path / image["file_name"], (300, 300))
    (tmp_path / "labels.json").write_text(json.dumps(document))
    monkeypatch.setattr(content, "MAX_EMBEDDED_IMAGES", 1)
    _, path = write_report(tmp_path / "report", open_data(tmp_path).all, rows)
    (tmp_path / names[0]).unlink()  # It is embedded. The second is linked.
    with launch_chromium() as browser:
        page, faults, requests = browser.new_page(), [], []
        for event in ("pageerror", "console", "dialog", "requestfailed"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri(), wait_until="networkidle")

        def list_captions(section):
            return [
                text.split("\n") for text in page.locator(f"#{section}-list figcaption").all_inner_texts()
            ]

        assert page.title() == page.inner_text("h1") == MARKUP
        assert list_captions("worst") == [
            [names[0], "1 wrong class, 1 background, 1 missed"],
            [names[1], "1 missed"],
        ]
        assert len(list_captions("suspect")) == 2 and f"Labelled {MARKUP}" in page.inner_text("#suspect-list")
        assert list(ScoreThresholds.parse(shlex.split(page.inner_text("#score-option"))[1]).by_class) == [
            MARKUP
        ]
        page.select_option("#class-filter", label=MARKUP)
        assert list_captions("worst") == [[names[1], "1 missed"]]
        page.select_option("#class-filter", label="dog")
        page.select_option("#type-filter", label="background")
        assert list_captions("worst") == [[names[0], "1 background"]]
        assert page.locator("#worst-list text").all_text_contents() == ["dog 0.90: background"]
        assert not faults and {url for url in requests if not url.startswith("data:")} == {
            path.as_uri(),
            (tmp_path / names[1]).as_uri(),
        }
