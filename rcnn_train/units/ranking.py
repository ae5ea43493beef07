"""Finds each unit's top regions. U is the number of units, T of regions kept for each, and R of proposals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.errors import ModelError
from rcnn_runtime.models.config import ModelConfig
from rcnn_runtime.models.source import Model
from rcnn_train.checkpoint import load_network
from rcnn_train.data import DataError, Dataset
from rcnn_train.device import move_network, select_device
from rcnn_train.model import Network
from rcnn_train.model.folding import fold_norms
from rcnn_train.model.region_based.activations import compute_region_activations, get_layer_names

NMS_IOU = 0.3
"""Two regions of one image with a higher IoU count as the same."""


class Units(NamedTuple):
    """Channels of one layer and, in pool5, the (row, column) of their pooling bin. All count from 0."""

    layer: str
    channels: tuple[int, ...]
    bin: tuple[int, int] | None

    @classmethod
    def of(
        cls, config: ModelConfig, layer: str, channels: Sequence[int] = (), at: Sequence[int] = ()
    ) -> "Units":
        """Select units of the model with this `config`, or raise `ModelError` if it lacks them.

        Args:
            config: The model's config.
            layer: "pool5", "fc6" or "fc7".
            channels: Channel indices. By default all.
            at: The row and column of the pool5 bin. By default the central one.
        """
        layer_names, roi_size = get_layer_names(config), config.roi_size
        if layer not in layer_names:
            raise ModelError(f"this model has no layer {layer!r}: choose from {', '.join(layer_names)}")
        channel_count = (config.pyramid_channels, *config.head_fcs)[layer_names.index(layer)]
        if invalid := [channel for channel in channels if not 0 <= channel < channel_count]:
            raise ModelError(f"{layer} has the units 0 to {channel_count - 1}, and no {invalid[0]}")
        channels = tuple(dict.fromkeys(channels or range(channel_count)))
        if layer != layer_names[0]:
            if at:
                raise ModelError(f"the option 'at' is for pool5: a unit of {layer} sees the whole region")
            return cls(layer, channels, None)
        if at and (len(at) != 2 or not all(0 <= index < roi_size for index in at)):
            raise ModelError(
                f"the option 'at' takes a row and a column, each from 0 to {roi_size - 1}, not {at}"
            )
        row, column = at or (roi_size // 2, roi_size // 2)
        return cls(layer, channels, (row, column))

    def format_name(self, index: int) -> str:
        """Return a caption for the unit `channels[index]`."""
        position = " at row {}, column {}".format(*self.bin) if self.bin else ""
        return f"{self.layer} unit {self.channels[index]}{position}"


class Ranking:
    """Each unit's top regions so far, by descending activation. Its size is independent of the image count.

    Attributes:
        values: (U, T) activations. Only positive ones are kept, and 0 marks an empty entry.
        pictures: (U, T) image indices.
        boxes: (U, T, 4) xyxy regions, in the pixels of those images.
    """

    def __init__(self, unit_count: int, top: int) -> None:
        self.values = np.zeros((unit_count, top), np.float32)
        self.pictures = np.full((unit_count, top), -1)
        self.boxes = np.zeros((unit_count, top, 4), np.float32)

    def add_image(self, image_index: int, boxes: np.ndarray, activations: np.ndarray) -> None:
        """Merge an image's (R, 4) regions and their (R, U) `activations` into the ranking, after NMS."""
        if not len(boxes):
            return
        survives = compute_iou(boxes, boxes) <= NMS_IOU
        np.fill_diagonal(survives, False)
        # Greedy NMS for all units at once. A unit is finished when its next region is too weak to be kept.
        units, remaining = np.arange(len(self.values)), np.where(activations > 0, activations, 0).T
        while len(units):
            regions, values = remaining.argmax(1), remaining.max(1)
            keep_mask = values > self.values[units, -1]
            units, regions = units[keep_mask], regions[keep_mask]
            self._insert_regions(units, values[keep_mask], image_index, boxes[regions])
            remaining = np.where(survives[regions], remaining[keep_mask], 0)

    def _insert_regions(self, units: np.ndarray, values: np.ndarray, image: int, boxes: np.ndarray) -> None:
        self.values[units, -1], self.pictures[units, -1], self.boxes[units, -1] = values, image, boxes
        order = np.argsort(-self.values[units], axis=1, kind="stable")
        for table in (self.values, self.pictures, self.boxes):
            table[units] = table[units[:, None], order]

    def distinct(self, count: int) -> list[int]:
        """Return up to `count` rows by descending mean activation, skipping those with the same regions."""
        rows: list[int] = []
        for row in np.argsort(-self.values.mean(1), kind="stable").tolist():
            if len(rows) == count or not self.values[row, 0]:
                break
            if all(self._compute_common_fraction(row, other_row) <= 0.25 for other_row in rows):
                rows.append(row)
        return rows

    def _compute_common_fraction(self, row: int, other_row: int) -> float:
        overlaps = compute_iou(self.boxes[row], self.boxes[other_row]) > NMS_IOU
        same_image = self.pictures[row, :, None] == self.pictures[other_row]
        return float((overlaps & same_image).any(1)[self.values[row] > 0].mean())


def open_network(model: Model, device: str = "auto") -> Network:
    """Load a checkpoint of any architecture for inference on `device`: "auto", "cpu", "cuda" or "cuda:N"."""
    selected_device = select_device(device)
    network, metadata = load_network(model)
    metadata.report_assumptions()
    return move_network(fold_norms(network), selected_device)


def rank_regions(
    network: Network,
    dataset: Dataset,
    units: Units,
    top: int = 16,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Ranking:
    """Return the `top` regions of each of `units` among the proposals of all images in `dataset`.

    `on_progress` is called with 1 after each image. If no activation is positive, this raises `DataError`.
    """
    ranking = Ranking(len(units.channels), top)
    bin_index = units.bin[0] * network.config.roi_size + units.bin[1] if units.bin else 0
    for index in range(len(dataset)):
        if (image := dataset.read_image(index)) is not None:
            boxes, activations = compute_region_activations(network, image, units.layer)
            ranking.add_image(index, boxes, activations[:, list(units.channels), bin_index])
        on_progress(1)
    if not ranking.values.any():
        raise DataError(f"no region of these {len(dataset):,} images activates those units of {units.layer}")
    return ranking
