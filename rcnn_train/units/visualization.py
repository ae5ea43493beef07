"""Ranks regions and saves their image grid: the function behind `rcnn units`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.media.image_writer import save_image
from rcnn_runtime.models.source import Model
from rcnn_runtime.progress import report_progress
from rcnn_runtime.system.output_kinds import IMAGE_GRID
from rcnn_train.data.image_grid import check_image_grid_suffix
from rcnn_train.data.loading import open_data_for_outputs
from rcnn_train.units.image_grid import draw_sheet
from rcnn_train.units.ranking import Units, open_network, rank_regions

DEFAULT_UNIT_COUNT = 6
MAX_UNIT_COUNT = 64


class VisualizationResult(NamedTuple):
    """The units that were drawn, in row order, and the number of images that were searched."""

    units: Units
    image_count: int


def visualize_units(
    model: str,
    data: Path,
    out: Path,
    *,
    layer: str = "pool5",
    units: Sequence[int] = (),
    at: Sequence[int] = (),
    top: int = 16,
    split: str | None = None,
    max_images: int | None = None,
    images: Path | None = None,
    device: str = "auto",
    arch: str | None = None,
    config: Path | None = None,
) -> VisualizationResult:
    """Save an image grid of the regions that activate a layer's units most strongly.

    Args:
        model: A torchvision builder name, or a .safetensors or .pth file.
        data: A directory or label file.
        out: The .png or .jpg file to write.
        layer: "pool5", "fc6" or "fc7".
        units: Channel indices. By default six strong units that respond to different regions.
        at: The row and column of the pool5 bin. By default the central one.
        top: The number of regions for each unit.
        split: "train", "val", "test" or "all". None takes val, else test, else all.
        max_images: The maximum number of images to search.
        images: The image directory of `data`, if it is separate from the labels.
        device: "auto", "cpu", "cuda" or "cuda:N".
        arch: torchvision's builder name, for a checkpoint that does not determine it.
        config: A JSON or YAML file of settings to override.
    """
    check_image_grid_suffix(out, "out")
    if len(units) > MAX_UNIT_COUNT:
        raise RcnnError(f"the units option takes up to {MAX_UNIT_COUNT} units, not {len(units):,}")
    source = Model.find(model, arch=arch, config=config)
    if not source.has_checkpoint:
        raise RcnnError(f"{model} does not expose its units: give the checkpoint that it was made from")
    splits = open_data_for_outputs(data, images, [(out, IMAGE_GRID)], [*source.list_files(), config])
    dataset = splits.split(split).select_images(slice(max_images))

    network = open_network(source, device)
    selected = Units.of(network.config, layer.lower(), units, at)
    with report_progress("Searching", len(dataset)) as task:
        ranking = rank_regions(network, dataset, selected, top, task.advance)
    rows = range(len(selected.channels)) if units else ranking.distinct(DEFAULT_UNIT_COUNT)
    rgb_grid = np.asarray(draw_sheet(network, dataset, selected, ranking, rows))
    save_image(rgb_grid[..., ::-1], out, IMAGE_GRID)
    shown_channels = tuple(selected.channels[row] for row in rows)
    return VisualizationResult(selected._replace(channels=shown_channels), len(dataset))
