import logging
import re
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from rcnn_runtime import Detector
from rcnn_runtime.backends import registry
from rcnn_runtime.backends.onnxruntime import backend as onnxruntime
from rcnn_runtime.boxes import compute_iou
from rcnn_runtime.cuda.device_info import list_gpu_names
from rcnn_runtime.errors import BackendError, ModelError
from rcnn_runtime.graph import transforms
from rcnn_runtime.log import log
from rcnn_runtime.models.config import Size
from rcnn_runtime.verification.parity import compare_detections
from tests.support.scenes import make_scene

SHAPES = [(320, 240), (320, 240), (251, 627), (40, 40), (320, 240), (900, 300)]
FRAMES = [make_scene(*shape, seed) for seed, shape in enumerate(SHAPES)]
requires_no_gpu = pytest.mark.skipif(bool(list_gpu_names()), reason="needs a machine without a GPU")


@pytest.fixture(
    params=[
        ("onnxruntime", "cpu"),
        ("openvino", "cpu"),
        ("torch", "cpu"),
        pytest.param(("onnxruntime", "cuda"), marks=pytest.mark.gpu),
        pytest.param(("torch", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def open_detector(request, tiny_checkpoint, tiny_onnx):
    backend, device = request.param
    model = tiny_checkpoint if backend == "torch" else tiny_onnx
    return lambda **options: Detector(model, backend=backend, device=device, precision="fp32", **options)


@pytest.fixture
def get_log_text(caplog):
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO):
        yield lambda: caplog.text
    log.removeHandler(caplog.handler)


def assert_same_detections(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a.xyxy, b.xyxy, atol=0.02)
        np.testing.assert_allclose(a.confidence, b.confidence, atol=1e-4)
        assert a.class_name.tolist() == b.class_name.tolist()


def test_each_backend_matches_torchvision(open_detector):
    from tests.support import oracle, tiny

    detector = open_detector(score=None)
    detections = detector(FRAMES)
    assert compare_detections(oracle.run_torchvision(tiny.build_tiny_model(), FRAMES), detections)
    assert [tiny.CLASSES[class_id - 1] for class_id in detections[0].class_id] == detections[
        0
    ].class_name.tolist()
    proposals = detector.proposals(FRAMES[0])
    assert len(proposals) == 40
    assert 160 < proposals[:, 2].max() <= 320.01


@pytest.mark.parametrize("batch", [2, 6])
def test_a_batch_equals_single_calls(open_detector, batch):
    detector = open_detector(score=0.1)
    singles = [detector(frame) for frame in FRAMES]
    if not detector.backend.on_gpu:
        detector.max_batch = batch
    assert_same_detections(detector(FRAMES), singles)
    assert detector([]) == []


def test_an_empty_frame_alone_and_in_a_batch(data, people_onnx):
    busy = cv2.VideoCapture(str(data / "video" / "vtest.avi")).read()[1]
    empty = np.zeros_like(busy)
    options = {"arch": "fasterrcnn_mobilenet_v3_large_320_fpn", "backend": "torch"}
    for detector in (Detector(people_onnx), Detector(data / "people_torchvision.pth", **options)):
        assert detector(empty).xyxy.shape == (0, 4)
        count = detector.backend.infer([empty, busy, empty])["count"].tolist()
        assert count[0] == count[2] == 0 < count[1] == detector.backend.infer([busy])["count"][0]


def test_each_box_head_accepts_zero_proposals(architecture):
    config = {"rpn_score_thresh": 1, "min_size": 64}
    with Detector(architecture.onnx, backend="onnxruntime", config=config, score=0) as detector:
        assert len(detector.proposals(FRAMES[0])) == len(detector(FRAMES[0])) == 0


@pytest.mark.parametrize("shape", [(1, 1), (2000, 3), (3, 2000)])
def test_frames_with_fewer_anchors_than_top_k(open_detector, shape):
    detections = open_detector(score=0, config={"rpn_pre_nms_top_n_test": 3000})(make_scene(*shape))
    assert len(detections)
    assert ((detections.xyxy >= 0) & (detections.xyxy <= np.array(shape * 2) + 0.01)).all()


def test_a_path_a_pil_image_and_an_array_give_the_same_detections(tiny_onnx, tmp_path):
    frame, path = FRAMES[0], tmp_path / "scene.png"
    cv2.imwrite(str(path), frame)
    detector = Detector(tiny_onnx, score=0.1)
    images = [path, str(path), Image.fromarray(frame[..., ::-1]), np.asfortranarray(frame)]
    assert_same_detections(detector(images), [detector(frame)] * 4)


def test_calls_are_thread_safe(open_detector):
    detector = open_detector(score=0.1)
    with ThreadPoolExecutor(6) as pool:
        assert_same_detections(pool.map(detector, FRAMES * 4), [detector(frame) for frame in FRAMES] * 4)
    detector.close()
    with pytest.raises(BackendError, match="closed"):
        detector(FRAMES[0])


def test_a_detector_runs_while_another_thread_loads_a_model(tiny_checkpoint):
    import torch

    from rcnn_train.model.folding import LayerTracer

    detector, detections = Detector(tiny_checkpoint, backend="torch", device="cpu", score=0.1), []

    class LoadingModule(torch.nn.Module):
        def forward(self, values):
            with ThreadPoolExecutor(1) as pool:
                detections.append(pool.submit(detector, FRAMES[0]).result())
            return values

    LayerTracer().trace(LoadingModule())
    assert_same_detections(detections, [detector(FRAMES[0])])


def test_the_detection_limit_is_reported_and_can_be_raised(open_detector, get_log_text):
    crowded = {"score": 0, "config": {"box_nms_thresh": 1}}
    detections = open_detector(**crowded)(FRAMES[0])
    assert (len(detections), detections.capped) == (100, True)
    assert "limit of 100 detections" in get_log_text()
    detections = open_detector(**crowded, max_detections=500)(FRAMES[0])
    assert 100 < len(detections) <= 120
    assert not detections.capped
    assert detections.confidence.min() < 0.05


def test_detections_have_the_overridden_class_ids_and_names(tiny_onnx):
    plain = Detector(tiny_onnx, score=0.1)(FRAMES[0])
    detections = Detector(tiny_onnx, score=0.1, classes=["x", "y", "z"], config={"class_ids": [0, 40, 7]})(
        FRAMES[0]
    )
    renamed = {1: (0, "x"), 2: (40, "y"), 3: (7, "z")}
    assert [(class_id, name) for *_, class_id, name in detections] == [
        renamed[class_id] for class_id in plain.class_id
    ]


def test_other_frames_are_letterboxed_to_a_fixed_size(data, people_onnx, tmp_path):
    graph = onnx.load(people_onnx)
    transforms.fix_input_shape(graph, Size(1024, 576))
    onnx.save(graph, tmp_path / "fixed.onnx")
    frame = cv2.VideoCapture(str(data / "video" / "vtest.avi")).read()[1]
    expected = Detector(people_onnx, score=0.9)(frame)
    detections = Detector(tmp_path / "fixed.onnx")(cv2.resize(frame, None, fx=2, fy=2))
    assert len(expected) >= 2
    assert (compute_iou(expected.xyxy * 2, detections.xyxy).max(1) > 0.7).all()


def test_the_provider_in_use_is_logged(tiny_onnx, get_log_text):
    Detector(tiny_onnx, device="cpu", backend="onnxruntime")
    assert "onnxruntime on CPU (CPUExecutionProvider), fp32" in get_log_text()


@requires_no_gpu
@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "torch"])
def test_a_requested_gpu_that_is_missing_is_an_error(tiny_checkpoint, backend):
    with pytest.raises(BackendError, match="no GPU cuda"):
        Detector(tiny_checkpoint, backend=backend, device="cuda")


@requires_no_gpu
def test_a_gpu_that_cannot_be_used_is_explained(tiny_onnx, get_log_text, monkeypatch, capsys):
    """The driver claims a GPU, and the real backends then fail to reach it."""
    for module in (registry, onnxruntime):
        monkeypatch.setattr(module, "list_gpu_names", lambda: ["Orin"])
    assert not Detector(tiny_onnx).backend.on_gpu
    assert re.search("Orin is not used. tensorrt: .*; torch: .*; onnxruntime: ", get_log_text())
    with pytest.raises(BackendError, match="nothing can run on Orin"):
        Detector(tiny_onnx, backend="onnxruntime", device="cuda")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tvm"}, "choose from auto"),
        ({"precision": "int3"}, "choose from auto"),
        ({"mode": "fast"}, "choose from latency"),
        ({"device": "gpu"}, "choose auto, cpu"),
        ({"device": 0}, "choose auto, cpu"),
        ({"arch": "yolo"}, "choose from fasterrcnn"),
        ({"backend": "torch", "device": "cpu"}, "only checkpoints"),
    ],
)
def test_an_invalid_option_lists_the_valid_values(tiny_onnx, options, message):
    with pytest.raises((BackendError, ModelError), match=message):
        Detector(tiny_onnx, **options)
