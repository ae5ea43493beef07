"""Labelled images as flat arrays. N is the number of images, B of boxes and K of classes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rcnn_runtime.errors import SourceError
from rcnn_runtime.log import log
from rcnn_runtime.models.config import Size
from rcnn_runtime.pictures import read_image

IMAGE_COLUMNS = ("paths", "sizes", "video_ids", "coco_ids")
BOX_COLUMNS = ("boxes", "labels", "crowd", "difficult", "areas")


class Sample(NamedTuple):
    """One image's labels. The arrays are views into the data set: copy them before changing them."""

    path: Path
    size: Size
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A sequence of `Sample`. It has no pixels and no Python object per image, so it is cheap to pickle."""

    class_names: tuple[str, ...]
    class_ids: tuple[int, ...]
    """The user's id for each name."""

    paths: np.ndarray
    """(N,) bytes, in the file system's encoding."""
    sizes: np.ndarray
    """(N, 2) int32 width and height, after EXIF rotation."""
    video_ids: np.ndarray
    """(N,) int32: equal for the frames of one video, and -1 where the labels name no video."""
    coco_ids: np.ndarray
    """(N,) bytes: the JSON text of each image's id in a COCO file, or empty for other formats."""
    box_offsets: np.ndarray
    """(N + 1,) int64: image i has the boxes `box_offsets[i]:box_offsets[i + 1]`."""

    boxes: np.ndarray
    """(B, 4) float32 xyxy in pixels, after EXIF rotation. Each lies inside its image and has an area."""
    labels: np.ndarray
    """(B,) int64 indices into `class_names`. A model's label is this index plus 1."""
    crowd: np.ndarray
    """(B,) bool: a region of many objects, which is neither a target nor background."""
    difficult: np.ndarray
    """(B,) bool: an object that evaluation ignores."""
    areas: np.ndarray
    """(B,) float32: the object's area if the labels give it, else the box's."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]  # Resolves a negative index, and raises IndexError.
        rows = slice(self.box_offsets[index], self.box_offsets[index + 1])
        path, size = self.get_path(index), Size(*self.sizes[index].tolist())
        return Sample(path, size, self.boxes[rows], self.labels[rows], self.crowd[rows], self.difficult[rows])

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({len(self)} images, {len(self.boxes)} boxes, {len(self.class_names)} classes)"

    def get_path(self, index: int) -> Path:
        """Return the absolute path of image `index`."""
        return Path(os.fsdecode(self.paths[index]))

    def read_image(self, index: int) -> np.ndarray | None:
        """Return image `index` as (H, W, 3) BGR, or log a warning and return None if it is unreadable."""
        try:
            return read_image(self.get_path(index))
        except SourceError as error:
            log.warning("skipped: %s", error)
            return None

    @property
    def box_counts(self) -> np.ndarray:
        """(N,) the number of boxes in each image."""
        return np.diff(self.box_offsets)

    @property
    def image_indices(self) -> np.ndarray:
        """(B,) the index of each box's image."""
        return np.repeat(np.arange(len(self)), self.box_counts)

    @property
    def class_counts(self) -> np.ndarray:
        """(K,) the number of boxes in each class."""
        return np.bincount(self.labels, minlength=len(self.class_names))

    def select_images(self, selection: Any) -> "Dataset":
        """Return the images that `selection` (indices, an (N,) mask or a slice) selects, with their boxes."""
        indices = np.arange(len(self))[selection]
        box_counts = self.box_counts[indices]
        offsets = compute_offsets(box_counts)
        box_rows = np.repeat(self.box_offsets[indices] - offsets[:-1], box_counts) + np.arange(offsets[-1])
        columns = self._select_rows(IMAGE_COLUMNS, indices) | self._select_rows(BOX_COLUMNS, box_rows)
        return replace(self, box_offsets=offsets, **columns)

    def select_boxes(self, keep_mask: np.ndarray) -> "Dataset":
        """Return every image, with only the boxes in the (B,) `keep_mask`."""
        offsets = compute_offsets(keep_mask)[self.box_offsets]
        return replace(self, box_offsets=offsets, **self._select_rows(BOX_COLUMNS, keep_mask))

    def _select_rows(self, columns: tuple[str, ...], rows: np.ndarray) -> dict[str, Any]:
        return {column: getattr(self, column)[rows] for column in columns}


def compute_offsets(counts: Any) -> np.ndarray:
    """Return the (N + 1,) int64 boundaries of consecutive segments whose lengths are the (N,) `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
