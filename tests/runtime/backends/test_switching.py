"""`auto` on the emulated GPU. TensorRT is the stand-in, and the fallback is ONNX Runtime on the CPU."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest

from rcnn_runtime import Detector
from rcnn_runtime.backends import registry, switching
from rcnn_runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from rcnn_runtime.backends.tensorrt import background
from rcnn_runtime.errors import BackendError
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.media.yuv import BT601, YuvFrame
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.cache import find_entry
from tests.runtime.backends.tensorrt.fixtures import SIZE, emulator, make_frames  # noqa: F401
from tests.runtime.streams.fixtures import write_clip

pytestmark = pytest.mark.usefixtures("emulator")
OTHER_SIZE = Size(96, 128)


class FakeTorchBackend(OnnxRuntimeBackend):
    name = "torch"

    def __init__(self, model, *, device, precision, mode):
        super().__init__(model, device="cpu", precision=precision)
        self.on_gpu, self.max_batch = True, 4


@pytest.fixture(autouse=True)
def _use_fake_gpu(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(registry, "list_gpu_names", lambda: ["Emulated GPU"])
    monkeypatch.setattr(registry, "load_entry_point", lambda *_: FakeTorchBackend)


@pytest.fixture
def builds(monkeypatch):
    """The builds that were requested. None runs."""
    requested = []

    def request_build(model, precision, _index, _engine_key):
        requested.append(SimpleNamespace(size=model.frame_size, precision=precision, future=Future()))
        requested[-1].cancel = requested[-1].future.cancel
        return requested[-1]

    monkeypatch.setattr(switching, "BackgroundBuild", request_build)
    return requested


@pytest.fixture
def without_gpu_fallback(monkeypatch):
    """As on a Jetson."""
    monkeypatch.setattr(registry, "GPU_BACKENDS", ("tensorrt",))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def start_build(detector, size=SIZE):
    detector.backend.expect_frame_size(size)
    detector(make_frames(1, size)[0])


def assert_same_boxes(actual, expected):
    assert len(expected)
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.05)


def test_a_recurring_size_switches_to_its_engine_and_the_next_start_loads_it(
    tiny_onnx, tmp_path, capsys, monkeypatch, request
):
    images, other_image = make_frames(3), make_frames(1, OTHER_SIZE)[0]
    options = {"score": 0.3, "config": {"bbox_reg_weights": (10, 10, 5, 5)}}
    with Detector(tiny_onnx, classes="a,b,c", **options) as detector:
        other_expected = detector(other_image)
        start_build(detector)
        expected = detector(images)
        assert detector.description.startswith("torch") and "in the background" in capsys.readouterr().err
        wait_until(detector.backend._build[1].future.done)
        for actual, reference in zip(detector(images), expected, strict=True):
            assert_same_boxes(actual, reference)
            assert list(actual.class_name) == list(reference.class_name)
        assert detector.description == "tensorrt on Emulated GPU, fp32"
        assert capsys.readouterr().err.count("Switched 150x110 frames from torch to tensorrt") == 1
        _, (detections, proposals) = detector.detect_and_propose(images[:2])
        assert_same_boxes(detections, expected[1])
        assert len(proposals)
        np.testing.assert_array_equal(detector(other_image).xyxy, other_expected.xyxy)
        assert detector.backend.name == "torch"

    write_clip(clip := tmp_path / "clip.mp4", size=SIZE, count=3)
    with Detector(tiny_onnx, **options) as detector, detector.stream(clip) as stream:
        assert [detector.backend.name for _ in stream] == ["tensorrt"] * 3
        buffer = detector.backend.allocate_host_buffer(SIZE.width * SIZE.height * 3 // 2)
        assert detector.backend._engines[SIZE].runner.pipeline.pinned.owns_address(buffer.ctypes.data)
    assert "Building" not in capsys.readouterr().err

    # A build that ends while batches are in flight.
    builds = request.getfixturevalue("builds")
    monkeypatch.setattr(switching, "find_entry", lambda *_: None)
    with Detector(tiny_onnx, **options) as detector:
        detector.backend.expect_frame_size(SIZE)
        waits = [detector.submit(images[:1])]
        builds[0].future.set_result(None)
        monkeypatch.setattr(switching, "find_entry", find_entry)
        waits += [detector.submit([image]) for image in images[1:]]
        assert detector.backend.name == "tensorrt"
        for wait, reference in zip(waits, expected, strict=True):
            assert_same_boxes(wait()[0], reference)


def test_a_failed_build_is_reported_and_not_retried_at_the_next_start(tiny_onnx, monkeypatch, capsys):
    outcomes = [SimpleNamespace(failure="it was killed")]
    monkeypatch.setattr(background, "run_in_subprocess", lambda *_, **__: outcomes.pop())
    for expected in ("without TensorRT: it was killed", "an earlier build failed"):
        with Detector(tiny_onnx) as detector:
            start_build(detector)
            wait_until(lambda: detector(make_frames(1)) and not detector.backend._build)
            detector(make_frames(2))
        assert capsys.readouterr().err.count(expected) == 1 and detector.backend.name == "torch"


def test_closing_ends_a_build_and_records_no_failure(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "hang")
    earlier = set(psutil.Process().children(recursive=True))

    def list_build_processes():
        return set(psutil.Process().children(recursive=True)) - earlier

    with Detector(tiny_onnx) as detector:
        start_build(detector)
        wait_until(lambda: len(list_build_processes()) == 2)  # The second is TensorRT's own.
        processes, start = list_build_processes(), time.monotonic()
    assert time.monotonic() - start < 5
    wait_until(lambda: not any(map(is_running, processes)))
    assert not list(tmp_path.glob("cache/*.failed"))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_exiting_without_closing_ends_a_build(tiny_onnx, monkeypatch):
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "hang")
    program = """
