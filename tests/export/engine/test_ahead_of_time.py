"""Real engines, built by TensorRT-RTX without a GPU."""

import os
import struct
from pathlib import Path

import pytest

from rcnn_export.engine.build_job import build_engine_file
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile, read_engines
from rcnn_runtime.backends.tensorrt.plugins import spec_to_arrays
from rcnn_runtime.cuda import driver
from rcnn_runtime.errors import BackendError
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.reference_data import compute_reference_data
from tests.runtime.backends.tensorrt.fixtures import AT_THE_LIMITS

rtx = pytest.importorskip("tensorrt_rtx")


def find_plugins(file):
    """The operators whose every field the plan holds: its name, type, length and values."""

    def serialize_field(name, values):
        kind = rtx.PluginFieldType.FLOAT32 if values.dtype.kind == "f" else rtx.PluginFieldType.INT32
        return name.encode() + b"\0" + struct.pack("<ii", int(kind), len(values)) + values.tobytes()

    config = file.metadata.config
    return [
        type(spec).__name__
        for spec in (config.propose, config.roi_align, config.detect)
        if all(serialize_field(*field) in file.plan for field in spec_to_arrays(spec).items())
    ]


def test_every_architecture_builds_with_three_plugins_in_both_precisions(architecture, tmp_path, monkeypatch):
    def compute_once(*arguments):
        """Both precisions are built from one float32 graph, so they have the same reference data."""
        if not reference_data:
            reference_data.update(compute_reference_data(*arguments))
        return reference_data

    sizes, reference_data = {}, {}
    monkeypatch.setattr("rcnn_export.engine.build_job.compute_reference_data", compute_once)
    for precision in ("fp32", "fp16"):
        out = tmp_path / f"{precision}.engine"
        # A long, low frame makes the reference data quick to compute.
        build_engine_file(
            Model.find(architecture.onnx), out, size=Size(1280, 60), precision=precision, target="sm86"
        )
        file = EngineFile.read(out)
        assert find_plugins(file) == ["Propose", "PyramidRoIAlign", "Detect"]
        assert (file.metadata.precision, file.header.capability, file.header.gpu) == (precision, 86, None)
        sizes[precision] = len(file.plan)
        out.unlink()
    assert sizes["fp16"] < 0.7 * sizes["fp32"]


def test_the_command_builds_a_split_model_at_the_limits_without_torch(rcnn, tiny_split, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "limits.yaml").write_text(str(AT_THE_LIMITS))
    wheel = Path(pytest.importorskip("tensorrt_rtx_libs").__file__).parent
    before = sorted(wheel.iterdir())
    options = ["--target", "sm120", "--size", "320x240", "--batch", "3", "--classes", "a,b,c"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = rcnn(
        "build",
        tiny_split,
        "--out",
        "the parts",
        "--config",
        "limits.yaml",
        *options,
        cwd=tmp_path,
        env=environment,
    )
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    assert "has not run yet" in process.stderr and "--model 'the parts'" in process.stderr
    assert sorted(wheel.iterdir()) == before

    files = read_engines(Model.find(tmp_path / "the parts").list_files())
    assert [find_plugins(file) for file in files] == [[], ["Propose"], ["PyramidRoIAlign", "Detect"]]
    header, metadata = files[0].header, files[0].metadata
    assert (header.library, header.capability, header.batch) == ("tensorrt_rtx", 120, 3)
    assert (metadata.precision, metadata.frame_size) == ("fp16", (320, 240))
    assert (metadata.config.class_names, metadata.config.propose.candidates) == (("a", "b", "c"), 6144)
    if driver.get_unavailable_reason():
        with pytest.raises(BackendError, match="TensorRT needs an NVIDIA GPU"):
            Detector(tmp_path / "the parts")


@pytest.mark.skipif(not driver.get_unavailable_reason(), reason="there is a GPU")
def test_without_a_gpu_the_command_points_to_target(rcnn, tiny_onnx, tmp_path):
    process = rcnn("build", tiny_onnx, "--out", tmp_path / "x.engine")
    assert process.returncode == 1 and "--target builds without one" in process.stderr
    assert len(process.stderr.splitlines()) == 1 and not any(tmp_path.iterdir())
