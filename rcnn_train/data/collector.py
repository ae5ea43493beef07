"""Collects images and boxes from a format's reader, validates them, and builds a `Dataset`."""

import json
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from rcnn_runtime.boxes import compute_areas
from rcnn_runtime.errors import SourceError
from rcnn_runtime.models.class_names import normalize_class_name
from rcnn_runtime.models.operators import MAX_CLASSES
from rcnn_runtime.pictures import TooLargeError, picture_size, read_image
from rcnn_train.data.classes import assign_unique_ids
from rcnn_train.data.dataset import Dataset
from rcnn_train.data.file_index import FileIndex
from rcnn_train.data.image_matching import ImageMatch, validate_matches
from rcnn_train.data.paths import parse_image_name, strip_upload_prefix
from rcnn_train.data.problems import DataError, MalformedError, Problem, Problems
from rcnn_train.data.split_names import NO_SPLIT, UNKNOWN_SPLIT, parse_split_name

EDGE_TOLERANCE = 0.1
"""The distance in pixels by which a box may cross the image's edge, through rounding, without a report."""
MAX_FRACTION = 2
"""The largest coordinate that is taken for a fraction of the image's size, and not for pixels."""
ALL_CLASSES = -1
"""The label of a region to ignore. It becomes a crowd box of each class."""


class Box(NamedTuple):
    """One labelled object. `label` comes from `Collector.register_class`; `area` is 0 if it is unknown."""

    x1: float
    y1: float
    x2: float
    y2: float
    label: int
    crowd: bool = False
    difficult: bool = False
    area: float = 0


def enclose_points(xs: Sequence[float], ys: Sequence[float], label: int) -> Box:
    """Return the bounding box of the points with the coordinates `xs` and `ys`."""
    return Box(min(xs), min(ys), max(xs), max(ys), label)


class LabelledImage(NamedTuple):
    """The labels of one image, as a reader parses them."""

    label_file: Path
    boxes: list[Box]
    declared_size: tuple[int, int] | None = None
    video_key: object = None
    """A hashable value that is equal for the frames of one video."""
    coco_id: int | str | None = None
    is_normalized: bool = False
    """Whether coordinates are fractions of the image's size."""


class _ImageRecord(NamedTuple):
    path: Path
    label_file: Path
    declared_size: tuple[int, int] | None
    video_id: int
    coco_id: str
    value_slice: slice
    """The image's part of `Collector._box_values`."""
    is_normalized: bool


