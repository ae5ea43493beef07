import json

import cv2
import pytest

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.class_names import match_class_names, select_class_names
from tests.support.scenes import make_scene

KNOWN_NAMES = ["traffic light", "Cat", "CAT", "type-1", "salt, pepper"]


@pytest.mark.parametrize("name", ["traffic light", "traffic_light", "Traffic-Light", " TRAFFIC  light "])
def test_case_and_word_separators_are_ignored(name):
    assert match_class_names([name], KNOWN_NAMES).tolist() == [0]
    assert select_class_names(name, KNOWN_NAMES) == ["traffic light"]


def test_an_exact_match_takes_precedence():
    assert match_class_names(["CAT", "cat", "type 1", "dog"], KNOWN_NAMES).tolist() == [2, 1, -1, -1]
    assert select_class_names(["CAT"], KNOWN_NAMES) == ["CAT"]
    assert select_class_names(["cat"], KNOWN_NAMES) == ["Cat", "CAT"]


def test_a_string_is_split_at_commas_unless_it_is_one_name():
    assert select_class_names("Cat, type-1,", KNOWN_NAMES) == ["Cat", "type-1"]
    assert select_class_names("salt, pepper", KNOWN_NAMES) == ["salt, pepper"]


@pytest.mark.parametrize(("only", "message"), [("cats", "no class 'cats'.* 'Cat'"), (" ,", "no class was")])
def test_an_unknown_or_empty_filter_is_rejected(only, message):
    with pytest.raises(RcnnError, match=message):
        select_class_names(only, KNOWN_NAMES)


def test_detect_only_accepts_underscores_for_spaces(rcnn, tiny_onnx, tmp_path):
    cv2.imwrite(str(image_path := tmp_path / "scene.png"), make_scene(320, 240))
    model_options = ("--model", tiny_onnx, "--backend", "onnxruntime", "--classes", "car,traffic light,bus")
    process = rcnn(
        "detect", image_path, *model_options, "--score", 0, "--only", "traffic_light", "--json", "-"
    )
    assert process.returncode == 0, process.stderr
    assert {detection["label"] for detection in json.loads(process.stdout)["detections"]} == {"traffic light"}
