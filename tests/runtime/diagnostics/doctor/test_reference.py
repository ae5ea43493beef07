"""The reference detections, and the comparison of a backend's detections with them."""

import json

import numpy as np
import pytest
import torch

from rcnn_runtime import Detector, sample
from rcnn_runtime.detections import Detections
from rcnn_runtime.diagnostics.doctor import checks, reference
from rcnn_runtime.errors import ModelError
from rcnn_runtime.streams import read_video
from rcnn_runtime.verification.parity import to_detections
from rcnn_train.backend.module_runner import ModuleRunner
from rcnn_train.checkpoint.sample import load_sample_network
from rcnn_train.model.folding import fold_norms
from tests.runtime.diagnostics.doctor import torchvision_reference


@pytest.fixture(scope="module")
def frames():
    return reference.read_frames()


def test_stored_reference_matches_torchvision():
    stored, computed = (
        json.loads(reference.REFERENCE_PATH.read_text()),
        torchvision_reference.compute_reference(),
    )
    for old, new in zip(stored.pop("frames"), computed.pop("frames"), strict=True):
        np.testing.assert_allclose(old, new, atol=0.01)
    assert stored == computed, "run python -m tests.runtime.diagnostics.doctor.torchvision_reference"
    assert sum((detections.confidence > 0.5).sum() for detections in reference.load_detections()) > 40


def test_frames_match_ffmpeg_conversion_within_rounding(frames):
    assert np.abs(frames[0].astype(int) - next(read_video(sample.CLIP))[0]).mean() < 2


def test_modified_sample_is_rejected(monkeypatch):
    monkeypatch.setattr(sample, "MODEL", sample.CLIP)
    with pytest.raises(ModelError, match="install rcnn-edge again"):
        reference.load_detections()


def test_torch_backend_matches_reference():
    *_, last = checks._run_check("torch", "cpu")
    assert last["status"] == "ok" and last["detail"].startswith("100.0% of")


def test_rounding_every_layer_to_bf16_passes_as_bf16(frames):
    network = fold_norms(load_sample_network())
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.copy_(layer.weight.bfloat16())
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
            layer.register_forward_hook(lambda _, __, result: result.bfloat16().float())
    detections = [to_detections(ModuleRunner(network).infer([frame]))[0] for frame in frames]
    passed, detail = reference.check_detections(detections, "bf16")
    assert passed, detail


@pytest.mark.parametrize("wrong_config", [{"roi_aligned": False}, {"box_nms_thresh": 0.8}])
def test_typical_backend_bugs_fail_at_the_bf16_tolerance(frames, wrong_config):
    with Detector(
        sample.MODEL, backend="onnxruntime", device="cpu", score=None, config=wrong_config
    ) as detector:
        assert not reference.check_detections(detector(frames), "bf16")[0]


def test_empty_or_nan_detections_fail():
    expected = reference.load_detections()
    assert reference.check_detections(expected, "fp32")[0]
    assert not reference.check_detections([detections[:0] for detections in expected], "bf16")[0]
    last = expected[-1]
    scores = np.append(last.confidence[:-1], np.float32("nan"))
    with_nan = Detections(last.xyxy, scores, last.class_id, last.class_name)
    assert reference.check_detections([*expected[:-1], with_nan], "bf16") == (
        False,
        "its boxes or scores contain NaN or infinity",
    )
