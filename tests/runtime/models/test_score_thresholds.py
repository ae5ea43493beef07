import numpy as np
import pytest

from rcnn_runtime import Detector, RcnnError
from rcnn_runtime.models.score_thresholds import ScoreThresholds
from tests.support.scenes import make_scene


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (np.float32(0.25), (0.25, {})),
        ("1e-2", (0.01, {})),
        ("0.4, traffic light = .7,3=1", (0.4, {"traffic light": 0.7, "3": 1})),
        ("a,b=c=0.1", (0.5, {"a,b=c": 0.1})),
        ({"car": 0, "*": 0.9}, (0.9, {"car": 0})),
    ],
)
def test_forms_of_the_score_option(score, expected):
    assert ScoreThresholds.parse(score) == expected


@pytest.mark.parametrize(
    "score", ["", "car", "0,5", "car=1.5", "car=0.1,car=0.2", "1.2.3", -1, np.nan, {"a": None}]
)
def test_an_invalid_score_is_rejected(score):
    with pytest.raises(RcnnError, match=r"^score "):
        ScoreThresholds.parse(score)


def test_each_class_is_filtered_by_its_own_threshold(tiny_onnx):
    frame, options = make_scene(160, 120), {"backend": "onnxruntime", "max_detections": 1000}
    everything = Detector(tiny_onnx, score=0.01, **options)(frame)
    name = everything.class_name[0]
    median = float(np.median(everything.confidence[everything.class_name == name]))
    expected = everything[everything.confidence >= np.where(everything.class_name == name, median, 0.01)]
    detector = Detector(tiny_onnx, score={name.upper(): median, "*": 0.01}, **options)
    assert len(set(expected.class_name)) > 1 and len(expected) < len(everything)
    np.testing.assert_array_equal(detector(frame).xyxy, expected.xyxy)
    with Detector(tiny_onnx, score={name: 1}, **options).without_score_filter() as unfiltered:
        assert name in unfiltered(frame).class_name
    with pytest.raises(RcnnError, match="has no class 'yak'"):
        Detector(tiny_onnx, score="yak=0.3", **options)
