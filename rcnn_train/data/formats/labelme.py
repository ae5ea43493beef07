"""LabelMe: one JSON file for each image."""

import math
from functools import partial
from pathlib import Path

from rcnn_train.data.collector import ALL_CLASSES, Box, Collector, LabelledImage, enclose_points
from rcnn_train.data.parsing import JsonObject, read_json, visit_json_objects
from rcnn_train.data.paths import parse_path
from rcnn_train.data.problems import MalformedError, Problem
from rcnn_train.data.values import parse_flag, parse_image_size, parse_name, parse_points

_AREA_SHAPES = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")


def read_labelme(files: list[Path], collector: Collector) -> None:
    """Add the image of each LabelMe file among the JSON `files` to `collector`."""
    file_index = collector.file_index
    for file in files:
        document = read_json(file)
        if not isinstance(document, dict) or not {"shapes", "imagePath"} & document.keys():
            collector.problems.add(Problem.SKIPPED_FILE, file)
            continue
        boxes: dict[object, Box] = {}
        visit_json_objects(file, document, "shapes", partial(_add_shape, boxes, file, collector))
        try:
            size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
            image_name = parse_name(document.get("imagePath") or file.stem, "imagePath")
        except MalformedError as error:
            raise error.with_location(file) from None
        # The label file's name takes precedence, because `imagePath` is stale after files are renamed.
        name, alias = (
            (image_name, "") if parse_path(image_name).stem == file.stem else (file.stem, image_name)
        )
        labels = LabelledImage(file, list(boxes.values()), size)
        collector.add_image_by_name(name, file_index.infer_split(file), labels, alias)
    if len(files) > 1:
        collector.report_unlabelled_images()


def _add_shape(boxes: dict[object, Box], file: Path, collector: Collector, shape: JsonObject) -> None:
    """Add the box of `shape` to `boxes`. Shapes with the same label and `group_id` form one object."""
    shape_type, points = str(shape.get("shape_type") or "polygon").strip().lower(), shape.get("points")
    if shape_type not in _AREA_SHAPES:
        collector.problems.add(Problem.NOT_A_BOX, file)
        return
    xs, ys = parse_points(points)
    if shape_type == "circle":
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        xs, ys = [xs[0] - radius, xs[0] + radius], [ys[0] - radius, ys[0] + radius]
    class_name, group_id = parse_name(shape.get("label"), "label"), shape.get("group_id")
    label = ALL_CLASSES if class_name == "__ignore__" else collector.register_class(class_name)
    key = len(boxes) if group_id in (None, "") else (label, str(group_id))
    difficult = parse_flag(shape.get("difficult"), "difficult")
    if part := boxes.get(key):
        xs, ys, difficult = [*xs, part.x1, part.x2], [*ys, part.y1, part.y2], difficult or part.difficult
    boxes[key] = enclose_points(xs, ys, label)._replace(crowd=label == ALL_CLASSES, difficult=difficult)
