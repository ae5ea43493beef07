"""Which engines are opened, which are rejected and how, and when the cache builds another."""

import shutil
import sys
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest

from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt import backend, library
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile
from rcnn_runtime.errors import BackendError, ModelError
from rcnn_runtime.models.source import Model
from tests.runtime.backends.tensorrt.fixtures import make_frames, use_fake_tensorrt


def copy_with_header(source, path, **header):
    file = EngineFile.read(source)
    replace(file, header=file.header.model_copy(update=header)).write(path)
    return path


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:2], "truncated or corrupt"),
        (lambda content: content[: len(content) // 2], "truncated or corrupt"),
        (lambda content: content[:-1], "truncated or corrupt"),
        (lambda content: content[:-9000] + bytes(100) + content[-8900:], "truncated or corrupt"),
        (lambda content: b"ftrt" + bytes(5000), "not an engine that rcnn build wrote"),
    ],
)
def test_a_corrupt_or_unrelated_file_is_reported(emulator, engines, tmp_path, corrupt, reason):
    path = tmp_path / "bad.engine"
    path.write_bytes(corrupt(engines("fp16").read_bytes()))
    with pytest.raises(ModelError, match=f"bad.engine .*{reason}"):
        Detector(path)


def test_an_unrelated_archive_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "weights.engine", "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(ModelError, match="not an engine that rcnn build wrote"):
        Detector(tmp_path / "weights.engine")


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        (
            {"gpu": "Orin", "capability": 87},
            r"TensorRT 10.3.0 for Orin \(sm87\), but this is TensorRT 10.3.0 on Emulated GPU \(sm86\)",
        ),
        ({"version": "10.16.1"}, "built with TensorRT 10.16.1 .* this is TensorRT 10.3.0"),
        ({"format": 1}, "from another release"),
        ({"format": 3}, "from another release"),
        ({"workspaces": (16, 16)}, "reserves too little workspace"),
    ],
)
def test_an_engine_for_another_environment_says_how_to_rebuild(emulator, engines, tmp_path, header, reason):
    with pytest.raises(ModelError, match=f"(?s){reason}.*rcnn build MODEL"):
        Detector(copy_with_header(engines("fp16"), tmp_path / "other.engine", **header))


def test_the_parts_of_a_split_engine_stay_together(emulator, engines, tmp_path):
    directory = shutil.copytree(engines("split"), tmp_path / "parts")
    with pytest.raises(ModelError, match="only the rpn of a split model: give its directory"):
        Detector(directory / "rpn.engine")
    file = EngineFile.read(directory / "rpn.engine")
    replace(file, reference_data={**file.reference_data, "logits": file.reference_data["logits"] + 1}).write(
        directory / "rpn.engine"
    )
    with pytest.raises(ModelError, match="not the three parts of one build"):
        Detector(directory)


def test_names_can_change_but_what_is_built_in_cannot(emulator, engines):
    with Detector(engines("fp16"), classes="a,b,c", score=None) as detector:
        assert set(detector(make_frames(1)[0]).class_name) == set("abc")
    with pytest.raises(ModelError, match=r"box_detections_per_img is 100 in .* --config with 300"):
        Detector(engines("fp16"), max_detections=300)
    with pytest.raises(BackendError, match="is fp16: build it again for fp32"):
        Detector(engines("fp16"), precision="fp32")
    with pytest.raises(BackendError, match="NVIDIA GPUs only"):
        Detector(engines("fp16"), device="cpu")
    with pytest.raises(BackendError, match="no GPU cuda:1"):
        Detector(engines("fp16"), device="cuda:1")


def test_a_missing_or_old_tensorrt_says_what_to_install(emulator, engines, tiny_onnx, monkeypatch):
    path = engines("fp16")
    library._import_library.cache_clear()
    monkeypatch.setattr("tensorrt.__version__", "8.6.2")
    with pytest.raises(BackendError, match=r"8\.6\.2 is too old; the plugins need 10\.3"):
        Detector(path)
    with monkeypatch.context() as patch:
        for name in library.DISPLAY_NAMES:
            patch.setitem(sys.modules, name, None)
        for model in (path, tiny_onnx):
            with pytest.raises(BackendError, match=r"not installed: .*jetpack6.* run .*install .*\[cu13\]"):
                Detector(model, backend="tensorrt")
        with pytest.raises(BackendError, match=r"TensorRT-RTX is not installed: run .*install .*\[rtx\]"):
            library.load_library(library.RTX)


def test_bindings_that_misread_this_numpy_are_rejected(emulator, monkeypatch):
    field = sys.modules["tensorrt"].PluginField
    monkeypatch.setattr("tensorrt.PluginField", lambda name, data, kind: field(name, data[[0, 0]], kind))
    with pytest.raises(BackendError, match=r'misreads NumPy .* "numpy<2"'):
        library.load_library()


def test_an_onnx_file_is_built_once(emulator, tiny_onnx, read_stderr):
    image = make_frames(1)[0]
    with Detector(tiny_onnx, backend="tensorrt", score=0.1) as detector:
        assert detector.description == "tensorrt on Emulated GPU, fp16"
        assert detector.backend.metadata.frame_size == (160, 96)
        first = detector(image)
    read_stderr()
    with Detector(tiny_onnx, backend="tensorrt", score=0.2, classes="a,b,c") as detector:
        second = detector(image)
    assert "Building" not in read_stderr()
    assert len(second) and set(second.class_name) <= set("abc")
    np.testing.assert_array_equal(second.xyxy, first[first.confidence >= 0.2].xyxy)


def test_the_cache_key_covers_weights_settings_versions_and_gpu(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    monkeypatch.setattr(backend, "load_entry_point", lambda *_: lambda _model, out, *_: out.touch())
    path = shutil.copy(tiny_onnx, tmp_path / "model.onnx")

    def get_engine(precision="auto", capability=86, version="10.3.0", **settings):
        with use_fake_tensorrt(emulate=True, capability=capability):
            sys.modules["tensorrt"].__version__ = version
            return backend.get_cached_engine(Model.find(path, **settings), 0, precision)

    first = get_engine()
    assert first == get_engine("fp16", score=0.7, classes="a,b,c")
    others = [
        get_engine("fp32"),
        get_engine(capability=87),
        get_engine(version="10.3.1"),
        get_engine(score=0.01),
    ]
    others += [get_engine(max_detections=5), get_engine(config={"min_size": 64})]
    graph = onnx.load(path)
    weights = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes(4) + weights.raw_data[4:]
    onnx.save(graph, path)
    assert len({first, *others, get_engine()}) == len(others) + 2
