"""`Detector` with the torch backend, and training, on a real GPU."""

import numpy as np
import pytest
import torch

from rcnn_runtime import Detector
from rcnn_runtime.backends import registry
from rcnn_runtime.verification.parity import compare_detections
from rcnn_train.backend.torch_backend import TorchBackend
from rcnn_train.data import open_data
from tests.conftest import PEOPLE_ARCH
from tests.support import oracle
from tests.train.training.shapes import write_shapes

pytestmark = pytest.mark.gpu

FRAME = oracle.make_scene(640, 480)
BUSY_CYCLES = 200_000_000


@pytest.fixture(autouse=True)
def _from_source(monkeypatch):
    """A checkout that is not installed has no entry points."""
    monkeypatch.setattr(registry, "load_entry_point", lambda *_: TorchBackend)


@pytest.fixture
def detector(tiny_checkpoint):
    with Detector(tiny_checkpoint, backend="torch", device="cuda", score=None) as opened:
        yield opened


def assert_equal(found, expected):
    assert len(expected) > 0
    np.testing.assert_array_equal(found.xyxy, expected.xyxy)


def test_a_pytorch_frame_that_is_still_being_written(detector):
    expected, source = detector(FRAME), torch.from_numpy(FRAME).cuda()
    planar = torch.zeros(3, 480, 640, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        assert_equal(detector(planar.permute(1, 2, 0).copy_(source)), expected)


@pytest.mark.parametrize("protocol", ["dlpack", "array interface"])
def test_a_cupy_frame_that_is_still_being_written(detector, protocol):
    cupy = pytest.importorskip("cupy")
    expected, source = detector(FRAME), cupy.asarray(FRAME[..., ::-1].copy())
    rgb, stream = cupy.zeros_like(source), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(BUSY_CYCLES)
        cupy.copyto(rgb, source)
        frame = rgb[..., ::-1]
        if protocol != "dlpack":
            frame = type("Lent", (), {"__cuda_array_interface__": frame.__cuda_array_interface__})()
        assert_equal(detector(frame), expected)


def test_a_frame_allocates_nothing_and_gives_the_same_bits(detector):
    expected = detector(FRAME)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    for _ in range(20):
        assert_equal(detector(FRAME), expected)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def people(data, precision):
    weights = data / "people_torchvision.pth"
    options = {"backend": "torch", "device": "cuda", "precision": precision, "score": None}
    return Detector(weights, arch=PEOPLE_ARCH, classes="person", **options)


@pytest.fixture
def photos(data):
    return open_data(data / "coco128_yolo").all


def test_fp32_agrees_with_torchvision_on_photos(data, photos):
    frames = [photos.read_image(index) for index in range(60)]
    with people(data, "fp32") as detector:
        result = compare_detections(
            detector(frames), oracle.run_torchvision(oracle.load_people_model(data), frames)
        )
    assert result, result


def test_fp16_is_within_three_tenths_of_a_point_of_fp32(data, photos):
    from rcnn_train.evaluation import evaluate_detector

    with people(data, "fp32") as full, people(data, "fp16") as half:
        expected, found = (evaluate_detector(detector, photos).ap for detector in (full, half))
    assert expected > 0.02 and found == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_whole_run_in_mixed_precision_learns_shapes(tiny_checkpoint, tmp_path, precision):
    from rcnn_train.evaluation import evaluate_detector
    from rcnn_train.training.options import TrainOptions
    from rcnn_train.training.session import run_training

    pictures, val = write_shapes(tmp_path / "train", 48), write_shapes(tmp_path / "val", 12, seed=1)
    # The seeded model knows nothing of shapes, and needs no download.
    request = TrainOptions(data=[pictures], val=val, source=str(tiny_checkpoint), epochs=20, batch=4, lr=3e-3)
    scores = run_training(request, tmp_path / "run", device="cuda", precision=precision)
    assert scores.ap50 > 0.7
    with Detector(tmp_path / "run/best.safetensors", backend="torch", device="cuda", score=None) as detector:
        assert evaluate_detector(detector, open_data(val).all).ap50 == pytest.approx(scores.ap50, abs=0.05)
