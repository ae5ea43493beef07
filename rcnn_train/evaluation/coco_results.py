"""Writes detections in COCO's results format."""

import json
import os
from pathlib import Path

import numpy as np

from rcnn_runtime.system.output_kinds import COCO_RESULTS
from rcnn_runtime.system.output_paths import write_output
from rcnn_train.data import Dataset
from rcnn_train.evaluation.matching import DetectionTable

ROWS_PER_WRITE = 50_000


def list_image_names(dataset: Dataset) -> list[str]:
    """Return each image's path relative to the deepest directory that holds them all."""
    paths = list(map(os.fsdecode, dataset.paths))
    root = os.path.commonpath({os.path.dirname(path) for path in paths})  # noqa: PTH120 (Path is slower)
    return [path.removeprefix(root).lstrip(os.sep) for path in paths]


def write_coco_results(path: Path, dataset: Dataset, detections: DetectionTable) -> None:
    """Write `detections` to `path`, with the ids of `dataset`'s labels.

    Unless COCO labels gave every image its own id, the images are numbered from 1.
    """
    image_ids = [text.decode() for text in dataset.coco_ids]
    if len(set(image_ids) - {""}) != len(dataset):
        image_ids = [str(index + 1) for index in range(len(dataset))]
    image_fields = [
        f'"image_id": {image_id}, "image_name": {json.dumps(name)}'
        for image_id, name in zip(image_ids, list_image_names(dataset), strict=True)
    ]
    class_fields = [
        f'"category_id": {class_id}, "class_name": {json.dumps(name)}'
        for class_id, name in zip(dataset.class_ids, dataset.class_names, strict=True)
    ]
    with (
        write_output(path, COCO_RESULTS) as temporary_path,
        temporary_path.open("w", encoding="ascii") as file,
    ):
        file.write("[")
        for start in range(0, len(detections.scores), ROWS_PER_WRITE):
            images, boxes, scores, labels = detections.select_rows(slice(start, start + ROWS_PER_WRITE))
            boxes = boxes.round(3)
            xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(3)
            rows = zip(images.tolist(), labels.tolist(), xywh.tolist(), scores.tolist(), strict=True)
            file.write("," * bool(start))
            file.write(
                ",".join(
                    f'\n{{{image_fields[image]}, {class_fields[label]}, "bbox": {box}, "score": {score:.9g}}}'
                    for image, label, box, score in rows
                )
            )
        file.write("\n]\n")
