"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

import math
import reprlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from rcnn_train.data.collector import Box, Collector, LabelledImage, enclose_points
from rcnn_train.data.file_index import has_image_suffix
from rcnn_train.data.geometry import Corners, enclose_ellipse, enclose_rotated_rectangle
from rcnn_train.data.parsing import JsonObject, read_json
from rcnn_train.data.paths import parse_image_name
from rcnn_train.data.problems import DataError, MalformedError, Problem
from rcnn_train.data.values import parse_image_size, parse_integer, parse_name, parse_number, parse_points

_GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "vertices", "rle")


def read_label_studio(files: list[Path], collector: Collector) -> None:
    """Add the image of each annotated task in the JSON `files` to `collector`."""
    for file in files:
        document = read_json(file)
        split = collector.file_index.infer_file_split(file)
        for index, task in enumerate(
            _group_tasks(file, document if isinstance(document, list) else [document])
        ):
            try:
                _add_task(task, file, split, collector)
            except MalformedError as error:
                raise DataError(f"{file}: task {reprlib.repr(task.get('id', index + 1))}: {error}") from None


def _group_tasks(file: Path, records: list[Any]) -> list[JsonObject]:
    """Return `records` as full tasks. JSON-MIN has a flat record for each annotation of a task."""
    tasks: dict[object, JsonObject] = {}
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise DataError(f"{file}: item {index} is not a Label Studio task: {reprlib.repr(record)}")
        if isinstance(record.get("data"), dict):
            tasks[index] = record
        elif isinstance(record.get("task"), dict):  # A target storage has one annotation with its task.
            tasks[index] = record["task"] | {"annotations": [record]}
        else:
            results = [
                region | {"value": region}
                for regions in record.values()
                if isinstance(regions, list)
                for region in regions
                if isinstance(region, dict)
            ]
            task = {"id": record.get("id", index + 1), "data": record, "annotations": []}
            task = tasks.setdefault(str(record["id"]) if "id" in record else index, task)
            if results or record.get("annotation_id"):
                task["annotations"].append(record | {"result": results})
    return list(tasks.values())


def _add_task(task: JsonObject, file: Path, split: str, collector: Collector) -> None:
    annotations = [
        annotation
        for annotation in _parse_objects(task.get("annotations") or task.get("completions"), "annotations")
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    annotation = max(reversed(annotations), key=_rank_annotation, default={})
    results = _parse_objects(annotation.get("result"), "result")
    regions = _merge_results(results)
    names = _find_image_names(task.get("data"), {str(region.get("to_name")) for region in regions})
    location = f"{names[0]} (in {file.name})"
    if not annotations:
        collector.problems.add(Problem.UNLABELLED, location, len(names))
        return
    if len(annotations) > 1:
        collector.problems.add(Problem.SEVERAL_ANNOTATIONS, location)
    images = [LabelledImage(file, [], is_normalized=True) for _ in names]
    for region in regions:
        index = parse_integer(region.get("item_index") or 0, "item_index")
        if not 0 <= index < len(images):
            raise MalformedError(f"item_index is {index}, but the task has {len(images)} images")
        size = parse_image_size(region.get("original_width"), region.get("original_height"))
        images[index] = images[index]._replace(declared_size=size or images[index].declared_size)
        if not (corners := _enclose_region(region, size)):
            collector.problems.add(Problem.MASK_ONLY if "rle" in region else Problem.NOT_A_BOX, location)
        elif not (class_names := _list_class_names(region)):
            collector.problems.add(Problem.NO_CLASS, location)
        else:
            images[index].boxes.extend(Box(*corners, collector.register_class(name)) for name in class_names)
    for name, image in zip(names, images, strict=True):
        collector.add_image_by_name(name, split, image)


def _rank_annotation(annotation: JsonObject) -> tuple[bool, str]:
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return bool(annotation.get("ground_truth")), str(timestamp)


def _parse_objects(value: Any, field: str) -> list[JsonObject]:
    if value and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise MalformedError(f"{field} must be a list of objects, not {reprlib.repr(value)}")
    return value or []


def _merge_results(results: list[JsonObject]) -> list[JsonObject]:
    """Return one flat object for each region. Its shape and its class may be two results with one id."""
    regions: dict[str, JsonObject] = defaultdict(dict)
    for result in results:
        if isinstance(value := result.get("value"), dict):
            if "sequence" in value:
                raise MalformedError(
                    "Label Studio's video tracks are not supported; label the frames as images"
                )
            geometry = [value.get(key) for key in _GEOMETRY_KEYS]
            # JSON-MIN has no ids. Two labelled results are two objects, even at the same coordinates.
            key = str((result.get("id"), result.get("item_index"), geometry))
            if _list_labels(regions[key]) and _list_labels(value):
                key += str(len(regions))
            regions[key] |= result | value
    return [region for region in regions.values() if region.keys() & _GEOMETRY_KEYS]


def _find_image_names(data: Any, target_names: set[str]) -> list[str]:
    """Return the image, or the list of images, in the task's `data` that the regions are drawn on."""
    candidates = {}
    for key, value in data.items() if isinstance(data, dict) else ():
        names = value if isinstance(value, list) else [value]
        is_text = bool(names) and all(isinstance(name, str) for name in names)
        if is_text and (key == "image" or all(has_image_suffix(parse_image_name(name)) for name in names)):
            candidates[key] = names
    keys = list(candidates)
    if len(keys) > 1 and len(target_names) < 2:
        keys = [key for key in keys if key in (target_names or {"image"})]
    if len(keys) != 1:
        raise MalformedError(f"data must have one image field, but has {reprlib.repr(list(candidates))}")
    return [parse_name(name, keys[0]) for name in candidates[keys[0]]]


def _list_labels(region: JsonObject) -> list[Any]:
    lists = (value for key, value in region.items() if key.endswith("labels") and isinstance(value, list))
    return [name for names in lists for name in names]


def _list_class_names(region: JsonObject) -> list[str]:
    choices = region.get("choices")
    names = _list_labels(region) or (choices if isinstance(choices, list) else [])
    return [parse_name(name, "a label") for name in names]


def _enclose_region(region: JsonObject, size: tuple[int, int] | None) -> Corners | None:
    """Return the region's xyxy box in fractions of the image's size, or None if it encloses nothing."""
    if "points" in region:
        xs, ys = parse_points(region["points"])
        return enclose_points([x / 100 for x in xs], [y / 100 for y in ys], label=0)[:4]
    if "height" not in region and "radiusX" not in region:
        return None
    degrees = parse_number(region.get("rotation") or 0, "rotation")
    if degrees and not size:
        raise MalformedError("a rotated region needs original_width and original_height")
    # A rotation preserves lengths in pixels, and not in percentages.
    image_width, image_height = size or (1, 1)

    def parse_pair(x_key: str, y_key: str) -> tuple[float, float]:
        x, y = parse_number(region.get(x_key), x_key), parse_number(region.get(y_key), y_key)
        return x * image_width / 100, y * image_height / 100

    x, y = parse_pair("x", "y")
    if "radiusX" in region:
        x1, y1, x2, y2 = enclose_ellipse(x, y, *parse_pair("radiusX", "radiusY"), degrees)
    else:  # A rectangle rotates clockwise about its top left corner.
        rx, ry = (side / 2 for side in parse_pair("width", "height"))
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        x, y = x + rx * cos - ry * sin, y + rx * sin + ry * cos
        x1, y1, x2, y2 = enclose_rotated_rectangle((x - rx, y - ry, x + rx, y + ry), degrees)
    return x1 / image_width, y1 / image_height, x2 / image_width, y2 / image_height
