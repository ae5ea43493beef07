import numpy as np
import pytest

from rcnn_runtime import Detections
from rcnn_runtime.verification.parity import compare_detections


def make_detections(*rows):
    """Rows of x1, y1, x2, y2, score, class id."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    ids = table[:, 5].astype(np.int64)
    return Detections(table[:, :4], table[:, 4], ids, np.array(["cat", "dog"])[ids])


DETECTIONS = make_detections((0, 0, 10, 10, 0.9, 0), (5, 0, 15, 10, 0.6, 1), (20, 20, 30, 30, 0.2, 0))


@pytest.mark.parametrize(
    ("index", "expected_x1"),
    [
        (DETECTIONS.class_name == "cat", [0, 20]),
        (DETECTIONS.confidence > 1, []),
        (-1, [20]),
        ([1, 0], [5, 0]),
        (slice(2), [0, 5]),
    ],
)
def test_indexing_selects_rows(index, expected_x1):
    assert [box[0] for box, *_ in DETECTIONS[index]] == expected_x1


def test_columns_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match=r"\(D, 4\)"):
        Detections(DETECTIONS.xyxy[:2], DETECTIONS.confidence, DETECTIONS.class_id, DETECTIONS.class_name)


def test_supervision_methods_work_on_the_converted_result():
    converted = DETECTIONS.to_supervision()
    assert converted.box_area.tolist() == [100, 100, 100]
    assert converted[converted.class_id == 1]["class_name"].tolist() == ["dog"]
    assert converted.with_nms(0.3, class_agnostic=True).confidence.tolist() == pytest.approx([0.9, 0.2])
    assert make_detections().to_supervision().is_empty()


def test_further_fields_survive_indexing_and_conversion():
    keypoints = np.arange(12).reshape(3, 2, 2)
    detections = DETECTIONS.with_data(speed=[1.5, 2.5, 3.5]).with_data(keypoints=keypoints)
    assert DETECTIONS.data == {}
    cats = detections[detections.class_name == "cat"]
    assert cats.data["speed"].tolist() == [1.5, 3.5]
    assert detections[1].data["keypoints"].tolist() == keypoints[1:2].tolist()
    assert detections[:0].data["keypoints"].shape == (0, 2, 2)

    table = cats.to_pandas()
    assert list(table.columns[-3:]) == ["class_name", "speed", "keypoints"]
    assert (table.speed.tolist(), table.keypoints.tolist()) == ([1.5, 3.5], keypoints[::2].tolist())
    assert "<th>speed</th>" in cats._repr_html_()

    converted = cats.to_supervision()
    assert converted[1]["keypoints"].tolist() == keypoints[2:].tolist()
    assert not np.shares_memory(converted["speed"], cats.data["speed"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"speed": np.zeros(2)}, "'speed'.* 3 rows"),
        ({"speed": np.array(1.0)}, "'speed'.* 3 rows"),
        ({"speed": [1, 2, 3]}, "'speed'.* NumPy array"),
        ({"class_id": np.zeros(3)}, "'class_id'"),
        ({"x1": np.zeros(3)}, "'x1'"),
    ],
)
def test_an_invalid_further_field_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        Detections(
            DETECTIONS.xyxy, DETECTIONS.confidence, DETECTIONS.class_id, DETECTIONS.class_name, data=data
        )


def test_drawing_does_not_modify_the_image():
    image = np.zeros((60, 60, 3), np.uint8)
    assert DETECTIONS.draw(image)[25, 30].any()
    assert not image.any()


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([(0, 0, 10, 10.5, 0.86, 0)], True),
        ([(0, 0, 10, 10, 0.9, 0), (20, 20, 30, 30, 0.2, 0)], True),
        ([(0, 0, 10, 10, 0.9, 0), (20, 20, 30, 30, 0.4, 0)], False),
        ([(0, 0, 10, 11.2, 0.9, 0)], False),
        ([(0, 0, 10, 10, 0.84, 0)], False),
        ([(0, 0, 10, 10, 0.9, 1)], False),
        ([], False),
    ],
)
def test_the_parity_check_is_symmetric(other, expected):
    assert (
        bool(compare_detections([DETECTIONS[0]], [make_detections(*other)]))
        == bool(compare_detections([make_detections(*other)], [DETECTIONS[0]]))
        == expected
    )


def test_the_parity_check_fails_without_detections():
    comparison = compare_detections([make_detections()], [DETECTIONS[2]])
    assert not comparison
    assert "proves nothing" in str(comparison)
