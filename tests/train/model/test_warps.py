"""On an image whose channels are each pixel's x, its y and 1, so that a warp shows where it looked."""

import pytest
import torch

from rcnn_train.model.region_based.warps import compute_warp_windows, warp_regions
from tests.train.model.small_networks import make_config

CENTRES = torch.arange(200) + 0.5
IMAGE = torch.stack([CENTRES.expand(200, 200), CENTRES[:, None].expand(200, 200), torch.ones(200, 200)])
BOX = [76, 88, 124, 112]  # 48 by 24, around (100, 100).


def warp_box(box, **settings):
    boxes = torch.tensor([box], dtype=torch.float32)
    return warp_regions(IMAGE[None], torch.tensor([0]), boxes, make_config("rcnn", **settings))[0]


def test_the_papers_16_pixels_of_context_leave_195_for_the_box():
    config = make_config("rcnn", warp_size=227, warp_context=16)
    shown = compute_warp_windows(
        torch.tensor([[100.0, 50, 490, 245]]), config
    )  # 390 by 195: two pixels, and one, to each.
    torch.testing.assert_close(shown, torch.tensor([[68.0, 34, 522, 261]]))


@pytest.mark.parametrize(
    ("kind", "context", "left", "step_x", "top", "step_y"),
    [
        ("stretch", 0, 76, 1.5, 88, 0.75),
        ("stretch", 4, 68, 2, 84, 1),
        ("square", 0, 76, 1.5, 76, 1.5),
        ("square", 4, 68, 2, 68, 2),
    ],
)
def test_where_each_of_32_pixels_looks(kind, context, left, step_x, top, step_y):
    x, y, coverage = warp_box(BOX, warp=kind, warp_context=context)
    torch.testing.assert_close(x, (left + step_x * CENTRES[:32]).expand(32, 32))
    torch.testing.assert_close(y, (top + step_y * CENTRES[:32, None]).expand(32, 32))
    torch.testing.assert_close(coverage, torch.ones(32, 32))


@pytest.mark.parametrize(("context", "rows"), [(0, range(8, 24)), (4, range(6, 26))])
def test_the_square_alone_shows_the_mean_colour_beside_the_box(context, rows):
    expected = torch.zeros(3, 32, 32)
    expected[:, rows] = warp_box(BOX, warp="square", warp_context=context)[:, rows]
    assert warp_box(BOX, warp="square-alone", warp_context=context).equal(expected)


def test_context_outside_the_image_is_the_mean_colour():
    coverage = warp_box([0, 88, 96, 112], warp_context=4)[
        2
    ]  # Four of the image's pixels to each of the warp's.
    assert (coverage[:, :3] == 0).all() and (coverage[:, 4:] == 1).all()
