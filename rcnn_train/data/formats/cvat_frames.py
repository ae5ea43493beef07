"""Maps the frame numbers of CVAT's tracks to image names, which its XML for video does not have."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from rcnn_train.data.collector import Collector
from rcnn_train.data.parsing import XmlElement
from rcnn_train.data.problems import MalformedError, Problem
from rcnn_train.data.values import parse_image_size, parse_integer

_EXPORT_HINT = "export the labels as 'CVAT for images', which names each image"
_VIDEO_FRAME_STEM = re.compile(r"frame_(\d{1,15})")


class Task(NamedTuple):
    """A task or a job in the file's `meta`."""

    subset: str
    mode: str = ""
    """`interpolation` for a video, and `annotation` for a task that was made of images."""
    frames: range | None = None
    """The frame numbers that its tracks use, if the file gives its size."""
    frame_size: tuple[int, int] | None = None


def parse_tasks(root: XmlElement) -> dict[str, Task]:
    """Return a project's tasks by id, or the file's one task or job under the id ""."""
    project_tasks = root.find_all("meta", "project", "tasks", "task")
    elements = project_tasks or [*root.find_all("meta", "task"), *root.find_all("meta", "job")][:1]
    tasks, offsets = {}, Counter[str]()
    for element in elements:
        subset, frames = element.find_text("subset"), None
        if size := element.find_text("size"):
            step = parse_integer(element.find_text("frame_filter").partition("=")[2] or 1, "<frame_filter>")
            start = offsets[subset] + parse_integer(element.find_text("start_frame") or 0, "<start_frame>")
            frames = range(start, start + max(step, 1) * parse_integer(size, "<size>"), max(step, 1))
            offsets[subset] = frames.stop  # A project numbers the frames of a subset's tasks consecutively.
        sizes = [*element.find_all("original_size"), *root.find_all("meta", "original_size")]
        frame_size = parse_image_size(*map(sizes[0].find_text, ("width", "height"))) if sizes else None
        task_id = element.find_text("id") if project_tasks else ""
        tasks[task_id] = Task(subset, element.find_text("mode"), frames, frame_size)
    return tasks


def map_frames(task: Task, tasks: list[Task], label_file: Path, collector: Collector) -> dict[int, Path]:
    """Return the existing images of `task`, which is one of the file's `tasks`, by frame number."""
    paths = _list_subset_images(task, tasks, label_file, collector)
    peers = [other for other in tasks if other.subset == task.subset]
    numbers = {path: int(match[1]) for path in paths if (match := _VIDEO_FRAME_STEM.fullmatch(path.stem))}
    if task.mode == "annotation":
        if sum(peer.mode == "annotation" for peer in peers) > 1:
            raise MalformedError(f"several tasks of images share the subset {task.subset!r}; {_EXPORT_HINT}")
        video_ranges = [peer.frames for peer in peers if peer.mode != "annotation" and peer.frames]
        paths = [path for path in paths if not any(numbers.get(path, -1) in each for each in video_ranges)]
        return _map_images_by_order(task, paths, label_file, collector)
    if (frames := task.frames) and len(peers) == 1:
        present_numbers = set(numbers.values())
        if frames[0] not in present_numbers and frames[-1] + 1 in present_numbers:
            raise MalformedError(
                f"the frames are {frames[0]} to {frames[-1]}, but the images are numbered from 1 higher; "
                "extract them again (FFmpeg: -start_number 0), or export the task with its images"
            )
    images: dict[int, Path] = {}
    for path, number in numbers.items():
        is_in_task = number in frames if frames else len(peers) == 1
        if is_in_task and (first_path := images.setdefault(number, path)) != path:
            raise MalformedError(f"frame {number} could be {first_path} or {path}; use the images option")
    return images


def _list_subset_images(task: Task, tasks: list[Task], label_file: Path, collector: Collector) -> list[Path]:
    file_index = collector.file_index
    roots = [file_index.image_directory or label_file.parent / "images"]
    roots += [] if file_index.image_directory else [label_file.parent]
    directories = [root / task.subset for root in roots]
    if len({other.subset for other in tasks}) == 1:
        directories += roots
        if file_index.image_root != file_index.root or len(file_index.list_files(".xml")) == 1:
            directories.append(file_index.image_root)
    for directory in directories:
        prefix = directory.parts
        if paths := [path for path in file_index.image_paths if path.parts[: len(prefix)] == prefix]:
            return paths
    return []


def _map_images_by_order(task: Task, paths: list[Path], file: Path, collector: Collector) -> dict[int, Path]:
    """CVAT sorts a task's images by name unless its creator chose another order, which is not exported."""
    if not paths:
        return {}
    paths, frames = sorted(paths, key=str), task.frames
    if frames and len(paths) != len(frames) and len(paths) == frames[-1] + 1:
        paths = paths[frames.start :: frames.step]  # These are the uploaded images, before the frame filter.
    if not frames or len(paths) != len(frames):
        expected = f"{len(frames):,}" if frames else "an unknown number of"
        raise MalformedError(f"the task has {expected} images, but {len(paths):,} are found; {_EXPORT_HINT}")
    if paths != sorted(paths, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), str(path))):
        raise MalformedError(f"the images' alphabetical and numerical orders differ; {_EXPORT_HINT}")
    collector.problems.add(Problem.FRAME_ORDER, f"{file} (frame {frames[0]} is {paths[0].name})")
    return dict(zip(frames, paths, strict=True))
