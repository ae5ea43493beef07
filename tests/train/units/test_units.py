import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import nms
from typer import Typer
from typer.testing import CliRunner

from rcnn_cli.commands.units import run_command
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.config import Size
from rcnn_train.checkpoint import save_checkpoint
from rcnn_train.data import open_data
from rcnn_train.model.region_based.activations import compute_region_activations
from rcnn_train.units import Ranking, Units, draw_sheet, rank_regions
from rcnn_train.units.image_grid import CAPTION_HEIGHT, GAP, TILE_SIZE
from rcnn_train.units.receptive_fields import ReceptiveField
from tests.support import variants
from tests.train.data import writers

SELECTIVE_SEARCH = variants.SINGLE_LEVEL | {"search_proposals": 6, "search_scale": 20}
ARCHITECTURES = {
    "rcnn": SELECTIVE_SEARCH | {"system": "rcnn", "warp_size": 99, "roi_size": 2},
    "spp-net": SELECTIVE_SEARCH | {"system": "spp-net", "spp_levels": (2, 1)},
    "fast-rcnn": SELECTIVE_SEARCH | {"system": "fast-rcnn"},
    "faster-rcnn": variants.SKIPPED_LEVELS,
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    rows = [f"{writers.write_image(root / f'{n}.png', (96, 64), n).name},cat,1,1,30,30" for n in range(2)]
    writers.write_text(root / "labels.csv", "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))
    return root


@pytest.mark.parametrize("seed", range(4))
def test_the_ranking_is_that_of_nms_and_a_sort_of_everything(seed):
    random, ranking, expected_by_unit = np.random.default_rng(seed), Ranking(5, 12), [[] for _ in range(5)]
    for image_index, region_count in enumerate([30, 0, 1, 40, 25]):
        corners = random.uniform(0, 30, (region_count, 2))
        boxes = np.hstack([corners, corners + random.uniform(10, 20, (region_count, 2))]).astype(np.float32)
        values = random.normal([0, 3, -1.8, -9, 0], size=(region_count, 5)).astype(np.float32)
        ranking.add_image(image_index, boxes, values)
        for expected, column in zip(expected_by_unit, values.T, strict=True):
            kept = nms(torch.tensor(boxes), torch.tensor(column), 0.3).tolist()
            expected += [(column[row], image_index, boxes[row].tolist()) for row in kept if column[row] > 0]
    for unit, expected in enumerate(expected_by_unit):
        actual = zip(ranking.values[unit], ranking.pictures[unit], ranking.boxes[unit].tolist(), strict=True)
        assert [entry for entry in actual if entry[0]] == sorted(expected, reverse=True)[:12]


def test_the_default_units_are_the_strongest_with_different_regions():
    ranking = Ranking(4, 1)
    ranking.add_image(
        0, np.array([[0, 0, 9, 9], [20, 0, 29, 9]], np.float32), np.array([[5, 7, 1, 0], [1, 1, 2, 0]])
    )
    assert ranking.distinct(6) == [1, 2] and ranking.distinct(1) == [1]


def test_alexnets_receptive_field_is_the_papers_195_pixels():
    # Units lie 32 pixels apart, and the layers' padding comes to 2 + 2 * 8 + 3 * 16 = 66.
    network = variants.build_seeded_network(ARCHITECTURES["rcnn"] | {"warp_size": 227, "roi_size": 6})
    field, bin_ = ReceptiveField(network, (3, 0), 0).compute_outlines(np.array([0, 0, 9, 9]), Size(96, 64))
    assert bin_ is None and field * 227 == pytest.approx([0, 96 - 66, 195 - 66, 96 - 66 + 195])


def test_on_a_shared_feature_map_the_field_is_the_bin_plus_the_backbones_field():
    # A cell of conv5 sees 163 pixels around its first: 81 before the cell, and 66 after it.
    network = variants.build_seeded_network(ARCHITECTURES["fast-rcnn"] | {"min_size": 700, "max_size": 700})
    field, bin_ = ReceptiveField(network, (3, 2), 0).compute_outlines(
        np.array([0, 0, 1400, 1400]), Size(1400, 1400)
    )
    assert bin_ * 700 == pytest.approx([200, 300, 300, 400])
    assert field * 700 == pytest.approx([200 - 81, 300 - 81, 300 + 66, 400 + 66])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_ranks_the_requested_unit(architecture, data_directory, monkeypatch):
    monkeypatch.setattr("rcnn_train.units.receptive_fields.CANVAS_SIZE", 64)
    network, dataset = (
        variants.build_seeded_network(ARCHITECTURES[architecture]),
        open_data(data_directory).all,
    )
    side = network.config.roi_size
    for layer, at, bin_index in (("pool5", (1, 0), side), ("fc6", (), 0)):
        activations = np.concatenate(
            [compute_region_activations(network, dataset.read_image(n), layer)[1] for n in range(2)]
        )
        channel = int(activations[:, :, bin_index].max(0).argmax())
        units = Units.of(network.config, layer, [channel], at)
        ranking = rank_regions(network, dataset, units, 4)
        assert ranking.values[0, 0] == activations[:, channel, bin_index].max()
        grid = np.array(draw_sheet(network, dataset, units, ranking, [0]))
        assert grid[CAPTION_HEIGHT + 20 : CAPTION_HEIGHT + TILE_SIZE, GAP : GAP + TILE_SIZE].std() > 5


def test_a_tile_shows_its_region_in_the_original_colours(tmp_path):
    image = np.full((64, 96, 3), (0, 0, 200), np.uint8)
    image[20:44, 60:84] = (250, 100, 0)
    Image.fromarray(image).save(tmp_path / "0.png")
    writers.write_text(tmp_path / "labels.csv", "filename,class,xmin,ymin,xmax,ymax\n0.png,cat,1,1,30,30")
    ranking, network = Ranking(1, 2), variants.build_seeded_network(variants.SKIPPED_LEVELS)
    ranking.add_image(0, np.array([[60, 20, 84, 44]], np.float32), np.ones((1, 1)))
    grid = draw_sheet(network, open_data(tmp_path).all, Units("fc6", (0,), None), ranking, [0])
    row = np.array(grid)[CAPTION_HEIGHT + TILE_SIZE // 2, GAP:]
    assert row[[5, 20, TILE_SIZE - 20, TILE_SIZE - 5]].tolist() == [
        [0, 0, 200],
        *[[250, 100, 0]] * 2,
        [0, 0, 200],
    ]
    assert (row[TILE_SIZE:] == 32).all()


def test_the_command(data_directory, tmp_path, tiny_onnx):
    app, model, out = Typer(), tmp_path / "model.safetensors", tmp_path / "sheet.png"
    app.command()(run_command)
    save_checkpoint(variants.build_seeded_network(variants.SKIPPED_LEVELS), model)

    def run_units(*options, model=model, out=out):
        return (
            CliRunner().invoke(app, list(map(str, [model, data_directory, "--out", out, *options]))).exception
        )

    for options, message in {
        ("--units", "3,8"): "units 0 to 7, and no 8",
        ("--units", "-1"): "whole numbers",
        ("--at", "7,0"): "each from 0 to 6",
        ("--layer", "fc7"): "choose from pool5, fc6",
        ("--layer", "fc6", "--at", "1,1"): "sees the whole region",
    }.items():
        assert isinstance(error := run_units(*options), RcnnError) and message in str(error)
    assert "give the checkpoint" in str(run_units(model=tiny_onnx))
    assert isinstance(run_units(out=data_directory / "0.png"), RcnnError) and not out.exists()
    assert run_units("--units", "1,5,2", "--top", "4") is None
    with Image.open(out) as grid:
        assert grid.size == (GAP + 4 * (TILE_SIZE + GAP), 3 * (CAPTION_HEIGHT + TILE_SIZE + GAP))
