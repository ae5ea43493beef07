import multiprocessing
import subprocess
import sys
from importlib.util import find_spec

import cv2
import numpy as np
import onnx
import pytest

from rcnn_runtime import Detector, sample
from rcnn_runtime.backends.openvino import compiler
from rcnn_runtime.backends.registry import open_graph
from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.errors import BackendError, SourceError
from rcnn_runtime.graph import transforms
from rcnn_runtime.models.config import Size
from rcnn_runtime.verification.parity import compare_detections, to_detections
from tests.support.scenes import make_scene

pytestmark = pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO, installed on x86-64")
FRAMES = [
    make_scene(*shape, seed) for seed, shape in enumerate([(320, 240), (251, 627), (40, 40), (900, 300)] * 3)
]


def test_auto_takes_it_on_a_cpu(tiny_onnx):
    assert Detector(tiny_onnx, device="cpu").description == "openvino on CPU, fp32"


@pytest.mark.parametrize(
    "change",
    [
        transforms.inline_functions,
        transforms.convert_to_fp16,
        lambda graph: transforms.fix_input_shape(graph, Size(320, 240)),
    ],
)
def test_it_runs_each_form_of_the_file_as_onnx_runtime_does(tiny_onnx, change):
    change(graph := onnx.load(tiny_onnx))
    ours, other = (open_graph(graph, name, "cpu").infer(FRAMES[:1]) for name in ("openvino", "onnxruntime"))
    assert compare_detections(to_detections(ours), to_detections(other))


def test_throughput_mode_runs_mixed_sizes_side_by_side_with_the_same_answers(tiny_onnx, monkeypatch):
    singles = Detector(tiny_onnx, backend="openvino", score=0.1).detect_and_propose(FRAMES)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with Detector(tiny_onnx, backend="openvino", score=0.1, mode="throughput") as detector:
        assert detector.max_batch == 8
        for single, (found, proposals) in zip(singles, detector.detect_and_propose(FRAMES), strict=True):
            np.testing.assert_allclose(found.xyxy, single[0].xyxy, atol=0.02)
            np.testing.assert_allclose(proposals, single[1], atol=0.02)
        with pytest.raises(SourceError, match="takes a list"):
            detector.detect_and_propose(FRAMES[0])


def test_a_second_start_compiles_nothing_and_a_new_threshold_no_layers(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    first = Detector(tiny_onnx, backend="openvino", score=0.1)(FRAMES[0])
    for name in ("backbone", "head"):
        monkeypatch.setattr(
            f"rcnn_runtime.backends.openvino.stages.build_{name}_stage",
            lambda *_, **__: pytest.fail("compiled again"),
        )
    assert len(Detector(tiny_onnx, backend="openvino", score=0.001)(FRAMES[0])) > len(first) > 0
    monkeypatch.setattr(compiler.import_openvino().Core, "compile_model", None)
    np.testing.assert_array_equal(
        Detector(tiny_onnx, backend="openvino", score=0.1)(FRAMES[0]).xyxy, first.xyxy
    )


def test_other_weights_under_the_same_name_are_compiled_anew(tiny_onnx, tmp_path):
    graph, path = onnx.load(tiny_onnx), tmp_path / "model.onnx"
    onnx.save(graph, path)
    assert len(Detector(path, backend="openvino", score=0.3)(FRAMES[0]))
    (bias,) = [tensor for tensor in graph.graph.initializer if tensor.name.endswith("logits.bias")]
    bias.raw_data = np.array([99, 0, 0, 0], np.float32).tobytes()
    onnx.save(graph, path)
    assert not len(Detector(path, backend="openvino", score=0.3)(FRAMES[0]))


def test_damaged_entries_of_the_cache_are_replaced(tiny_onnx, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    with Detector(tiny_onnx, backend="openvino", score=0.1) as detector:
        expected = detector(FRAMES[0])
    empty, truncated, *_, altered = blobs = sorted(
        tmp_path.glob("*.blob"), key=lambda blob: blob.stat().st_size
    )
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:1000])
    with altered.open("r+b") as file:  # OpenVINO loads such weights without complaint.
        file.seek(altered.stat().st_size // 4)
        file.write(bytes(altered.stat().st_size // 4))
    detections = Detector(tiny_onnx, backend="openvino", score=0.1)(FRAMES[0])
    np.testing.assert_array_equal(detections.xyxy, expected.xyxy)
    assert capsys.readouterr().err.count("is damaged, so it is rebuilt") == 3
    assert len(list(tmp_path.glob("*.blob"))) == len(blobs)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_in_throughput_mode_gets_an_error_and_does_not_hang(tiny_onnx, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")

    def in_the_child():
        with pytest.raises(BackendError, match="fork"):
            detector(FRAMES[0])

    with Detector(tiny_onnx, backend="openvino", score=0.1, mode="throughput") as detector:
        child = multiprocessing.get_context("fork").Process(target=in_the_child)
        child.start()
        child.join(30)
        child.kill()
    assert child.exitcode == 0


def test_it_runs_where_no_cache_can_be_written(tiny_onnx, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "file" / "cache"))
    assert len(Detector(tiny_onnx, backend="openvino", score=0.1)(FRAMES[0]))


def test_rois_in_several_lots_give_the_same_answers(tiny_onnx, monkeypatch):
    detector = Detector(tiny_onnx, backend="openvino", score=0.1)
    whole = detector(FRAMES[0])
    monkeypatch.setattr("rcnn_runtime.backends.openvino.backend.MAX_ROIS_PER_RUN", 7)
    assert len(whole) > 7
    np.testing.assert_allclose(detector(FRAMES[0]).xyxy, whole.xyxy, atol=0.01)


def test_no_proposals_give_no_detections(tiny_onnx):
    detector = Detector(tiny_onnx, backend="openvino", score=0, config={"rpn_score_thresh": 1})
    ((found, proposals),) = detector.detect_and_propose(FRAMES[:1])
    assert found.xyxy.shape == proposals.shape == (0, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "openvino", "device": "cuda"}, "runs on the CPU"),
        ({"backend": "openvino", "precision": "fp16"}, "cannot compute in fp16"),
        ({"backend": "onnxruntime", "precision": "bf16"}, "only the openvino backend"),
    ],
)
def test_what_it_cannot_do_is_an_error(tiny_onnx, options, message):
    with pytest.raises(BackendError, match=message):
        Detector(tiny_onnx, **options)


