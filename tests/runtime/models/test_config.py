import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rcnn_runtime.errors import ModelError
from rcnn_runtime.models import operators
from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_runtime.models.metadata import Metadata

CONFIG = ModelConfig(class_names=("a",), class_ids=(1,))
HYPOTHESIS_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@HYPOTHESIS_SETTINGS
@given(st.integers(20, 5000), st.integers(20, 5000))
@example(627, 251)
def test_frames_are_resized_to_torchvisions_size(width, height):
    import torch
    from torchvision.models.detection.transform import _resize_image_and_masks

    sizes = CONFIG.with_changes({"min_size": 320, "max_size": 640}).compute_sizes(Size(width, height))
    resized, _ = _resize_image_and_masks(torch.empty(1, height, width, device="meta"), 320, 640)
    assert sizes.resized == (resized.shape[2], resized.shape[1])
    assert all(p % 32 == 0 and 0 <= p - r < 32 for p, r in zip(sizes.padded, sizes.resized, strict=True))


@HYPOTHESIS_SETTINGS
@given(
    st.lists(st.integers(2, 900), min_size=1, max_size=5), st.lists(st.floats(0.1, 8), min_size=1, max_size=4)
)
def test_anchors_are_torchvisions(sizes, ratios):
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    config = CONFIG.with_changes({"anchor_sizes": [sizes] * 5, "aspect_ratios": ratios})
    np.testing.assert_array_equal(
        config.compute_cell_anchors()[4], AnchorGenerator((sizes,), (ratios,)).cell_anchors[0]
    )


def test_torchvisions_shorthands_mean_the_same_here():
    assert CONFIG.with_changes({"anchor_sizes": [32, 64, 128, 256, 512], "min_size": [640, 800]}) == CONFIG


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"min_sise": 5}, "min_sise: no such setting"),
        ({"min_size": "large"}, "min_size"),
        ({"box_nms_thresh": float("nan")}, "box_nms_thresh"),
        ({"image_mean": [123, 116, 103]}, "image_mean.0: .* less than or equal to 1"),
        ({"class_names": ["a\x1b[2J"]}, "control character"),
        ({"class_names": [" \u00a0"]}, "blank"),
        ({"class_names": ["x" * 257]}, "at most 256"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"anchor_sizes": [[32]] * 4}, "each of 5 levels"),
        ({"anchor_sizes": [[32]] * 4 + [[1, 2]]}, "same number of anchors"),
        ({"trunk_strides": [4, 16, 32, 32]}, "double"),
        ({"trunk": "timm/hf-hub:someone/else"}, "trunk"),
        ({"class_ids": [1, 2]}, "one distinct id"),
        ({"rpn_pre_nms_top_n_test": operators.MAX_CANDIDATES + 1}, str(operators.MAX_CANDIDATES)),
        ({"rpn_post_nms_top_n_test": operators.MAX_PROPOSALS + 1}, str(operators.MAX_PROPOSALS)),
        ({"box_detections_per_img": operators.MAX_DETECTIONS + 1}, str(operators.MAX_DETECTIONS)),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(ModelError, match=message):
        CONFIG.with_changes(changes)


@pytest.mark.parametrize("text", ["", "640", "0x480", "640x", "1e3x2", "99999x10", "-1x5"])
def test_a_bad_size_names_the_expected_format(text):
    with pytest.raises(ModelError, match="WIDTHxHEIGHT"):
        Size.parse(text)


def test_metadata_round_trips():
    metadata = Metadata(config=CONFIG.with_changes({"class_names": ["猫"]}), frame_size=Size.parse("640X480"))
    assert Metadata.from_json(metadata.model_dump_json(), "file") == metadata


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not written by rcnn-edge"),
        ('{"format": 2, "novel": 1}', "newer rcnn-edge"),
        ('{"format": 1}', "config"),
        ("[1]", "damaged"),
        ("[" * 10_000, "damaged"),
    ],
    ids=["none", "newer", "no config", "list", "nested"],
)
def test_bad_metadata_is_refused(text, message):
    with pytest.raises(ModelError, match=message):
        Metadata.from_json(text, "file")
