"""Draws a grid with a row of region tiles for each unit."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_train.data import Dataset
from rcnn_train.model import Network
from rcnn_train.model.region_based.warps import warp_regions
from rcnn_train.units.ranking import Ranking, Units
from rcnn_train.units.receptive_fields import Outlines, ReceptiveField

TILE_SIZE, GAP, CAPTION_HEIGHT, FONT_SIZE = 112, 4, 24, 14
GREY, WHITE, YELLOW = (32, 32, 32), (255, 255, 255), (255, 214, 0)
TILE_WARP = {"warp": "stretch", "warp_size": TILE_SIZE, "warp_context": 14}
"""How a region is cropped, with context, for a model that does not warp its regions."""

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw_sheet(
    network: Network, dataset: Dataset, units: Units, ranking: Ranking, rows: Sequence[int]
) -> Image.Image:
    """Return an RGB grid of the top regions of some units. One image is in memory at a time.

    `ranking` is the result of `rank_regions` for `network`, `dataset` and `units`, and `rows` indexes its
    rows. A tile shows the activation, the receptive field in white and the pooling bin in yellow.

    R-CNN's tile is the warp that the network saw. Any other is the stretched region with a sixth of its size
    around it, and the mean colour outside the image. An outline along a tile's edge means that the receptive
    field extends past it. A fully connected unit sees the whole region, and has no outline.
    """
    # R-CNN's tiles are the warps that are its input.
    config = network.config if network.config.system == "rcnn" else network.config.with_changes(TILE_WARP)
    field = units.bin and ReceptiveField(network, units.bin, config.warp_context / config.warp_size)
    rows = list(rows)
    values, image_indices, boxes = ranking.values[rows], ranking.pictures[rows], ranking.boxes[rows]
    font = ImageFont.load_default(FONT_SIZE)
    row_height, column_width = CAPTION_HEIGHT + TILE_SIZE + GAP, TILE_SIZE + GAP
    column_count = max(values.shape[1], 3)  # The caption needs three columns.
    grid = Image.new("RGB", (GAP + column_count * column_width, len(rows) * row_height), GREY)
    for row, unit_index in enumerate(rows):
        caption = units.format_name(unit_index) + ("" if values[row, 0] else ": never active")
        ImageDraw.Draw(grid).text((GAP, row * row_height + CAPTION_HEIGHT // 2), caption, WHITE, font, "lm")
    for image_index in np.unique(image_indices[values > 0]).tolist():
        if (image := dataset.read_image(image_index)) is None:
            continue
        image_size, mask = Size(*image.shape[1::-1]), image_indices == image_index
        tiles = _crop_tiles(image, boxes[mask], config)
        for (row, column), tile in zip(np.argwhere(mask).tolist(), tiles, strict=True):
            outlines = field.compute_outlines(boxes[row, column], image_size) if field else None
            _annotate_tile(tile, values[row, column], outlines, font)
            grid.paste(tile, (GAP + column * column_width, row * row_height + CAPTION_HEIGHT))
    return grid


def _crop_tiles(image: np.ndarray, boxes: np.ndarray, config: ModelConfig) -> list[Image.Image]:
    mean = 255 * torch.tensor(config.image_mean)[:, None, None]
    rgb = torch.from_numpy(image).permute(2, 0, 1).flip(0)
    batch, tiles = (rgb - mean)[None].contiguous(), []
    for box in torch.from_numpy(boxes):
        warped = warp_regions(batch, torch.zeros(1), box[None], config)[0] + mean
        pixels = warped.round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
        tiles.append(Image.fromarray(pixels).resize((TILE_SIZE, TILE_SIZE)))
    return tiles


def _annotate_tile(tile: Image.Image, activation: float, outlines: Outlines | None, font: Font) -> None:
    draw = ImageDraw.Draw(tile)
    for box, colour in zip(outlines or (), (WHITE, YELLOW), strict=False):
        if box is not None:
            corners = (box * (TILE_SIZE - 1)).round().tolist()
            # The dark inner line keeps the outline visible on a light image.
            draw.rectangle(corners, outline=GREY, width=3)
            draw.rectangle(corners, outline=colour, width=2)
    text = f" {activation:.3g} "
    draw.rectangle((0, 0, font.getlength(text), FONT_SIZE + 2), GREY)
    draw.text((0, 0), text, WHITE, font)
