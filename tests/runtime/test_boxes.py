import numpy as np
import pytest

from rcnn_runtime.boxes import compute_iou

BOXES = np.float32([[0, 0, 10, 10], [5, 0, 15, 10], [20, 20, 30, 30]])


def test_iou_matches_values_computed_by_hand():
    iou = compute_iou(BOXES[:1], BOXES)
    assert iou.dtype == np.float32
    assert iou[0].tolist() == pytest.approx([1, 50 / 150, 0])


def test_intersection_with_a_crowd_is_divided_by_the_area_of_the_box():
    iou = compute_iou(BOXES[:1], BOXES[[1, 1]], is_crowd=np.array([True, False]))
    assert iou[0].tolist() == pytest.approx([50 / 100, 50 / 150])


def test_empty_inputs_and_boxes_without_area():
    assert compute_iou(BOXES[:0], BOXES).shape == (0, 3)
    assert compute_iou(np.zeros((1, 4)), np.zeros((1, 4))).tolist() == [[0]]
