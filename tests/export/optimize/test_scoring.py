from dataclasses import replace

import numpy as np
import pytest

from rcnn_export.optimize.evaluation.ground_truth import (
    ShiftedResult,
    convert_labels,
    sample_pseudo_labels,
)
from rcnn_export.optimize.evaluation.scoring import AccuracyResult, ApDrop, BootstrapScorer
from rcnn_runtime.detections import Detections
from rcnn_train.data import DataError
from rcnn_train.evaluation import evaluate
from tests.export.optimize.labels import make_labels

NAMES = np.array(["", "cat", "dog"])


def make_objects(seed, count=24):
    random = np.random.default_rng(seed)
    corners, labels = random.uniform(0, 200, (count, 6, 2)), random.integers(1, 3, (count, 6))
    boxes = np.concatenate([corners, corners + random.uniform(20, 60, corners.shape)], 2).astype(np.float32)
    return [
        Detections(entry, np.ones(6, np.float32), ids, NAMES[ids])
        for entry, ids in zip(boxes, labels, strict=True)
    ]


def simulate_detections(objects, noise_pixels, seed):
    """Return detections of `objects` with duplicates, misses and noise in the boxes."""
    random, detections = np.random.default_rng(seed), []
    for scene in objects:
        selected = scene[random.integers(0, len(scene), 7)]
        boxes = selected.xyxy + random.normal(0, noise_pixels, selected.xyxy.shape).astype(np.float32)
        detections.append(replace(selected, xyxy=boxes, confidence=-np.sort(-random.random(7, np.float32))))
    return detections


@pytest.mark.parametrize("seed", range(3))
def test_ap_is_cocos_with_crowds_and_classes_in_another_order(seed):
    objects = make_objects(seed)
    labels = make_labels(objects)
    labels = replace(labels, crowd=np.arange(len(labels.boxes)) % 11 == 0)
    source, worse = simulate_detections(objects, 1.5, 1), simulate_detections(objects, 3, 2)
    drop = BootstrapScorer(convert_labels(labels, NAMES[1:].tolist()), source).compute_drop(worse)
    before, after = (100 * evaluate(labels, detections).ap for detections in (source, worse))
    assert (drop.ap, drop.points) == pytest.approx((after, before - after), abs=0.05)


def test_the_standard_error_matches_the_spread_between_image_samples():
    drops = []
    for seed in range(12):
        objects = make_objects(seed)
        scorer = BootstrapScorer(
            convert_labels(make_labels(objects), ["cat", "dog"]), simulate_detections(objects, 2, seed)
        )
        drops.append(scorer.compute_drop(simulate_detections(objects, 2, seed + 100)))
    _, points, errors = np.array(drops).T
    assert 0.6 < errors.mean() / points.std() < 1.7
    assert scorer.compute_drop(simulate_detections(objects, 2, seed))[1:] == (0, 0)


def test_pseudo_labels_ignore_equivalent_jitter_but_show_a_real_drop():
    objects = make_objects(0)

    def jitter_boxes(noise_pixels, seed):
        random = np.random.default_rng(seed)
        return [replace(entry, xyxy=entry.xyxy + random.normal(0, noise_pixels, (6, 4))) for entry in objects]

    copies = [
        [ShiftedResult(a, a), ShiftedResult(b, b)]
        for a, b in zip(jitter_boxes(1, 1), jitter_boxes(1, 2), strict=True)
    ]
    source, equivalent = jitter_boxes(1, 3), jitter_boxes(1, 4)
    scorer = BootstrapScorer(sample_pseudo_labels(copies), source)
    assert abs(scorer.compute_drop(equivalent).points) < 2
    assert (
        scorer.compute_drop(jitter_boxes(3, 4)).points
        > 8
        < scorer.compute_drop([entry[:4] for entry in source]).points
    )
    # Taking the source's boxes for labels would show this drop for an equivalent model.
    assert evaluate(make_labels(source), equivalent).ap < 0.85


def test_pseudo_labels_need_a_confident_detection():
    low_scoring = [replace(entry, confidence=entry.confidence * 0.3) for entry in make_objects(0)]
    with pytest.raises(DataError, match="AP cannot be measured"):
        sample_pseudo_labels([[ShiftedResult(entry, entry)] for entry in low_scoring])


@pytest.mark.parametrize(
    ("pseudo", "labelled", "is_reliable", "bound"),
    [
        ((1, 0.3), None, True, 1 + 1.645 * 0.5),  # An error of 0.3 and one of 40% make 0.5.
        ((-2, 0.2), None, True, 1.645 * 0.2),  # A gain on pseudo-labels is noise.
        ((1, 0.3), (0, 0.5), True, 0.5 + 1.645 * 0.5**1.5),  # Equal errors, equal weights.
        ((1, 0.3), (0, 0.5), False, 1 + 1.645 * 0.5),
        ((1, 0.3), (-1, 5), True, 1.799),  # A gain on few labels does not accept it.
        ((10, 3), (0.3, 0.1), True, 0.468),  # Many labels do.
        ((0, 0.1), (2.5, 1), False, 1.5),  # Any labels reject it,
        ((0, 0.1), (1.5, 1), False, 0.5),  # but not by their noise.
        ((0, 0), (0, 0), True, 0),
    ],
)
def test_the_search_bound_combines_both_kinds_of_labels(pseudo, labelled, is_reliable, bound):
    accuracy = AccuracyResult(ApDrop(50, *pseudo), labelled and ApDrop(50, *labelled), is_reliable)
    assert accuracy.search_bound == pytest.approx(bound, abs=1e-3)


def test_pseudo_labels_say_less_about_a_distilled_model():
    accuracy = AccuracyResult(ApDrop(50, 2, 0.5), None, is_distilled=True)
    assert accuracy.estimate[1:] == pytest.approx((1, 1.3))


@pytest.mark.parametrize(("labelled", "bound"), [(None, 1), ((0, 0.5), 0.5), ((2, 0.5), 2)])
def test_the_final_bound_is_the_larger_of_the_estimate_and_the_drop_on_labels(labelled, bound):
    accuracy = AccuracyResult(ApDrop(50, 1, 0.3), labelled and ApDrop(50, *labelled))
    assert accuracy.final_bound == pytest.approx(bound)