import sys, psutil
from rcnn_runtime.models.source import Model
from rcnn_runtime.backends.tensorrt.background import BackgroundBuild
build = BackgroundBuild(Model.find(sys.argv[1]), "fp32", 0, "key")
while not (children := psutil.Process().children()):
    pass
print(children[0].pid)
"""
    process_id = subprocess.check_output([sys.executable, "-c", program, tiny_onnx], timeout=60)
    assert not psutil.pid_exists(int(process_id))


@pytest.mark.parametrize(("size_count", "expected"), [(1, 1), (2, 1), (5, 0)])
def test_a_loop_gets_an_engine_unless_its_sizes_are_mixed(
    tiny_onnx, builds, monkeypatch, size_count, expected
):
    monkeypatch.setattr(switching, "WINDOW_FRAMES", 10)
    monkeypatch.setattr(switching, "MIN_WINDOW_FRAMES_PER_SIZE", 2)
    with Detector(tiny_onnx) as detector:
        for index in range(12):
            assert not builds or index >= 10
            detector(make_frames(1, Size(64 + index % size_count, 48))[0])
    assert len(builds) == expected and all(build.future.cancelled() for build in builds)


def test_sizes_are_built_one_at_a_time_and_each_once(tiny_onnx, builds, capsys):
    with Detector(tiny_onnx) as detector:
        for size in (SIZE, OTHER_SIZE):
            start_build(detector, size)
        assert [build.size for build in builds] == [SIZE]
        builds[0].future.set_result(None)
        detector([*make_frames(1), *make_frames(1, OTHER_SIZE)])
    assert [build.size for build in builds] == [SIZE, OTHER_SIZE]
    assert "is no longer in the cache" in capsys.readouterr().err


def test_a_file_of_one_size_needs_no_hint(tiny_onnx, tmp_path, builds):
    transforms.fix_input_shape(graph := load_graph(Model.find(tiny_onnx)), OTHER_SIZE)
    onnx.save(graph, path := tmp_path / "fixed.onnx")
    with Detector(path) as detector:
        detector(make_frames(1)[0])
    assert len(builds) == 1


def test_a_replaced_model_file_gives_no_engine(tiny_onnx, tmp_path, builds, capsys):
    with Detector(path := shutil.copy(tiny_onnx, tmp_path / "model.onnx")) as detector:
        path.write_bytes(b"other weights")
        start_build(detector)
    assert not builds and "has changed since it was loaded" in capsys.readouterr().err


def test_a_named_backend_is_never_replaced(tiny_onnx, builds):
    with Detector(tiny_onnx, backend="torch") as detector:
        start_build(detector)
        assert type(detector.backend) is FakeTorchBackend and not builds


def test_without_a_gpu_fallback_the_cpu_runs_until_the_engine_is_built(
    tiny_onnx, builds, without_gpu_fallback, capsys
):
    planes = np.zeros(SIZE.width * SIZE.height * 3 // 2, np.uint8)
    frame = YuvFrame(planes, (SIZE.height, SIZE.width, 3), False, BT601, False, lambda: make_frames(1)[0])
    with Detector(tiny_onnx, score=0.1) as detector:
        assert "is used only for frames of a recurring size" in capsys.readouterr().err
        detector.backend.expect_frame_size(SIZE)
        assert_same_boxes(detector(frame), detector(frame.to_bgr()))
        assert " on CPU" in detector.description and [build.precision for build in builds] == ["fp16"]


def test_a_named_gpu_is_never_replaced_by_the_cpu(tiny_onnx, without_gpu_fallback, monkeypatch):
    monkeypatch.setattr("rcnn_export.engine.build_job.BuildJob.write_engine", raise_build_error)
    with pytest.raises(BackendError, match=r"nothing can run on Emulated GPU\. tensorrt: no memory"):
        Detector(tiny_onnx, device="cuda")


def raise_build_error(*_arguments, **_options):
    raise BackendError("no memory")


def test_onnx_runtime_is_tried_after_torch(tiny_onnx, monkeypatch, capsys):
    monkeypatch.setattr(registry, "load_entry_point", lambda *_: raise_build_error)
    monkeypatch.setattr("rcnn_runtime.backends.onnxruntime.backend.OnnxRuntimeBackend", FakeTorchBackend)
    assert Detector(tiny_onnx).backend.on_gpu
    assert "passed over. torch: no memory" in capsys.readouterr().err
