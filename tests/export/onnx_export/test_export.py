import onnx
import pytest
import torch
from onnx import numpy_helper

from rcnn_export.onnx_export import export as exporting
from rcnn_export.onnx_export.export import export_checkpoint
from rcnn_runtime import Detector, RcnnError
from rcnn_runtime.graph import partition, transforms
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import compare_detections
from rcnn_train import checkpoint
from tests.support import oracle, tiny

FRAMES = [oracle.make_scene(320, 240, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def expected():
    return oracle.run_torchvision(tiny.build_tiny_model(), FRAMES)


@pytest.fixture
def traced_graph(tiny_onnx, monkeypatch):
    """Tracing is slow and the same for every option, so the graph that `tiny_onnx` got is used again."""
    graph = onnx.load(tiny_onnx)

    def trace(network, metadata):
        copy = onnx.ModelProto.FromString(graph.SerializeToString())
        transforms.rebuild_from_metadata(copy, metadata)
        return copy

    monkeypatch.setattr(exporting, "trace_network", trace)
    return graph


@pytest.mark.parametrize("size", [None, Size(320, 240)], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("inline", [False, True], ids=["functions", "inline"])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_every_form_is_valid_and_detects(
    tiny_checkpoint, traced_graph, expected, tmp_path, split, inline, precision, size
):
    out = tmp_path / ("parts" if split else "model.onnx")
    report = export_checkpoint(
        Model.find(tiny_checkpoint), out, split=split, inline=inline, precision=precision, size=size
    )
    assert report.proposals and report.detections
    files = sorted(tmp_path.rglob("*.onnx"))
    assert [file.stem for file in files] == (["backbone", "roi_heads", "rpn"] if split else ["model"])
    graphs = [onnx.load(file) for file in files]
    for graph in graphs:
        onnx.checker.check_model(graph, full_check=True)
        assert graph.ir_version == 10
    assert sum(bool(node.domain) for graph in graphs for node in graph.graph.node) == (0 if inline else 3)
    weights = {
        tensor.data_type for graph in graphs for tensor in graph.graph.initializer if len(tensor.dims) > 1
    }
    assert weights == {onnx.TensorProto.FLOAT16 if precision == "fp16" else onnx.TensorProto.FLOAT}
    with Detector(out, score=None, device="cpu") as detector:
        detections = detector(FRAMES)
    assert detections[0].xyxy.dtype == "float32"
    result = compare_detections(expected, detections)
    # Half precision is checked by AP, in test_parity.py; this only shows that the file is the same model.
    assert result if precision == "fp32" else result.match_rate > 0.8, str(result)


def test_the_file_contains_no_source_paths(tiny_onnx):
    assert b"rcnn_train" not in tiny_onnx.read_bytes()


def test_a_graph_that_differs_from_pytorch_is_not_written(tiny_checkpoint, traced_graph, tmp_path):
    (tensor,) = (
        tensor for tensor in traced_graph.graph.initializer if tensor.name.endswith("head.deltas.weight")
    )
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.01, tensor.name))
    with pytest.raises(RcnnError, match=r"differs from PyTorch .* in deltas"):
        export_checkpoint(Model.find(tiny_checkpoint), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_activations_that_overflow_fp16_are_refused(tiny_checkpoint, traced_graph, tmp_path):
    network, _ = checkpoint.load_faster_rcnn(Model.find(tiny_checkpoint))
    with torch.no_grad():
        first, last = network.rpn.convs[0][0], network.rpn.predict
        first.weight *= 1e5
        first.bias.zero_()
        last.weight *= 1e-3
    checkpoint.save_checkpoint(network, tmp_path / "overflow.safetensors")
    with pytest.raises(RcnnError, match="too large for fp16: use fp32"):
        export_checkpoint(
            Model.find(tmp_path / "overflow.safetensors"), tmp_path / "model.onnx", precision="fp16"
        )


def test_a_split_export_replaces_only_an_earlier_one(tiny_checkpoint, traced_graph, tmp_path):
    model, out = Model.find(tiny_checkpoint), tmp_path / "parts"
    export_checkpoint(model, out, split=True)
    earlier = (out / "rpn.onnx").read_bytes()
    export_checkpoint(model, out, split=True, precision="fp16")
    (out / "rpn.onnx").write_bytes(earlier)
    with pytest.raises(RcnnError, match="not the three parts of one export"):
        Detector(out)
    with pytest.raises(RcnnError, match="give its directory"):
        Detector(out / "rpn.onnx")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(RcnnError, match="its own directory"):
        export_checkpoint(model, out, split=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_an_output_that_cannot_be_written_is_refused_before_loading(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "load_faster_rcnn", lambda _: pytest.fail("the checkpoint was loaded"))
    (tmp_path / "file").touch()
    with pytest.raises(RcnnError, match="cannot write"):
        export_checkpoint(Model.find(tiny_checkpoint), tmp_path / "file" / "model.onnx")


@pytest.mark.parametrize("inline", [False, True], ids=["functions", "inline"])
def test_settings_reach_a_split_file(tiny_checkpoint, traced_graph, tmp_path, inline):
    export_checkpoint(Model.find(tiny_checkpoint), tmp_path / "parts", split=True, inline=inline)
    torchvision_model = tiny.build_tiny_model()
    torchvision_model.transform.min_size, torchvision_model.transform.image_mean = (64,), [0.3, 0.4, 0.5]
    with Detector(
        tmp_path / "parts", device="cpu", score=None, config={"min_size": 64, "image_mean": [0.3, 0.4, 0.5]}
    ) as detector:
        assert compare_detections(oracle.run_torchvision(torchvision_model, FRAMES), detector(FRAMES))
    if inline:
        with pytest.raises(RcnnError, match="export it again"):
            Detector(tmp_path / "parts", max_detections=7)


def test_parts_with_different_weights_do_not_join(tiny_onnx):
    graph = onnx.load(tiny_onnx)
    first = partition.split_graph(graph)
    tensor = graph.graph.initializer[0]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, tensor.name))
    with pytest.raises(RcnnError, match="not the three parts of one export"):
        partition.join_graphs(
            [partition.split_graph(graph)["backbone"], first["rpn"], first["roi_heads"]], "parts"
        )
