"""ONNX Runtime's checks on a GPU, with the CPU provider in its place, and its child process on an Orin."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from rcnn_runtime.backends.onnxruntime import backend, subprocess_session
from rcnn_runtime.backends.onnxruntime import session as session_module
from rcnn_runtime.backends.onnxruntime.subprocess_session import SubprocessSession
from rcnn_runtime.errors import BackendError
from rcnn_runtime.graph import transforms
from rcnn_runtime.models.source import Model
from tests.docs.pages import ROOT
from tests.support.scenes import make_scene

FRAME = make_scene(160, 120)


@pytest.fixture
def open_on_gpu(monkeypatch):
    monkeypatch.setattr(backend, "list_gpu_names", lambda: ["Fake GPU"])
    monkeypatch.setattr(backend, "get_gpu_providers", lambda _index: [backend.CPU])
    monkeypatch.setattr(backend, "CUDA", backend.CPU)
    return lambda path, **options: backend.OnnxRuntimeBackend(Model.find(path), device="cuda:0", **options)


def test_a_missing_cudnn_shows_when_the_backend_opens(tiny_onnx, open_on_gpu, monkeypatch):
    def fail_to_run(*_arguments):
        raise RuntimeError("cuDNN is unavailable")

    assert open_on_gpu(tiny_onnx).precision == "fp16"
    session = SimpleNamespace(run=fail_to_run, get_providers=lambda: [backend.CPU])
    monkeypatch.setattr(backend, "open_session", lambda *_: session)
    with pytest.raises(BackendError, match=r"first frame \(cuDNN is unavailable\).*install"):
        open_on_gpu(tiny_onnx)


def fill_weights(graph, output_name, value):
    layer = next(node for node in graph.graph.node if node.output[0] == output_name)
    (tensor,) = (tensor for tensor in graph.graph.initializer if tensor.name == layer.input[1])
    tensor.CopyFrom(numpy_helper.from_array(np.full_like(numpy_helper.to_array(tensor), value), tensor.name))


def test_a_model_that_overflows_fp16_runs_in_fp32_unless_fp16_is_named(
    tiny_onnx, tmp_path, open_on_gpu, capsys
):
    fill_weights(graph := onnx.load(tiny_onnx), "deltas", 3e4)
    onnx.save(graph, path := tmp_path / "large.onnx")
    assert open_on_gpu(path).precision == "fp32" and "too large for fp16" in capsys.readouterr().err
    with pytest.raises(BackendError, match="too large for fp16: use --precision fp32"):
        open_on_gpu(path, precision="fp16")


def test_a_frame_that_overflows_fp16_is_run_again_in_fp32(tiny_onnx, open_on_gpu, monkeypatch):
    def convert_with_overflow(graph, to_half=transforms.convert_to_fp16):
        """The CPU provider computes fp16 layers in float32, so they do not overflow by themselves."""
        to_half(graph)
        fill_weights(graph, "deltas", np.inf)

    monkeypatch.setattr(transforms, "convert_to_fp16", convert_with_overflow)
    automatic = open_on_gpu(tiny_onnx)
    assert automatic.precision == "fp16"
    expected = open_on_gpu(tiny_onnx, precision="fp32").infer([FRAME])
    np.testing.assert_array_equal(automatic.infer([FRAME])["boxes"], expected["boxes"])
    assert automatic.precision == "fp32"
    with pytest.raises(BackendError, match="in a frame are too large for fp16"):
        open_on_gpu(tiny_onnx, precision="fp16").infer([FRAME])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_inlined_file_passes_the_checks_in_its_own_precision(tiny_onnx, tmp_path, open_on_gpu, precision):
    graph = onnx.load(tiny_onnx)
    if precision == "fp16":
        transforms.convert_to_fp16(graph)
    transforms.inline_functions(graph)
    onnx.save(graph, path := tmp_path / "inlined.onnx")
    opened = open_on_gpu(path)
    assert opened.infer([FRAME])["count"][0] and opened.precision == precision


@pytest.mark.parametrize(
    ("machine", "online_cpus", "version", "expected"),
    [
        ("aarch64", "0-3,6-7", "1.23.2", True),
        ("aarch64", "0-7", "1.23.2", False),
        ("aarch64", "0-3,6-7", "1.27.0", False),
        ("x86_64", "0-3,6-7", "1.23.2", False),
    ],
)
def test_only_an_affected_machine_needs_a_child_process(
    tmp_path, monkeypatch, machine, online_cpus, version, expected
):
    monkeypatch.setattr(subprocess_session.platform, "machine", lambda: machine)
    monkeypatch.setattr(subprocess_session, "distributions", lambda name: [SimpleNamespace(version=version)])
    monkeypatch.setattr(subprocess_session, "ONLINE_CPUS_FILE", path := tmp_path / "online")
    path.write_text(f"{online_cpus}\n")
    assert subprocess_session.needs_subprocess.__wrapped__() is expected


def test_on_such_a_machine_the_parent_never_imports_onnx_runtime(tiny_onnx):
    program = """
import sys
from rcnn_runtime import Detector
from rcnn_runtime.backends.onnxruntime import session
from rcnn_runtime.backends.tensorrt import backend
from rcnn_runtime.backends.tensorrt import self_check
from rcnn_export.engine import build_job
from tests.support.scenes import make_scene
session.needs_subprocess = lambda: True
detections = Detector(sys.argv[1], backend="onnxruntime", device="cpu", score=0.1)(make_scene(160, 120))
print(len(detections), "onnxruntime" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tiny_onnx], text=True, cwd=ROOT)
    expected = backend.OnnxRuntimeBackend(Model.find(tiny_onnx)).infer([FRAME])
    assert output.split() == [str((expected["scores"] >= 0.1).sum()), "False"]


def test_a_child_session_passes_on_errors_and_names_the_cause_of_a_crash(tiny_onnx):
    session = SubprocessSession(
        partial(session_module._create_session, tiny_onnx.read_bytes(), [backend.CPU], None, False)
    )
    assert [value.name for value in session.get_inputs()] == ["frames"]
    with pytest.raises(RuntimeError, match="frames"):
        session.run(None, {})
    session._process.kill()
    for _ in range(2):
        with pytest.raises(BackendError, match=r"gaps in their ids.*nvpmodel"):
            session.get_providers()
