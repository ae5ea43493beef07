"""An opened data set and its splits."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rcnn_runtime.system.formatting import format_count, format_list
from rcnn_runtime.tabular import Columns, Tabular
from rcnn_train.data.dataset import Dataset
from rcnn_train.data.problems import DataError, Problems
from rcnn_train.data.seeded_split import split_train_val
from rcnn_train.data.split_names import NO_SPLIT, parse_split_name


@dataclass(frozen=True, eq=False, repr=False)
class DatasetSplits(Tabular):
    """An opened data set. All its splits have the same classes. Its table counts boxes by class and split."""

    path: Path
    format: str
    all: Dataset
    """Every usable image, once."""
    split_indices: dict[str, np.ndarray]
    """The declared splits (`train`, `val`, `test`, and `unsplit` for the rest) as indices into `all`."""
    problems: Problems
    label_files: tuple[Path, ...] = ()
    teacher: str | None = None
    """The model that made the labels, if one did."""

    def iterate_files(self) -> Iterator[Path]:
        """Yield the label files and the images, which no output may replace."""
        yield from self.label_files
        yield from map(self.all.get_path, range(len(self.all)))

    def train_val(self, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Return the declared training and validation splits or else a split by `seed`, without `test`."""
        if self.has_val_split:
            return self.training(), self.split("val")
        return split_train_val(self.training(), seed)

    def training(self) -> Dataset:
        """Return all images that may be trained on when the validation data comes from elsewhere."""
        return self.split(self._training_split)

    def split(self, name: str | None = None) -> Dataset:
        """Return the split `name`, "all", or by default `default_split`.

        If "train" or "val" is not declared, it comes from `train_val`.
        """
        name = name or self.default_split
        key = name.lower() if parse_split_name(name) == NO_SPLIT else parse_split_name(name)
        if key == "all":
            return self.all
        if key in self.split_indices:
            return self.all.select_images(self.split_indices[key])
        if key in ("train", "val") and self._training_split in ("train", NO_SPLIT):
            return self.train_val()[key == "val"]
        names = format_list([*self.split_indices, "all"])
        raise DataError(f"{self.path} has no split {name!r}; it has {names}")

    @property
    def has_val_split(self) -> bool:
        """Whether both training and validation images are declared, so that no automatic split is needed."""
        return "val" in self.split_indices and self._training_split != "val"

    @property
    def default_split(self) -> str:
        """The name of the split to evaluate on."""
        return next((name for name in ("val", "test") if name in self.split_indices), "all")

    @property
    def _training_split(self) -> str:
        return next(name for name in ("train", NO_SPLIT, "val", "test") if name in self.split_indices)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._get_caption()}>"

    def _get_caption(self) -> str:
        split_sizes = ", ".join(f"{len(indices):,} {name}" for name, indices in self.split_indices.items())
        problem_count = sum(map(self.problems.get_count, self.problems.locations))
        return (
            f"{self.format}, {format_count(len(self.all), 'image')} ({split_sizes}), "
            f"{format_count(len(self.all.boxes), 'box')}, {format_count(problem_count, 'problem')}"
        )

    def _get_columns(self) -> Columns:
        box_counts = {name: self.split(name).class_counts for name in (*self.split_indices, "all")}
        return {"class_name": self.all.class_names, "class_id": self.all.class_ids, **box_counts}
