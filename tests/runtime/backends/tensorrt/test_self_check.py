"""The self-check passes correct engines, and names what is wrong with others."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt import operations, self_check
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile
from rcnn_runtime.backends.tensorrt.library import load_library
from rcnn_runtime.backends.tensorrt.runner import Runner
from rcnn_runtime.cuda import driver
from rcnn_runtime.errors import BackendError
from rcnn_runtime.media.synthetic import make_synthetic_image
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.reference_data import sample_elements
from tests.runtime.backends.tensorrt.fixtures import SIZE, build_unchecked


def run_self_check(path):
    file = EngineFile.read(path)
    runner = Runner(load_library(), driver.get_gpu(0), [file.plan])
    try:
        return self_check.check_engine(runner, file)
    finally:
        runner.close()


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_a_correct_engine_passes_well_within_the_tolerance(fake_tensorrt, engines, precision, error):
    report = run_self_check(engines(precision))
    assert report.error < error
    assert report.proposals.match_rate == report.detections.match_rate == 1
    assert min(report.proposals.detection_count, report.detections.detection_count) >= 40


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("rpn1", "rpn1 is off by"),  # In the batch's last frame only.
        ("features0", "features0 is off by"),
        ("iou", "its Propose plugin did not run with the model's settings"),
        ("weights", "its Detect plugin did not run with the model's settings"),
        ("replay", "its CUDA graph gives other detections"),
    ],
)
def test_a_faulty_engine_is_rejected(emulator, engines, monkeypatch, fault, reason):
    path = engines("fp32")
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", fault)
    with pytest.raises(BackendError, match=reason):
        run_self_check(path)


@pytest.mark.parametrize(
    ("operation_type", "change", "reason"),
    [
        (operations.Propose, {"iou": 0.1}, r"; [1-9]?\d\.\d% of \d+ proposals agree"),
        (operations.PyramidRoIAlign, {"aligned": 1}, "pooled is off by"),
        (operations.PyramidRoIAlign, {"maximum": 1}, "pooled is off by"),
        (operations.Detect, {"weights": (1, 1, 1, 1)}, r"; [1-9]?\d\.\d% of \d+ detections agree"),
    ],
)
def test_a_faulty_kernel_is_detected(emulator, engines, monkeypatch, operation_type, change, reason):
    path, launch = engines("fp32"), operation_type.launch_kernels

    def launch_with_wrong_spec(operation, call):
        other = operation_type(replace(operation.spec, **change), operation.precision)
        other.kernels.load()
        launch(other, call)

    monkeypatch.setattr(operation_type, "launch_kernels", launch_with_wrong_spec)
    with pytest.raises(BackendError, match=reason):
        run_self_check(path)


@pytest.mark.parametrize("failure", [BackendError("out of resources"), KeyboardInterrupt()])
def test_a_plugin_exception_propagates_through_tensorrt(emulator, engines, monkeypatch, failure):
    def raise_failure(*_):
        raise failure

    path = engines("fp32")
    monkeypatch.setattr(operations.Detect, "launch_kernels", raise_failure)
    with pytest.raises(type(failure)) as caught:
        run_self_check(path)
    assert caught.value is failure


def test_the_box_head_is_checked_in_a_model_that_proposes_nothing(emulator, tiny_onnx, tmp_path, monkeypatch):
    out = tmp_path / "no_proposals.engine"
    build_unchecked(
        Model.find(tiny_onnx, config={"rpn_score_thresh": 1, "box_score_thresh": 1}), out, size=SIZE
    )
    assert re.search(r"100.0% of 40 proposals agree; 100.0% of \d\d+ detections", str(run_self_check(out)))
    with Detector(out, score=None) as detector:
        assert (
            len(detector.proposals(make_synthetic_image(SIZE)))
            == len(detector(make_synthetic_image(SIZE)))
            == 0
        )
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "deltas")
    with pytest.raises(BackendError, match=r"deltas is off by .* try --precision fp32"):
        run_self_check(out)


def test_an_engine_built_elsewhere_is_checked_on_its_first_load_only(
    emulator, engines, tmp_path, monkeypatch, read_stderr
):
    file, path = EngineFile.read(engines("fp16")), tmp_path / "ahead.engine"
    # The directory's name makes these bytes new to a cache that outlives the run.
    reference_data = {**file.reference_data, "directory": np.array(str(tmp_path))}
    replace(file, header=file.header.model_copy(update={"gpu": None}), reference_data=reference_data).write(
        path
    )
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_TENSORRT_FAULT", "rpn0")
        for _ in range(2):
            with pytest.raises(BackendError, match="disagrees with the model it was built from"):
                Detector(path)
    read_stderr()
    Detector(path).close()
    assert "ahead.engine on this GPU: layers are within" in read_stderr()
    Detector(shutil.copy(path, tmp_path / "copy.engine")).close()
    assert "Checked" not in read_stderr()


@pytest.mark.parametrize("shape", [(1, 256, 200, 336), (1, 15, 64, 64), (64, 91), (3, 5)])
def test_samples_reach_every_channel(shape):
    channels = np.broadcast_to(np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2)), shape)
    assert set(sample_elements(channels)) == set(range(shape[1]))


def test_the_synthetic_image_has_the_requested_size_and_the_full_range():
    frame = make_synthetic_image(Size(300, 200))
    assert (frame.shape, frame.min(), frame.max()) == ((200, 300, 3), 0, 255)
