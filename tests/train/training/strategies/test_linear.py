import numpy as np
import pytest
import torch
from sklearn.svm import LinearSVC

from rcnn_train.training.matching import GroundTruth, match_candidates
from rcnn_train.training.strategies import linear
from rcnn_train.training.strategies.linear import ClassSvms, fit_regressors, make_regression_buffer
from rcnn_train.training.strategies.mining import MINING_SAMPLING, find_negatives


def test_the_ridge_solution_by_hand():
    # Scaled to a mean length of 20 the features are 10 and 30, or -10 and 10 around their mean. With deltas
    # of -3 and 3 around theirs, the slope is 60 / (200 + 1000), which is 0.5 for the features as given.
    buffer = make_regression_buffer(1)
    buffer.append_rows(
        features=np.array([[1], [3]]), labels=np.array([2, 2]), deltas=np.array([[1, 0, 5, 6], [7, 0, 5, 0]])
    )
    weight, bias = fit_regressors(buffer, 3, 1000)
    np.testing.assert_allclose(weight[:, 0], [0] * 8 + [0.5, 0, 0, -0.5], atol=1e-6)
    np.testing.assert_allclose(bias, [0] * 8 + [3, 0, 5, 4], atol=1e-6)


def test_an_svm_by_hand():
    # C is so small that both points stay inside the margin, and each counts with its whole weight:
    # w = C (2 * 20 + 20) for features of length 20, and the bias is C (2 - 1) * 10 * 10.
    svms = ClassSvms(1, 3, c=1e-4)
    svms.positives.append_rows(features=np.array([[2]]), labels=np.array([1]))
    svms.mine_negatives(np.array([[-2]], np.float32), np.array([[True, True, True]]))
    np.testing.assert_allclose(svms.compute_outputs(np.array([[2], [-2]]))[:, 1], [0.13, -0.11], atol=1e-5)
    assert svms.compute_outputs(np.array([[2]]))[0, 2] == linear.ABSENT_CLASS_OUTPUT


def test_mining_in_a_small_buffer_finds_the_svm_of_all_the_negatives(monkeypatch):
    monkeypatch.setattr(linear, "NEGATIVE_BYTES", 300 * (4 * 8 + 2))
    monkeypatch.setattr(linear, "NEW_PER_FIT", 20)
    random = np.random.default_rng(0)
    positives = random.normal(1.6, 1, (60, 8)).astype(np.float32)
    negatives = random.normal(0, 1, (6000, 8)).astype(np.float32)
    svms = ClassSvms(8, 2, c=1e-3)
    svms.positives.append_rows(features=positives, labels=np.ones(60, int))
    for image in np.split(negatives, 12):
        svms.mine_negatives(image, np.ones((500, 2), bool))
        assert 0 < len(svms.negatives) <= 300
    svms.fit_classes()

    rows = np.concatenate([positives, negatives])
    scaled = rows * 20 / np.linalg.norm(positives, axis=1).mean()
    whole = LinearSVC(C=1e-3, loss="hinge", class_weight={True: 2}, intercept_scaling=10, max_iter=10**5)
    expected = whole.fit(scaled, np.arange(6060) < 60).decision_function(scaled)
    assert svms.compute_outputs(rows)[:, 1] == pytest.approx(expected, abs=0.15)  # One pass misses a few.


def test_a_full_buffer_evicts_only_the_most_frequent_class(monkeypatch):
    monkeypatch.setattr(linear, "REGRESSION_BYTES", 20 * (4 + 8 + 16))
    buffer, labels = make_regression_buffer(1), np.where(np.arange(500) % 100 == 99, 2, 1)
    buffer.append_rows(features=np.arange(500)[:, None], labels=labels, deltas=np.zeros((500, 4)))
    assert 15 <= len(buffer) <= 20
    assert buffer["features"][buffer["labels"] == 2, 0].tolist() == [99, 199, 299, 399, 499]


def test_which_regions_are_negatives_and_which_are_regressed():
    ground_truth = GroundTruth(
        torch.tensor([[0.0, 0, 100, 10], [200, 0, 300, 10]]),
        torch.tensor([1, 2]),
        torch.tensor([[400.0, 0, 500, 10]]),
    )
    spans = [(0, 29), (0, 31), (0, 60), (0, 61), (200, 300), (410, 420)]
    boxes = torch.tensor([[left, 0.0, right, 10] for left, right in spans])
    assert find_negatives(boxes, ground_truth, 4)[:, 1:].T.int().tolist() == [
        [1, 0, 0, 0, 1, 0],
        [1, 1, 1, 1, 0, 0],
        [1, 1, 1, 1, 1, 0],
    ]
    assert (match_candidates(boxes, ground_truth, MINING_SAMPLING) >= 0).tolist() == [
        False,
        False,
        False,
        True,
        True,
        False,
    ]
