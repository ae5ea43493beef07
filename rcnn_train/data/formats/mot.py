"""MOTChallenge sequences: a `gt.txt` with a row for each box, and a directory of numbered frames."""

import re
from collections import defaultdict
from pathlib import Path

from rcnn_train.data.collector import ALL_CLASSES, Box, Collector, LabelledImage
from rcnn_train.data.file_index import has_image_suffix
from rcnn_train.data.formats.class_list import read_class_list
from rcnn_train.data.parsing import read_assignments, read_rows
from rcnn_train.data.paths import find_file, parse_path
from rcnn_train.data.problems import DataError, MalformedError, Problem
from rcnn_train.data.values import is_number, parse_image_size, parse_integer, parse_name, parse_number

_STANDARD_CLASSES = dict(
    enumerate(
        (
            *("pedestrian", "person on vehicle", "car", "bicycle", "motorbike", "non motorized vehicle"),
            *("static person", "distractor", "occluder", "occluder on the ground", "occluder full"),
            *("reflection", "crowd"),
        ),
        1,
    )
)
_PERSON_CLASS_IDS = (1, 2, 7, 8, 12, 13)
"""The standard classes that look like a pedestrian, so that a detection of one is not an error."""
_COLUMNS = ("frame", "id", "left", "top", "width", "height")
_FRAME_STEM = re.compile(r"(?:frame[_-]?)?(\d{1,15})", re.IGNORECASE)


def read_mot(files: list[Path], collector: Collector) -> None:
    """Add the frames of the sequence of each ground-truth file among `files` to `collector`."""
    for file in files:
        _SequenceReader(file, collector).read_sequence(is_only_sequence=len(files) == 1)


class _SequenceReader:
    def __init__(self, path: Path, collector: Collector) -> None:
        self.path, self.collector = path, collector
        self.directory = path.parent.parent if path.parent.name.lower() == "gt" else path.parent
        self.info_file = find_file([self.directory / "seqinfo.ini"])
        self.info = read_assignments(self.info_file) if self.info_file else {}
        class_list = find_file([path.with_name("labels.txt")])
        names = read_class_list(class_list, collector.problems) if class_list else {}
        self.custom_classes = {index + 1: name for index, name in names.items()}
        """The names in the `labels.txt` that CVAT writes, by class id."""

    def read_sequence(self, is_only_sequence: bool) -> None:
        collector, boxes_by_frame = self.collector, self._read_boxes()
        try:
            size = parse_image_size(self.info.get("imwidth"), self.info.get("imheight"))
            directory_name = parse_name(self.info.get("imdir", "img1"), "imDir")
        except MalformedError as error:
            raise error.with_location(self.info_file or self.path) from None
        frames = self._find_frames(directory_name, is_only_sequence)
        if 0 in frames and 0 not in boxes_by_frame:
            collector.problems.add(Problem.FRAME_ORDER, f"{self.path} (frame 1 is {frames[0].name})")
            frames = {number + 1: path for number, path in frames.items()}
        split = collector.file_index.infer_split(self.path)
        for number in sorted(frames.keys() | boxes_by_frame.keys()):
            if number in frames:
                labels = LabelledImage(self.path, boxes_by_frame.get(number, []), size, video_key=self.path)
                collector.add_image(frames[number], split, labels)
            else:
                collector.problems.add(Problem.MISSING, f"frame {number} (in {self.path})")

    def _read_boxes(self) -> dict[int, list[Box]]:
        boxes_by_frame: dict[int, list[Box]] = defaultdict(list)
        for line_number, fields in read_rows(self.path):
            try:
                if not boxes_by_frame and sum(map(is_number, fields)) < min(len(fields), 3):
                    _check_header(fields)
                    continue
                boxes = boxes_by_frame[parse_integer(fields[0], "frame")]
                if box := self._parse_row(fields):
                    boxes.append(box)
            except MalformedError as error:
                raise error.with_location(self.path, line_number) from None
        return boxes_by_frame

    def _parse_row(self, fields: list[str]) -> Box | None:
        if not 6 <= len(fields) <= 10:
            raise MalformedError(f"{len(fields)} values, where a MOT row has 6 to 10")
        x, y, width, height = map(parse_number, fields[2:6], _COLUMNS[2:])
        corners = x, y, x + width, y + height
        is_ignored = len(fields) > 6 and parse_number(fields[6], "the flag") == 0
        # The last three of MOT15's ten values are a position in the world, and not a class and a visibility.
        has_class = len(fields) in (8, 9) or (len(fields) == 10 and bool(self.custom_classes))
        class_id = parse_integer(fields[7], "the class") if has_class else -1
        class_names = self.custom_classes or _STANDARD_CLASSES
        if class_id == -1:
            if len(self.custom_classes) > 1:
                self.collector.problems.add(Problem.NO_CLASS, self.path)
                return None
            class_id = 1
        if class_id not in class_names:
            hint = "list the class names in labels.txt beside it"
            raise MalformedError(f"class {class_id} is not between 1 and {len(class_names)}; {hint}")
        if is_ignored and not self.custom_classes:
            if class_id in _PERSON_CLASS_IDS:
                return Box(*corners, ALL_CLASSES, crowd=True)
            self.collector.problems.add(Problem.EXCLUDED, f"{class_names[class_id]} (in {self.path})")
            return None
        # CVAT writes a visibility of 0 for a partly occluded object, and MOTChallenge for an invisible one.
        has_visibility = len(fields) == 9 and not self.custom_classes
        is_invisible = has_visibility and parse_number(fields[8], "the visibility") == 0
        label = self.collector.register_class(class_names[class_id], class_id)
        return Box(*corners, label, crowd=is_ignored, difficult=is_invisible)

    def _find_frames(self, directory_name: str, is_only_sequence: bool) -> dict[int, Path]:
        """Return the sequence's images by the number in their name."""
        roots = [self.directory]
        if images := self.collector.file_index.image_directory:
            root = self.collector.file_index.root
            nested = [self.directory.relative_to(root)] if root in self.directory.parents else []
            roots = [images / name for name in (*nested, Path(self.directory.name))]
            roots += [images] if is_only_sequence else []
        names = (parse_path(directory_name), Path("images"), Path())
        for directory in (root / name for root in roots for name in names):
            paths = [path for path in sorted(directory.glob("[!.]*")) if has_image_suffix(path)]
            frames: dict[int, Path] = {}
            for path in paths:
                if not (match := _FRAME_STEM.fullmatch(path.stem)):
                    self.collector.problems.add(Problem.UNLABELLED, path)
                elif (first_path := frames.setdefault(int(match[1]), path)) != path:
                    raise DataError(f"{self.path}: {first_path} and {path.name} have the same frame number")
            if paths and not frames:
                raise DataError(f"{self.path}: the images in {directory} need names such as 000001.jpg")
            if frames:
                return frames
        return {}


def _check_header(fields: list[str]) -> None:
    """Accept a title above the rows, or a header that names the columns in MOT's order."""
    patterns = ("frame", "id|track", "left|x", "top|y", "w", "h")
    pairs = zip(patterns, fields, strict=False)
    if len(fields) >= len(_COLUMNS) and not all(re.search(pattern, name.lower()) for pattern, name in pairs):
        raise MalformedError(f"the first columns must be {', '.join(_COLUMNS)}")
