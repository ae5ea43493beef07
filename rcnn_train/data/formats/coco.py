"""COCO JSON, as COCO itself, Roboflow, CVAT, Label Studio and `rcnn label` write it."""

import reprlib
from pathlib import Path
from typing import Any

from rcnn_train.data.collector import Box, Collector, LabelledImage, enclose_points
from rcnn_train.data.geometry import Corners, enclose_rotated_rectangle
from rcnn_train.data.parsing import JsonObject, read_json, visit_json_objects
from rcnn_train.data.problems import DataError, MalformedError, Problem
from rcnn_train.data.values import parse_flag, parse_image_size, parse_integer, parse_name, parse_number

LABELS_VERSION = 1
"""The version of the `rcnn_edge` record that `rcnn label` writes in `info`."""

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_", "labels_")
_BACKGROUND_NAMES = ("background", "_background_", "__background__")


def read_coco(files: list[Path], collector: Collector) -> None:
    """Add the images of the JSON `files` to `collector`. A file's directory or name gives its split."""
    if any(file.name.startswith("instances_") for file in files):
        files = [file for file in files if not file.name.startswith(_OTHER_TASK_PREFIXES)]
    splits = {file: collector.file_index.infer_file_split(file) for file in files}
    # The training file is read first, so that its class ids take precedence.
    for file in sorted(files, key=lambda file: splits[file] != "train"):
        _CocoReader(file, collector).read_file(splits[file])


def _parse_id(value: Any, field: str) -> str:
    """Parse an image or video id, which tools write as a number or as text."""
    if type(value) is int:
        return str(value)
    return parse_name(int(value) if isinstance(value, float) and value.is_integer() else value, field)


class _CocoReader:
    def __init__(self, path: Path, collector: Collector) -> None:
        self.path, self.collector = path, collector
        self.class_names: dict[int, str] = {}
        self.labels: dict[int, int] = {}
        self.images: dict[str, tuple[str, LabelledImage]] = {}
        """The file name and the labels for each image id."""

    def read_file(self, split: str) -> None:
        document = read_json(self.path)
        if not isinstance(document, dict):
            raise DataError(f"{self.path} is not COCO JSON: it needs images, annotations and categories")
        self._read_info(document.get("info"))
        visit_json_objects(self.path, document, "categories", self._read_category)
        visit_json_objects(self.path, document, "images", self._read_image)
        visit_json_objects(self.path, document, "annotations", self._read_annotation)
        visit_json_objects(self.path, document, "categories", self._register_unused_category)
        for file_name, image in self.images.values():
            self.collector.add_image_by_name(file_name, split, image)

    def _read_info(self, info: Any) -> None:
        record = info.get("rcnn_edge") if isinstance(info, dict) else None
        if isinstance(record, dict):
            if record.get("version") != LABELS_VERSION:
                raise DataError(f"{self.path} comes from a newer release of rcnn-edge; upgrade to read it")
            self.collector.teacher = str(record.get("teacher"))

    def _read_category(self, category: JsonObject) -> None:
        class_id, name = parse_integer(category.get("id"), "id"), parse_name(category.get("name"), "name")
        if self.class_names.setdefault(class_id, name) != name:
            raise MalformedError(f"id {class_id} is both {self.class_names[class_id]!r} and {name!r}")

    def _register_unused_category(self, category: JsonObject) -> None:
        # Roboflow lists the project itself as category 0, and some converters list the background.
        class_id = parse_integer(category["id"], "id")
        is_project = class_id == 0 and category.get("supercategory") == "none" and len(self.class_names) > 1
        if not is_project and self.class_names[class_id].lower() not in _BACKGROUND_NAMES:
            self.collector.register_class(self.class_names[class_id], class_id)

    def _read_image(self, image: JsonObject) -> None:
        image_id = _parse_id(image.get("id"), "id")
        if image_id in self.images:
            raise MalformedError(f"id {image_id} is already that of {self.images[image_id][0]}")
        video_id = image.get("video_id")
        video_key = None if video_id is None else (self.path, _parse_id(video_id, "video_id"))
        # LVIS gives only a URL, whose last parts are the image's directory and name.
        file_name = parse_name(image.get("file_name") or image.get("coco_url"), "file_name")
        size = parse_image_size(image.get("width"), image.get("height"))
        self.images[image_id] = file_name, LabelledImage(self.path, [], size, video_key, image["id"])

    def _read_annotation(self, annotation: JsonObject) -> None:
        image_id = _parse_id(annotation.get("image_id"), "image_id")
        class_id = parse_integer(annotation.get("category_id"), "category_id")
        if image_id not in self.images:
            raise MalformedError(f"no image has the id {image_id}")
        if class_id not in self.labels:
            if class_id not in self.class_names:
                raise MalformedError(f"no category has the id {class_id}")
            self.labels[class_id] = self.collector.register_class(self.class_names[class_id], class_id)
        if (corners := _parse_corners(annotation)) is None:
            is_mask = isinstance(annotation.get("segmentation"), dict)
            self.collector.problems.add(Problem.MASK_ONLY if is_mask else Problem.NOT_A_BOX, self.path)
            return
        crowd = parse_flag(annotation["iscrowd"], "iscrowd") if annotation.get("iscrowd") else False
        difficult = parse_flag(annotation["difficult"], "difficult") if annotation.get("difficult") else False
        area = parse_number(annotation.get("area") or 0, "area")
        self.images[image_id][1].boxes.append(Box(*corners, self.labels[class_id], crowd, difficult, area))


def _parse_corners(annotation: JsonObject) -> Corners | None:
    """Return xyxy from `bbox` or from polygons, or None for an annotation with only a mask or keypoints."""
    bbox, segmentation = annotation.get("bbox"), annotation.get("segmentation")
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = (parse_number(value, "bbox") for value in bbox)
        corners, attributes = (x, y, x + width, y + height), annotation.get("attributes")
        # CVAT gives a rectangle before its rotation. The bbox of a polygon or mask already encloses it.
        if isinstance(attributes, dict) and attributes.get("rotation") and not segmentation:
            return enclose_rotated_rectangle(corners, parse_number(attributes["rotation"], "rotation"))
        return corners
    if not bbox and isinstance(segmentation, list) and all(isinstance(part, list) for part in segmentation):
        coordinates = [parse_number(value, "segmentation") for polygon in segmentation for value in polygon]
        if len(coordinates) >= 4:
            return enclose_points(coordinates[0::2], coordinates[1::2], label=0)[:4]
    if not bbox and (segmentation or annotation.get("keypoints")):
        return None
    raise MalformedError(f"bbox must be [x, y, width, height], not {reprlib.repr(bbox)}")
