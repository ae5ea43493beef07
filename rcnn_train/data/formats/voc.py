"""Pascal VOC: one XML file for each image, with or without `ImageSets`."""

from pathlib import Path

from rcnn_train.data.collector import Box, Collector, LabelledImage, enclose_points
from rcnn_train.data.file_index import has_image_suffix
from rcnn_train.data.formats.image_sets import ImageSets
from rcnn_train.data.geometry import enclose_rotated_rectangle
from rcnn_train.data.parsing import XmlElement, read_xml
from rcnn_train.data.paths import parse_path
from rcnn_train.data.problems import MalformedError, Problem
from rcnn_train.data.values import parse_flag, parse_image_size, parse_name, parse_number

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(files: list[Path], collector: Collector) -> None:
    """Add the image of each VOC file among the XML `files` to `collector`."""
    image_sets = ImageSets(collector)
    for file in files:
        root = read_xml(file)
        if root.tag != "annotation":
            collector.problems.add(Problem.SKIPPED_FILE, file)
            continue
        boxes = []
        element = root
        try:
            size = parse_image_size(root.find_text("size", "width"), root.find_text("size", "height"))
            for element in root.find_all("object"):
                boxes.append(_parse_box(element, collector))
        except MalformedError as error:
            raise error.with_location(file, _find_error_line(element, error)) from None

        # The XML file's name takes precedence, because <filename> is stale after files are renamed.
        declared = Path(parse_path(root.find_text("filename")).name)
        name = file.stem + (declared.suffix if has_image_suffix(declared) else "")
        for split in image_sets.get_splits(file):
            collector.add_image_by_name(name, split, LabelledImage(file, boxes, size), alias=declared.name)
    if len(files) > 1:
        collector.report_unlabelled_images()
        image_sets.report_unused_entries()


def _parse_box(element: XmlElement, collector: Collector) -> Box:
    label = collector.register_class(parse_name(element.find_text("name"), "the object's <name>"))
    difficult = parse_flag(element.find_text("difficult"), "<difficult>")
    if not element.find_all("bndbox") and (points := element.find_all("polygon", "pt")):
        xs, ys = ([parse_number(point.find_text(axis), f"<{axis}>") for point in points] for axis in "xy")
        return enclose_points(xs, ys, label)._replace(difficult=difficult)
    # VOC counts pixels from 1, but most tools that write it count from 0, so nothing is subtracted.
    x1, y1, x2, y2 = (parse_number(element.find_text("bndbox", corner), f"<{corner}>") for corner in _CORNERS)
    for attribute in element.find_all("attributes", "attribute"):
        if attribute.find_text("name") == "rotation":  # CVAT gives the rectangle before its rotation.
            degrees = parse_number(attribute.find_text("value") or 0, "rotation")
            x1, y1, x2, y2 = enclose_rotated_rectangle((x1, y1, x2, y2), degrees)
    return Box(x1, y1, x2, y2, label, difficult=difficult)


def _find_error_line(element: XmlElement, error: MalformedError) -> int:
    """Return the line number of the tag that `error` names, or else of `element`."""
    fields = element.children + [corner for box in element.find_all("bndbox") for corner in box.children]
    return next((field for field in fields if str(error).startswith(f"<{field.tag}>")), element).line_number
