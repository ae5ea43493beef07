"""The error report's speed and, given a model and its validation data, its detection of planted label errors.

python -m benchmarks.error_report [--model MODEL --data DATA [--split val]]
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from benchmarks.timing import time_call
from rcnn_edge import Detections, Detector, open_data
from rcnn_runtime.boxes import compute_iou
from rcnn_train.data import Dataset
from rcnn_train.evaluation import analyze_errors, evaluate
from rcnn_train.evaluation.page import write_error_report
from tests.support.browser import launch_chromium
from tests.train.data import writers

IMAGE_COUNT, OBJECTS_PER_IMAGE, DETECTIONS_PER_IMAGE, CLASS_COUNT = 5000, 7, 100, 80
PLANTED_FRACTION, REVIEWED_COUNT, SEED_COUNT = 0.05, 50, 20


def make_coco_sized_case(directory):
    """Return a data set and detections. A third of the detections are near an object."""
    generator, names = np.random.default_rng(0), np.array([f"class {n}" for n in range(CLASS_COUNT)])
    shape = (IMAGE_COUNT, DETECTIONS_PER_IMAGE)
    corners = generator.uniform(20, 300, (*shape, 2))
    boxes = np.concatenate([corners, corners + generator.uniform(30, 160, (*shape, 2))], 2).astype(np.float32)
    labels = generator.integers(CLASS_COUNT, size=shape)
    gt_boxes, gt_labels = np.concatenate(boxes[:, :OBJECTS_PER_IMAGE]), labels[:, :OBJECTS_PER_IMAGE].ravel()
    near_count = 5 * OBJECTS_PER_IMAGE
    boxes[:, :near_count] = np.tile(boxes[:, :OBJECTS_PER_IMAGE], (5, 1))
    labels[:, :near_count] = np.tile(labels[:, :OBJECTS_PER_IMAGE], 5)
    boxes += generator.uniform(-14, 14, boxes.shape).astype(np.float32)
    scores = (generator.random(shape) ** np.where(np.arange(shape[1]) < OBJECTS_PER_IMAGE, 0.5, 6)).astype(
        "f4"
    )
    paths = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
    writers.write_image(paths[0], (640, 480))
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    flags = np.zeros(len(gt_boxes), bool)
    dataset = Dataset(
        class_names=tuple(names.tolist()),
        class_ids=tuple(range(CLASS_COUNT)),
        paths=np.array([*map(os.fsencode, paths)]),
        sizes=np.tile([640, 480], (IMAGE_COUNT, 1)),
        video_ids=np.full(IMAGE_COUNT, -1),
        coco_ids=np.zeros(IMAGE_COUNT, "S1"),
        box_offsets=OBJECTS_PER_IMAGE * np.arange(IMAGE_COUNT + 1),
        boxes=gt_boxes,
        labels=gt_labels,
        crowd=flags,
        difficult=flags,
        areas=(gt_boxes[:, 2:] - gt_boxes[:, :2]).prod(1),
    )
    return dataset, [Detections(*row, names[row[2]]) for row in zip(boxes, scores, labels, strict=True)]


def time_faster_coco_eval(dataset, detections):
    """Seconds from lists of dicts in memory to the accumulated scores."""

    def list_rows(image_id, boxes, labels, **fields):
        columns = {
            "bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]),
            "category_id": labels,
        } | fields
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True), image_id=image_id) for row in rows]

    annotations, results = [], []
    for index, (sample, result) in enumerate(zip(dataset, detections, strict=True)):
        areas = (sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(1)
        annotations += list_rows(index + 1, sample.boxes, sample.labels, area=areas, iscrowd=sample.crowd)
        results += list_rows(index + 1, result.xyxy, result.class_id, score=result.confidence)
    document = {
        "images": [{"id": index + 1} for index in range(len(dataset))],
        "categories": [{"id": index} for index in dataset.class_ids],
        "annotations": [row | {"id": index + 1} for index, row in enumerate(annotations)],
    }
    start = time.perf_counter()
    ground_truth = COCO(document)
    evaluator = COCOeval_faster(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    return time.perf_counter() - start


def measure_speed():
    with TemporaryDirectory() as directory, launch_chromium() as browser:
        dataset, detections = make_coco_sized_case(Path(directory))
        seconds = {"faster-coco-eval": time_faster_coco_eval(dataset, detections)}
        seconds["evaluate"], scores = time_call(evaluate, dataset, detections)
        seconds["analyze_errors"], errors = time_call(analyze_errors, dataset, detections)
        seconds["report"], path = time_call(write_error_report, Path(directory, "report"), scores, errors, "")
        page, start = browser.new_page(), time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("#suspect-list figure")
        page.screenshot()
        seconds["page"] = time.perf_counter() - start
        print(f"{scores.detections:,} detections, a page of {path.stat().st_size / 1e6:.1f} MB")
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s")


def count_planted_errors(dataset, detections, seed):
    """Remove some boxes and relabel others; return how many of the first label errors they are."""
    generator, count = np.random.default_rng(seed), round(PLANTED_FRACTION * len(dataset.boxes))
    removed, swapped = generator.permutation(len(dataset.boxes))[: 2 * count].reshape(2, -1)
    labels, class_count = dataset.labels.copy(), len(dataset.class_names)
    labels[swapped] = (labels[swapped] + generator.integers(1, class_count, count)) % class_count
    corrupted = replace(dataset, labels=labels).select_boxes(~np.isin(np.arange(len(labels)), removed))
    planted_count = 0
    for error in analyze_errors(corrupted, detections).label_errors[:REVIEWED_COUNT]:
        rows = swapped if error.labelled_class else removed
        boxes = dataset.boxes[rows[dataset.image_indices[rows] == error.image_index]]
        planted_count += bool((compute_iou(np.array([error.box]), boxes) >= 0.5).any())
    return planted_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--data")
    parser.add_argument("--split", default="val")
    options = parser.parse_args()
    if options.model:
        split = open_data(options.data).split(options.split)
        with Detector(options.model, score=None) as detector:
            results = detector([sample.path for sample in split])
        counts = [count_planted_errors(split, results, seed) for seed in range(SEED_COUNT)]
        print(f"AP50: {evaluate(split, results).ap50:.3f}")
        print(f"Planted errors among the first {REVIEWED_COUNT}: {sorted(counts)}")
    else:
        measure_speed()
