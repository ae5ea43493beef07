"""The description of a built engine."""

from dataclasses import dataclass
from pathlib import Path

from rcnn_runtime.models.config import Size
from rcnn_runtime.tabular import Columns, Tabular


@dataclass(frozen=True)
class BuildResult(Tabular):
    """A TensorRT engine. Its table has one row, with the fields below."""

    path: Path
    """The engine file, or the directory of a split model."""
    frame_size: Size | None
    batch: int
    precision: str
    gpu: str | None
    """The GPU on which the engine was built and checked; None for a build with `target`."""
    ap: float | None = None
    source_ap: float | None = None
    """The COCO AP of the engine and of its source, from 0 to 1; None for a build without `data`."""

    def _get_caption(self) -> str:
        return f"Built {self.path}"

    def _get_columns(self) -> Columns:
        return {name: [value] for name, value in vars(self).items() if name != "path"}