@pytest.mark.parametrize(
    ("fp32_stages", "precision", "backbone", "head"),
    [
        ((), "auto", "bf16", "bf16"),
        (("backbone",), "auto", "f32", "bf16"),
        (("head",), "auto", "bf16", "f32"),
        (("backbone", "head"), "bf16", "bf16", "bf16"),
    ],
)
def test_only_layers_are_compiled_for_bf16(tiny_onnx, monkeypatch, fp32_stages, precision, backbone, head):
    """The CPU claims bf16, and the real compiler notes what is asked of it."""
    monkeypatch.delenv("RCNN_CPU_PRECISION")
    expected = {
        "features0": backbone,
        "proposals": "f32",
        "pooled": "f32",
        "roi_logits": head,
        "boxes": "f32",
    }
    library, asked = compiler.import_openvino(), {}
    tell, build = library.Core.get_property, library.Core.compile_model

    def get_property(core, device, name):
        return library.Type.bf16 if name == "INFERENCE_PRECISION_HINT" else tell(core, device, name)

    def compile_model(core, model, device, options):
        asked[min(model.outputs[0].names & expected.keys())] = options["INFERENCE_PRECISION_HINT"]
        return build(core, model, device, options | {"INFERENCE_PRECISION_HINT": "f32"})

    monkeypatch.setattr(library.Core, "get_property", get_property)
    monkeypatch.setattr(library.Core, "compile_model", compile_model)
    metadata = transforms.get_metadata(graph := onnx.load(tiny_onnx))
    transforms.rebuild_from_metadata(graph, metadata.model_copy(update={"fp32_stages": fp32_stages}))
    assert open_graph(graph, device="cpu", precision=precision).precision == "bf16"
    assert asked == expected


def test_real_bf16_keeps_the_boxes_and_float32_box_arithmetic(monkeypatch):
    monkeypatch.delenv("RCNN_CPU_PRECISION")
    detector, frame = (
        Detector(sample.MODEL, device="cpu", score=0.3),
        cv2.VideoCapture(str(sample.CLIP)).read()[1],
    )
    if detector.backend.precision != "bf16":
        pytest.skip("needs a CPU with bf16")
    exact = Detector(sample.MODEL, device="cpu", precision="fp32", score=0.8)(frame)
    assert compute_iou(exact.xyxy, detector(frame).xyxy).max(1).min() > 0.7
    for name in ("propose", "roi_align", "detect"):
        nodes = detector.backend.stages[name].get_runtime_model().get_ops()
        assert "bf16" not in {node.get_rt_info()["runtimePrecision"].astype(str) for node in nodes}


def test_real_bf16_loses_at_most_0_3_ap(data, monkeypatch):
    """It needs all 295 frames: on 48 of them, rounding alone moves the AP by up to 0.4 points."""
    from rcnn_train.evaluation import evaluate
    from tests.support.people import load_people

    monkeypatch.delenv("RCNN_CPU_PRECISION")
    options = {"device": "cpu", "mode": "throughput", "score": None}
    with Detector(sample.MODEL, **options) as rounded:
        if rounded.backend.precision != "bf16":
            pytest.skip("needs a CPU with bf16")
        frames, labels = load_people(data)
        rounded_ap = evaluate(labels, rounded(frames)).ap
    with Detector(sample.MODEL, precision="fp32", **options) as exact:
        exact_ap = evaluate(labels, exact(frames)).ap
    assert exact_ap > 0.35 and 100 * (exact_ap - rounded_ap) <= 0.3


def test_openvino_is_imported_without_its_telemetry():
    code = """
import sys
from rcnn_runtime.backends.openvino.compiler import import_openvino
import_openvino()
print(sorted(name for name in sys.modules if "telemetry" in name.partition(".")[0]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
