"""Files of model format 1 open in every later release.

The settings and tensors below are those that release 0.1.0 writes. Never edit them: if a change fails here,
have the loader translate the old form.
"""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from rcnn_runtime import Detector, RcnnError, sample
from rcnn_runtime.system.cache import hash_file
from rcnn_train.training import run_directory

CONFIG = json.loads("""{
    "class_names": ["cat"], "class_ids": [7], "system": "faster-rcnn", "min_size": 64, "max_size": 96,
    "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225],
    "trunk": "resnet18", "trunk_strides": [4], "norm_eps": 0.00001,
    "pyramid": true, "pyramid_channels": 8, "pyramid_norm": true, "pooled_level": true,
    "anchor_sizes": [[16], [32]], "aspect_ratios": [[1]], "rpn_convs": 1, "rpn_softmax": false,
    "rpn_skipped": [], "rpn_pre_nms_top_n_test": 20, "rpn_post_nms_top_n_test": 10, "rpn_nms_thresh": 0.7,
    "rpn_score_thresh": 0, "roi_pooling": "align", "roi_size": 3, "roi_sampling_ratio": 2,
    "roi_aligned": false, "head_convs": [8], "head_fcs": [16], "bbox_reg_weights": [10, 10, 5, 5],
    "box_score_thresh": 0.05, "box_nms_thresh": 0.5, "box_detections_per_img": 100,
    "search_mode": "fast", "search_size": 64, "search_scale": 100, "search_proposals": 10,
    "warp": "stretch", "warp_size": 64, "warp_context": 4, "spp_levels": [], "box_regression": true
}""")
METADATA = json.loads("""{
    "format": 1, "precision": "fp32", "quantized": false, "frame_size": null, "part": "whole", "assumed": []
}""")


def describe_layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def describe_conv_norm(conv, norm, *shape):
    statistics = {f"{norm}.{kind}": shape[:1] for kind in ("weight", "bias", "running_mean", "running_var")}
    return {f"{conv}.weight": shape, f"{norm}.num_batches_tracked": ()} | statistics


RESNET = describe_conv_norm("trunk.conv1", "trunk.bn1", 64, 3, 7, 7)
for block, index in ((0, 1), (0, 2), (1, 1), (1, 2)):
    RESNET |= describe_conv_norm(
        f"trunk.layer1.{block}.conv{index}", f"trunk.layer1.{block}.bn{index}", 64, 64, 3, 3
    )
ALEXNET = {
    **describe_layer("trunk.0", 64, 3, 11, 11),
    **describe_layer("trunk.3", 192, 64, 5, 5),
    **describe_layer("trunk.6", 384, 192, 3, 3),
    **describe_layer("trunk.8", 256, 384, 3, 3),
    **describe_layer("trunk.10", 256, 256, 3, 3),
}
HEAD = describe_layer("head.logits", 2, 16) | describe_layer("head.deltas", 8, 16)
WITH_FPN = {
    **RESNET,
    **describe_conv_norm("pyramid.lateral.0.0", "pyramid.lateral.0.1", 8, 64, 1, 1),
    **describe_conv_norm("pyramid.output.0.0", "pyramid.output.0.1", 8, 8, 3, 3),
    **describe_layer("rpn.convs.0.0", 8, 8, 3, 3),
    **describe_layer("rpn.predict", 5, 8, 1, 1),
    **describe_conv_norm("head.convs.0.0", "head.convs.0.1", 8, 8, 3, 3),
    **describe_layer("head.fcs.0.0", 16, 8 * 9),
    **HEAD,
}
PAIRED_RPN = {
    **describe_layer("rpn.convs.0.0", 256, 256, 3, 3),
    **describe_layer("rpn.predict.scores", 2, 256, 1, 1),
    **describe_layer("rpn.predict.deltas", 4, 256, 1, 1),
}


def describe_paper(bins, *, svm):
    pool5 = 256 * bins
    tensors = ALEXNET | describe_layer("head.fcs.0.0", 16, pool5) | HEAD
    return tensors | (
        describe_layer("head.svm", 2, 16) | describe_layer("head.deltas", 8, pool5) if svm else {}
    )


PAPER = json.loads("""{
    "trunk": "alexnet", "trunk_strides": [16], "pyramid": false, "pyramid_channels": 256,
    "pyramid_norm": false, "pooled_level": false, "anchor_sizes": [[32]], "roi_pooling": "max",
    "head_convs": []
}""")
STORED = {
    "with a pyramid": ({}, WITH_FPN),
    "faster-rcnn-2015": (PAPER | {"rpn_softmax": True}, describe_paper(9, svm=False) | PAIRED_RPN),
    "fast-rcnn": (PAPER | {"system": "fast-rcnn"}, describe_paper(9, svm=False)),
    "spp-net": (PAPER | {"system": "spp-net", "spp_levels": [2, 1]}, describe_paper(9 + 4 + 1, svm=True)),
    "rcnn": (PAPER | {"system": "rcnn"}, describe_paper(9, svm=True)),
}


def write_checkpoint(path, shapes, metadata):
    tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, path, {"rcnn_edge": json.dumps(metadata)})
    return path


@pytest.mark.parametrize("name", STORED)
def test_a_checkpoint_of_format_1_opens_and_detects(name, tmp_path):
    changes, shapes = STORED[name]
    config = CONFIG | changes
    path = write_checkpoint(tmp_path / "old.safetensors", shapes, METADATA | {"config": config})
    with Detector(path, backend="torch", device="cpu", score=None) as detector:
        assert detector.config.model_dump(mode="json", include=set(config)) == config
        actual = detector(np.zeros((64, 64, 3), np.uint8))
    # With weights of zero, a cat is as likely as the background.
    assert {*zip(actual.class_name, actual.class_id, actual.confidence, strict=True)} == {("cat", 7, 0.5)}


def test_the_sample_is_still_the_onnx_file_of_the_first_release():
    """`rcnn doctor`'s tests hold each backend to its answers. To replace it, keep it for such a test."""
    assert hash_file(sample.MODEL) == "9127e95ac05cdb1b464c61e3a3df97872468a8d4a7e272d810591afced9db1da"


def test_a_checkpoint_from_a_newer_release_is_refused(tmp_path):
    path = write_checkpoint(tmp_path / "new.safetensors", {"novel": (1,)}, {"format": 1000})
    with pytest.raises(RcnnError, match="newer rcnn-edge"):
        Detector(path, backend="torch", device="cpu")


def test_a_run_from_a_newer_release_is_not_resumed(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"version": run_directory.VERSION + 1}))
    with pytest.raises(RcnnError, match="newer rcnn-edge"):
        run_directory.RunDirectory(tmp_path).read_config(resume=True)
