"""Ground truth for tests that need no image files."""

import numpy as np

from rcnn_runtime.boxes import compute_areas
from rcnn_train.data import Dataset
from rcnn_train.data.dataset import compute_offsets
from rcnn_train.evaluation.matching import DetectionTable


def make_labels(detections, min_score=0.5):
    """A `Dataset` whose objects are the `detections`, one for each image, that reach `min_score`."""
    objects = [result[result.confidence >= min_score] for result in detections]
    class_ids = {name: class_id for result in objects for _, _, class_id, name in result}
    table = DetectionTable.from_detections(objects, list(class_ids))
    image_count, boxes = len(objects), table.boxes.astype(np.float32)
    return Dataset(
        class_names=tuple(class_ids),
        class_ids=tuple(class_ids.values()),
        paths=np.zeros(image_count, "S1"),
        sizes=np.zeros((image_count, 2), np.int32),
        video_ids=np.full(image_count, -1, np.int32),
        coco_ids=np.zeros(image_count, "S1"),
        box_offsets=compute_offsets([len(result) for result in objects]),
        boxes=boxes,
        labels=table.labels,
        crowd=np.zeros(len(boxes), bool),
        difficult=np.zeros(len(boxes), bool),
        areas=compute_areas(boxes),
    )
