import shutil

import cv2
import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import external_data_helper

from rcnn_runtime import Detector, sample
from rcnn_runtime.errors import ModelError
from rcnn_runtime.graph import loader
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models import source
from rcnn_runtime.models.metadata import PARTS
from rcnn_runtime.models.source import Model


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors", ".pth"])
@pytest.mark.parametrize("fault", ["missing", "empty", "truncated", "an image", "text", "a directory"])
def test_a_bad_model_file_is_named(suffix, fault, tiny_onnx, tiny_checkpoint, tmp_path):
    path = tmp_path / f"bad{suffix}"
    if fault == "truncated":
        import torch

        torch.save({"weights": torch.ones(9999)}, path)
        content = {".onnx": tiny_onnx, ".safetensors": tiny_checkpoint, ".pth": path}[suffix].read_bytes()
        path.write_bytes(content[: len(content) * 3 // 4])
    elif fault == "a directory":
        path.mkdir()
    elif fault != "missing":
        path.write_bytes(
            {"empty": b"", "an image": b"\xff\xd8\xff\xe0" * 99, "text": b"<html>404</html>"}[fault]
        )
    with pytest.raises(ModelError, match=rf"bad\{suffix}") as error:
        Detector(path)
    assert len(str(error.value).splitlines()) == 1


def test_an_onnx_file_without_metadata_is_refused(tiny_onnx, tmp_path):
    graph = onnx.load(tiny_onnx)
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "foreign.onnx")
    with pytest.raises(ModelError, match="not written by rcnn-edge"):
        Detector(tmp_path / "foreign.onnx")


def test_a_model_cannot_read_other_files(tiny_onnx, tmp_path):
    graph = onnx.load(tiny_onnx)
    constant = next(node for node in graph.functions[0].node if node.op_type == "Constant")
    external_data_helper.set_external_data(constant.attribute[0].t, "../private.bin")
    (tmp_path / "external.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(ModelError, match="other files"):
        Detector(tmp_path / "external.onnx")


def test_a_checkpoint_is_exported_once_for_each_content(tiny_checkpoint, tiny_onnx, tmp_path, monkeypatch):
    exports = []

    def record_export(model, out):
        exports.append(model.source.name)
        shutil.copy(tiny_onnx, out)

    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "load_entry_point", lambda *_: record_export)
    first, same, other = (tmp_path / f"{name}.safetensors" for name in ("first", "same", "other"))
    for path, extra in ((first, b""), (same, b""), (other, b" ")):
        path.write_bytes(tiny_checkpoint.read_bytes() + extra)
    load_graph(Model.find(first))
    load_graph(Model.find(same, classes="a,b,c", score=0.01, max_detections=7))
    load_graph(Model.find(other))
    load_graph(Model.find(same, config={"min_size": 64}))
    assert exports == [first.name, other.name, same.name]


def test_a_repo_is_fetched_and_a_mistyped_path_is_not(tiny_onnx, tmp_path, monkeypatch):
    requested_repos = []

    def download_file(repo, name):
        requested_repos.append(repo)
        if name != "model.onnx":
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return str(tiny_onnx)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("runs/first", "elsewhere/best.safetensors", "fasterrcnn"):
        with pytest.raises(ModelError, match="no model file"):
            Model.find(name)
    assert not requested_repos
    assert Detector("someone/pets").class_names == ("cat", "dog", "bird")
    assert set(requested_repos) == {"someone/pets"}


@pytest.mark.parametrize("name", ["~no-such-user/model.onnx", "a" * 300 + ".onnx"], ids=["home", "long"])
def test_a_path_that_the_os_rejects_is_a_model_error(name):
    with pytest.raises(ModelError):
        Model.find(name)


def test_a_directory_named_after_a_builder_does_not_shadow_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / source.DEFAULT_MODEL).mkdir()
    assert Model.find(None).source == source.DEFAULT_MODEL


def test_the_error_for_a_run_directory_names_its_model(tmp_path):
    (tmp_path / "best.safetensors").touch()
    with pytest.raises(ModelError, match=r"its model is .*best\.safetensors"):
        Model.find(tmp_path)


def test_sample_names_the_bundled_model_unless_it_is_a_split_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "sample").mkdir()  # As a user's directory of images may be called.
    assert Model.find("sample").source == sample.MODEL and Detector("sample").class_names == ("person",)
    with pytest.raises(ModelError, match="not a split model"):
        Model.find("./sample")
    for part in PARTS:
        (directory / f"{part}.onnx").touch()
    assert Model.find("sample").source.resolve() == directory


def test_the_sample_also_loads_as_a_checkpoint():
    pytest.importorskip("torch")
    frame = cv2.VideoCapture(str(sample.CLIP)).read()[1]
    actual, expected = (
        Detector("sample", backend=name, device="cpu", classes="walker")(frame)
        for name in ("torch", "onnxruntime")
    )
    assert set(actual.class_name) == {"walker"}
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.05)
