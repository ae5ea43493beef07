"""KITTI's object labels: one text file for each image, as KITTI itself, CVAT and NVIDIA TAO write them."""

import re
from pathlib import Path

from rcnn_train.data.collector import ALL_CLASSES, Box, Collector, LabelledImage
from rcnn_train.data.formats.image_sets import ImageSets
from rcnn_train.data.formats.yolo_labels import is_auxiliary_file
from rcnn_train.data.parsing import read_rows
from rcnn_train.data.problems import MalformedError, Problem
from rcnn_train.data.values import is_number, parse_name, parse_number

_NUMBER_COUNT = 14
"""The values after the class: truncation, occlusion, alpha, the 2D box and seven for the 3D box."""


def read_kitti(files: list[Path], collector: Collector) -> None:
    """Add the image of each label file among `files` to `collector`."""
    file_index = collector.file_index
    files = [file for file in files if not is_auxiliary_file(file)]
    # KITTI's test list names the images of `testing`, which have the same numbers as those of `training`.
    is_official_layout = all(file.parent.parent.name == "training" for file in files)
    image_sets = ImageSets(collector, ignored_list="test" if is_official_layout else None)
    for file in files:
        boxes = []
        for line_number, fields in read_rows(file):
            try:
                boxes.append(_parse_row(fields, file, collector))
            except MalformedError as error:
                raise error.with_location(file, line_number) from None
        # `label_2` belongs to `image_2`. The other camera's `image_3` has the same file names.
        camera = re.fullmatch(r"label(_\d+)", file.parent.name)
        directory = f"image{camera[1]}/" if camera and file_index.has_directory(f"image{camera[1]}") else ""
        for split in image_sets.get_splits(file):
            collector.add_image_by_name(directory + file.stem, split, LabelledImage(file, boxes))
    collector.report_unlabelled_images()
    image_sets.report_unused_entries()


def _parse_row(fields: list[str], file: Path, collector: Collector) -> Box:
    # CVAT writes a class name that has spaces without quotes.
    name_length = next((index for index in range(1, len(fields)) if is_number(fields[index])), len(fields))
    name, numbers = " ".join(fields[:name_length]), fields[name_length:]
    if len(numbers) not in (_NUMBER_COUNT, _NUMBER_COUNT + 1):
        raise MalformedError(f"{len(numbers) + 1} values, where a KITTI row has 15, or 16 with a score")
    if len(numbers) > _NUMBER_COUNT:
        # The extra value may instead be the end of a name such as `class 2`, which shifts every column.
        if not (is_number(numbers[1]) and parse_number(numbers[1], "occluded").is_integer()) or (
            parse_number(numbers[0], "truncated") > 1
        ):
            raise MalformedError("truncated must be 0 to 1 and occluded an integer; is a class name split?")
        collector.problems.add(Problem.EXTRA_VALUES, f"{file.parent} (a score)")
    corners = zip(numbers[3:7], ("left", "top", "right", "bottom"), strict=True)
    x1, y1, x2, y2 = (parse_number(value, field) for value, field in corners)
    if name.lower() == "dontcare":
        return Box(x1, y1, x2, y2, ALL_CLASSES, crowd=True)
    return Box(x1, y1, x2, y2, collector.register_class(parse_name(name, "the class")))