class Collector:
    """A reader registers classes and adds images and problems; then `build_dataset` is called once."""

    def __init__(self, file_index: FileIndex) -> None:
        self.file_index = file_index
        self.problems = Problems()
        self.teacher: str | None = None
        self.reported_files: set[Path] = set()
        """The label files that are not read and that a problem already names."""
        self._pending_matches: list[ImageMatch] = []
        self._pending_images: list[LabelledImage] = []
        self._label_by_name: dict[str, int] = {}
        self._class_names: list[str] = []
        self._class_ids: list[int | None] = []
        self._images: list[_ImageRecord] = []
        self._index_by_path: dict[Path, int] = {}
        self._split_indices: dict[str, list[int]] = defaultdict(list)
        self._video_ids: dict[object, int] = {}
        self._box_values = array("d")

    def list_label_files(self) -> list[Path]:
        """Return each image's label file, or the image's path if it has none."""
        return [image.label_file for image in self._images]

    def register_class(self, name: str, class_id: int | None = None) -> int:
        """Return the label for boxes of this class. Classes without an id are numbered in name order."""
        if name not in self._label_by_name:
            canonical_name = " ".join(normalize("NFC", name).split())
            if canonical_name not in self._label_by_name:
                if len(self._class_names) == MAX_CLASSES - 1:
                    raise MalformedError(f"more than {MAX_CLASSES - 1:,} classes, which is the limit")
                self._label_by_name[canonical_name] = len(self._class_names)
                self._class_names.append(canonical_name)
                self._class_ids.append(class_id)
            self._label_by_name[name] = self._label_by_name[canonical_name]
        return self._label_by_name[name]

    def parse_declared_split(self, name: str, label_file: Path) -> str:
        """Return the split that `label_file` calls `name`. An unknown name is reported."""
        if (split := parse_split_name(name)) == NO_SPLIT:
            self.problems.add(Problem.UNKNOWN_SPLIT, f"{name} (in {label_file.name})")
            return UNKNOWN_SPLIT
        return split

    def add_image_by_name(self, name: str, split: str, image: LabelledImage, alias: str = "") -> None:
        """Find the image called `name`, or else `alias`. For `NO_SPLIT`, its directories give the split.

        It is added when all names are known, because another name may be a better match for the same file.
        """
        declared, label_file = parse_image_name(name), image.label_file
        path = direct_path = self.file_index.find_declared_image(declared, label_file)
        path = path or self.file_index.search_image(declared, label_file, split)
        if not path and not alias and (original_name := strip_upload_prefix(declared.name)) != declared.name:
            alias = original_name
        if not path and alias:
            path = self.file_index.find_declared_image(parse_image_name(alias), label_file)
            path = path or self.file_index.search_image(parse_image_name(alias), label_file, split)
        if path:
            self._pending_matches.append(ImageMatch(declared, label_file, split, path, bool(direct_path)))
            self._pending_images.append(image)
        else:
            self.problems.add(Problem.MISSING, f"{name} (in {label_file.name})")

    def _add_pending_images(self) -> None:
        matches, images = self._pending_matches, self._pending_images
        self._pending_matches, self._pending_images = [], []
        keep_mask = validate_matches(matches, self.file_index, self.problems)
        for match, image in compress(zip(matches, images, strict=True), keep_mask):
            split = self.file_index.infer_split(match.path) if match.split == NO_SPLIT else match.split
            self.add_image(match.path, split, image)

    def add_image(self, path: Path, split: str, image: LabelledImage) -> None:
        """Add the image at `path`, with all its boxes, to `split`. It may be added to several splits."""
        label_file, boxes, declared_size, video_key, coco_id, is_normalized = image
        values = array("d", chain.from_iterable(boxes))
        index = self._index_by_path.setdefault(path, len(self._images))
        self._split_indices[split].append(index)
        if index == len(self._images):
            value_slice = slice(len(self._box_values), len(self._box_values) + len(values))
            video_ids = self._video_ids
            video_id = -1 if video_key is None else video_ids.setdefault(video_key, len(video_ids))
            id_text = "" if coco_id is None else json.dumps(coco_id)
            self._images.append(
                _ImageRecord(path, label_file, declared_size, video_id, id_text, value_slice, is_normalized)
            )
            self._box_values += values
        elif sorted(values) != sorted(self._box_values[self._images[index].value_slice]):
            if (first_label_file := self._images[index].label_file) != label_file:
                raise DataError(
                    f"{first_label_file} and {label_file} label {path.name} differently; "
                    "name the file or directory that you mean"
                )
            self.problems.add(Problem.RELABELLED, path)

    def report_unlabelled_images(self) -> None:
        """Report the images that were not added but are in a directory with one that was."""
        self._add_pending_images()
        directories = {path.parent for path in self._index_by_path}
        for path in self.file_index.image_paths:
            if path not in self._index_by_path and path.parent in directories:
                self.problems.add(Problem.UNLABELLED, path)

    def build_dataset(self, decode: bool) -> tuple[Dataset, dict[str, np.ndarray]]:
        """Return the usable images, and each split's indices into them. `decode` decodes every image."""
        self._add_pending_images()
        sizes = self._read_image_sizes(decode)
        is_usable = sizes[:, 0] > 0
        if not is_usable.any():
            cause = "; ".join(self.problems.format_lines()) or "the labels list none"
            if Problem.MISSING in self.problems.locations:
                cause += f". Searched {self.file_index.image_root}; the images option names another directory"
            raise DataError(f"no usable images: {cause}")
        dataset = self._validate_boxes(self._pack_arrays(sizes).select_images(is_usable))

        new_indices = np.cumsum(is_usable) - 1
        split_indices = {}
        for split, indices in self._split_indices.items():
            if len(usable_indices := np.unique(np.compress(is_usable[indices], indices))):
                split_indices[split] = new_indices[usable_indices]
        spelling_counts = Counter(map(normalize_class_name, dataset.class_names))
        for name in dataset.class_names:
            if spelling_counts[normalize_class_name(name)] > 1:
                self.problems.add(Problem.SIMILAR_NAMES, name)
        for label in np.setdiff1d(dataset.labels[dataset.crowd], dataset.labels[~dataset.crowd]):
            self.problems.add(Problem.ONLY_CROWDS, dataset.class_names[label])
        return dataset, split_indices

    def _read_image_sizes(self, decode: bool) -> np.ndarray:
        """Return (N, 2) sizes after EXIF rotation, with zeros for an unusable image."""
        sizes = np.zeros((len(self._images), 2), np.int32)
        indices_to_decode = []
        for index, (path, _, declared_size, *_) in enumerate(self._images):
            try:
                size = picture_size(path)
                if declared_size and declared_size != size:
                    location = f"{path} ({size} upright, labelled as {declared_size[0]}x{declared_size[1]})"
                    self.problems.add(Problem.WRONG_SIZE, location)
                    continue
                if decode or not _has_end_marker(path):
                    indices_to_decode.append(index)
                sizes[index] = size
            except (SourceError, OSError) as error:
                problem = Problem.TOO_LARGE if isinstance(error, TooLargeError) else Problem.UNREADABLE
                self.problems.add(problem, path)

        def find_undecodable(indices: list[int]) -> list[int]:
            return [index for index in indices if not _is_decodable(self._images[index].path)]

        # Only decoding gains from threads: reading headers holds the GIL.
        chunks = (indices_to_decode[start : start + 32] for start in range(0, len(indices_to_decode), 32))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for index in chain.from_iterable(pool.map(find_undecodable, chunks)):
                self.problems.add(Problem.UNREADABLE, self._images[index].path)
                sizes[index] = 0
        return sizes

    def _pack_arrays(self, sizes: np.ndarray) -> Dataset:
        """Build the unvalidated data set. Classes are ordered by id, then those without one by name."""
        rows = np.frombuffer(self._box_values).reshape(-1, len(Box._fields))
        offsets = np.array([0, *(image.value_slice.stop for image in self._images)]) // len(Box._fields)
        rows, offsets = _expand_ignore_regions(rows, offsets)
        boxes, (labels, crowd, difficult, areas) = rows[:, :4], rows[:, 4:].T
        is_normalized = np.array([image.is_normalized for image in self._images])
        if is_normalized.any():
            scales = np.where(is_normalized[:, None], np.tile(sizes, 2), 1)
            boxes = boxes * scales.repeat(np.diff(offsets), axis=0)
        elif are_fractions(boxes):
            raise DataError(
                f"{self._images[0].label_file}: no coordinate exceeds {MAX_FRACTION}; give them in pixels"
            )
        names, ids = self._class_names, self._class_ids
        labels = self._merge_spellings(labels.astype(np.int64))
        used_labels = {*labels.tolist(), *(label for label in range(len(ids)) if ids[label] is not None)}
        order = sorted(used_labels, key=lambda label: (ids[label] is None, ids[label] or 0, names[label]))
        new_labels = np.zeros(len(names), np.int64)
        new_labels[order] = np.arange(len(order))
        return Dataset(
            class_names=tuple(names[label] for label in order),
            class_ids=assign_unique_ids([ids[label] for label in order]),
            paths=np.array([os.fsencode(image.path) for image in self._images]),
            sizes=sizes,
            video_ids=np.array([image.video_id for image in self._images], np.int32),
            coco_ids=np.array([image.coco_id for image in self._images], bytes),
            box_offsets=offsets,
            boxes=boxes.astype(np.float32),
            labels=new_labels[labels],
            crowd=crowd > 0,
            difficult=difficult > 0,
            areas=areas.astype(np.float32),
        )

    def _merge_spellings(self, labels: np.ndarray) -> np.ndarray:
        """Map (B,) `labels` to the most frequent spelling of their class, such as `Car` to `car`.

        A class with an id was declared once, and one-letter classes may be letters, so neither is merged.
        """
        counts = np.bincount(labels, minlength=len(self._class_names))
        merged_labels = np.arange(len(counts))
        most_frequent: dict[str, int] = {}
        for label in np.argsort(-counts, kind="stable").tolist():
            if self._class_ids[label] is None and len(name := self._class_names[label]) > 1:
                merged_labels[label] = target = most_frequent.setdefault(normalize_class_name(name), label)
                if target != label:
                    location = f"{name} as {self._class_names[target]}"
                    self.problems.add(Problem.RESPELLED, location, int(counts[label]))
        return merged_labels[labels]

    def _validate_boxes(self, dataset: Dataset) -> Dataset:
        """Clip boxes to their image, drop the empty ones, and report both and duplicates."""
        image_indices, raw_boxes = dataset.image_indices, dataset.boxes
        boxes = raw_boxes.clip(0, np.tile(dataset.sizes, 2)[image_indices].astype(np.float32))
        is_degenerate = (raw_boxes[:, 2:] <= raw_boxes[:, :2]).any(axis=1)
        keep_mask = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        is_subpixel = keep_mask & (raw_boxes[:, 2] <= MAX_FRACTION) & (raw_boxes[:, 3] <= MAX_FRACTION)
        is_subpixel[is_subpixel] = (raw_boxes[is_subpixel] % 1).any(axis=1)
        # With the big-endian image index first, the rows are nearly sorted as bytes, and sort quickly.
        rows = np.column_stack([image_indices, dataset.labels, boxes.view(np.int32)]).astype(">i4")
        is_duplicate = np.ones(len(rows), bool)
        is_duplicate[np.unique(rows.view("V24").ravel(), return_index=True)[1]] = False
        for kind, mask in (
            (Problem.NO_AREA, is_degenerate),
            (Problem.OUTSIDE, ~keep_mask & ~is_degenerate),
            (Problem.SUBPIXEL, is_subpixel),
            (Problem.CLIPPED, keep_mask & (abs(boxes - raw_boxes) > EDGE_TOLERANCE).any(axis=1)),
            (Problem.REPEATED_BOX, keep_mask & is_duplicate),
        ):
            for image_index, count in Counter(image_indices[mask].tolist()).items():
                path = dataset.get_path(image_index)
                label_file = self._images[self._index_by_path[path]].label_file
                location = label_file if label_file.stem == path.stem else f"{path} (in {label_file.name})"
                self.problems.add(kind, location, count)
        areas = np.where(dataset.areas > 0, dataset.areas, compute_areas(boxes))
        return replace(dataset, boxes=boxes, areas=areas).select_boxes(keep_mask & ~is_subpixel)


def are_fractions(coordinates: np.ndarray) -> bool:
    """Whether `coordinates` are too small to be pixels, and are not all integers."""
    return bool(coordinates.size and 0 < coordinates.max() <= MAX_FRACTION and (coordinates % 1).any())


def _expand_ignore_regions(rows: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat each of the (B, 8) `rows` with `ALL_CLASSES` for each label in use, and update `offsets`."""
    column = Box._fields.index("label")
    if not (is_region := rows[:, column] == ALL_CLASSES).any():
        return rows, offsets
    labels = np.unique(rows[~is_region, column])
    repeat_counts = np.where(is_region, len(labels), 1)
    rows = rows.repeat(repeat_counts, axis=0)
    rows[is_region.repeat(repeat_counts), column] = np.tile(labels, is_region.sum())
    return rows, np.concatenate([[0], repeat_counts.cumsum()])[offsets]


def _is_decodable(path: Path) -> bool:
    try:
        read_image(path)
    except SourceError:
        return False
    return True


def _has_end_marker(path: Path) -> bool:
    """Whether the file ends with JPEG's or PNG's end marker, which rules out truncation without decoding."""
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return file.read().endswith((b"\xff\xd9", b"IEND\xaeB`\x82"))
