"""CVAT's XML, for images and for video."""

from collections import defaultdict
from pathlib import Path

from rcnn_train.data.collector import Box, Collector, LabelledImage, enclose_points
from rcnn_train.data.formats.cvat_frames import Task, map_frames, parse_tasks
from rcnn_train.data.geometry import enclose_ellipse, enclose_rotated_rectangle
from rcnn_train.data.parsing import XmlElement, read_xml
from rcnn_train.data.paths import parse_path
from rcnn_train.data.problems import MalformedError, Problem
from rcnn_train.data.split_names import NO_SPLIT
from rcnn_train.data.values import parse_flag, parse_image_size, parse_integer, parse_name, parse_number


def read_cvat(files: list[Path], collector: Collector) -> None:
    """Add the images or video frames of the XML `files` to `collector`."""
    for file in files:
        _CvatReader(file, collector).read_file()


class _CvatReader:
    def __init__(self, path: Path, collector: Collector) -> None:
        self.path, self.collector = path, collector
        self.root = read_xml(path)
        self.line_number = self.root.line_number
        """The line of the element that is being parsed, for error messages."""
        self.split = collector.file_index.infer_file_split(path, prefer_name=True)
        self.jobs = [*self.root.find_all("meta", "task"), *self.root.find_all("meta", "job")]

    def read_file(self) -> None:
        scopes = [*self.root.find_all("meta", "project"), *self.jobs]
        labels = [label for scope in scopes for label in scope.find_all("labels", "label")]
        labels = [label for label in labels if label.find_text("type") not in ("tag", "points", "polyline")]
        try:
            for class_id, label in enumerate(labels, 1):
                self.line_number = label.line_number
                class_name = parse_name(label.find_text("name"), "the label's name")
                self.collector.register_class(class_name, class_id)
            tasks = parse_tasks(self.root)
            self._read_images(tasks)
            if self.root.find_all("track"):
                self._read_tracks(tasks)
        except MalformedError as error:
            raise error.with_location(self.path, self.line_number) from None

    def _read_images(self, tasks: dict[str, Task]) -> None:
        for image in self.root.find_all("image"):
            self.line_number, attributes = image.line_number, image.attributes
            file_name, task_id = parse_name(attributes.get("name"), "name"), attributes.get("task_id", "")
            task, subset = tasks.get(task_id) or tasks.get("") or Task(""), attributes.get("subset", "")
            size = parse_image_size(attributes.get("width"), attributes.get("height"))
            boxes = [box for shape in image.children if (box := self._parse_box(shape, shape))]
            video_key = (self.path, task_id) if task.mode == "interpolation" else None
            labels = LabelledImage(self.path, boxes, size, video_key)
            split = self._parse_subset(subset or task.subset)
            self.collector.add_image_by_name(str(parse_path(subset) / file_name), split, labels)

    def _read_tracks(self, tasks: dict[str, Task]) -> None:
        boxes: dict[str, dict[int, list[Box]]] = defaultdict(lambda: defaultdict(list))
        is_project = "" not in tasks
        for track in self.root.find_all("track"):
            self.line_number = track.line_number
            task_id = track.attributes.get("task_id", "") if is_project else ""
            if not task_id and len(tasks) == 1:
                (task_id,) = tasks
            task = tasks.get(task_id, Task(""))
            tasks[task_id] = task._replace(subset=track.attributes.get("subset", task.subset))
            for shape in track.children:
                self.line_number = shape.line_number
                frame = parse_integer(shape.attributes.get("frame"), "frame")
                if parse_flag(shape.attributes.get("outside"), "outside"):
                    continue
                if task.frames and frame not in task.frames:
                    raise MalformedError(
                        f"frame {frame} is not in its task, which has {task.frames[0]} to {task.frames[-1]}; "
                        "export the labels as 'CVAT for images'"
                    )
                if box := self._parse_box(shape, track):
                    boxes[task_id][frame].append(box)
        self.line_number = self.root.line_number
        tasks = {task_id: task._replace(subset=task.subset or "default") for task_id, task in tasks.items()}
        for task_id, task in tasks.items():
            paths = map_frames(task, list(tasks.values()), self.path, self.collector)
            # The frames that are in no track are background.
            for frame in sorted(paths.keys() | boxes[task_id].keys()):
                labels = LabelledImage(
                    self.path, boxes[task_id][frame], task.frame_size, (self.path, task_id)
                )
                if frame in paths:
                    split = self._parse_subset(task.subset)
                    if split == NO_SPLIT:
                        split = self.collector.file_index.infer_split(paths[frame])
                    self.collector.add_image(paths[frame], split, labels)
                else:
                    self.collector.problems.add(Problem.MISSING, f"frame_{frame:06d} (in {self.path.name})")

    def _parse_subset(self, subset: str) -> str:
        return (
            self.split
            if subset in ("", "default")
            else self.collector.parse_declared_split(subset, self.path)
        )

    def _parse_box(self, shape: XmlElement, label_source: XmlElement) -> Box | None:
        """`label_source` has the `label` attribute: it is `shape` itself or its track."""
        self.line_number = shape.line_number
        if shape.tag not in ("box", "polygon", "ellipse", "mask"):
            if shape.tag != "tag":
                self.collector.problems.add(Problem.NOT_A_BOX, self.path)
            return None
        if not (class_name := label_source.attributes.get("label")):
            self.collector.problems.add(Problem.NO_CLASS, f"{self.path}, line {shape.line_number}")
            return None
        box = _enclose_shape(shape, self.collector.register_class(parse_name(class_name, "label")))
        flags = {flag.attributes.get("name", "").lower(): flag.text for flag in shape.find_all("attribute")}
        crowd = parse_flag(flags.get("is_crowd") or flags.get("iscrowd"), "is_crowd")
        return box._replace(crowd=crowd, difficult=parse_flag(flags.get("difficult"), "difficult"))


def _enclose_shape(shape: XmlElement, label: int) -> Box:
    """Return the axis-aligned bounding box of a box, polygon, ellipse or mask, with its rotation applied."""

    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.attributes.get(name), name) for name in names]

    if shape.tag == "polygon":
        points = [point.partition(",") for point in shape.attributes.get("points", "").split(";")]
        xs = [parse_number(x, "points") for x, _, _ in points]
        ys = [parse_number(y, "points") for _, _, y in points]
        return enclose_points(xs, ys, label)
    if shape.tag == "mask":
        x, y, width, height = parse_attributes("left", "top", "width", "height")
        return Box(x, y, x + width, y + height, label)
    degrees = parse_number(shape.attributes.get("rotation", 0), "rotation")
    if shape.tag == "ellipse":
        x, y, rx, ry = parse_attributes("cx", "cy", "rx", "ry")
        return Box(*enclose_ellipse(x, y, rx, ry, degrees), label)
    x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
    return Box(*enclose_rotated_rectangle((x1, y1, x2, y2), degrees), label)
