"""The 2015 network, and an RPN that skips levels, from PyTorch to each runtime."""

import pytest

from rcnn_export.engine.build_job import build_engine_file
from rcnn_export.onnx_export.export import export_checkpoint
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt.engine_file import read_engines
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import compare_detections
from rcnn_train.checkpoint import save_checkpoint
from tests.runtime.backends.tensorrt.fixtures import build_unchecked, fake_tensorrt  # noqa: F401
from tests.support import oracle, variants

SIZE = Size(96, 64)
FRAMES = [oracle.make_scene(*SIZE, seed) for seed in range(2)]


def detect_frames(model, **options):
    with Detector(model, score=None, **options) as detector:
        return detector(FRAMES)


@pytest.fixture(scope="module", params=variants.ALL)
def exported(request, tmp_path_factory):
    """The split model's directory, and PyTorch's detections."""
    directory = tmp_path_factory.mktemp(request.param)
    save_checkpoint(
        variants.build_seeded_network(variants.ALL[request.param]), directory / "model.safetensors"
    )
    export_checkpoint(Model.find(directory / "model.safetensors"), directory / "split", split=True)
    return directory / "split", detect_frames(directory / "model.safetensors", backend="torch", device="cpu")


def assert_detections_match(detections, expected):
    result = compare_detections(detections, expected, min_score=0.1)
    assert result and result.detection_count > 10, result


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_cpu_backends_match_pytorch(exported, backend):
    assert_detections_match(
        detect_frames(exported[0], backend=backend, device="cpu", precision="fp32"), exported[1]
    )


def test_an_engine_passes_its_self_check_and_agrees(exported, fake_tensorrt, tmp_path):  # noqa: F811
    engine = build_unchecked(Model.find(exported[0]), tmp_path / "engines", size=SIZE, precision="fp32")
    assert_detections_match(detect_frames(engine), exported[1])


def test_tensorrt_rtx_builds_it(exported, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from tests.export.engine.test_ahead_of_time import find_plugins

    build_engine_file(
        Model.find(exported[0]), tmp_path / "engines", size=SIZE, precision="fp16", target="sm86"
    )
    files = read_engines(Model.find(tmp_path / "engines").list_files())
    assert [find_plugins(file) for file in files] == [[], ["Propose"], ["PyramidRoIAlign", "Detect"]]
