"""Exported files against torchvision, by the parity rule."""

import json
from dataclasses import replace
from functools import partial
from itertools import islice

import cv2
import numpy as np
import onnx
import torch
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import poolers, roi_align
from typer.testing import CliRunner

from rcnn_cli.main import app
from rcnn_runtime import Detector, sample
from rcnn_runtime.graph import partition, transforms
from rcnn_runtime.models.overrides import ConfigOverrides
from rcnn_runtime.models.source import Model
from rcnn_runtime.verification.parity import compare_detections, to_detections
from rcnn_train.checkpoint import load_faster_rcnn
from rcnn_train.checkpoint.sample import load_sample_network
from rcnn_train.data import open_data
from rcnn_train.evaluation import evaluate
from rcnn_train.model.folding import fold_norms
from tests.conftest import PEOPLE_ARCH
from tests.support import oracle


def assert_parity(torchvision_model, path, frames, min_detections):
    expected = oracle.run_torchvision(torchvision_model, frames)
    split = [part.SerializeToString() for part in partition.split_graph(onnx.load(path)).values()]
    with Detector(path, score=None, device="cpu", precision="fp32") as detector:
        for detections in (detector(frames), oracle.run_parts(split, frames)):
            result = compare_detections(expected, detections)
            assert result and result.detection_count >= min_detections, str(result)


def test_every_architecture(architecture, tmp_path, monkeypatch):
    model, path = architecture.torchvision_model, architecture.onnx
    graph = onnx.load(path)
    assert transforms.get_metadata(graph).config.rpn_post_nms_top_n_test == model.rpn.post_nms_top_n()
    if "resnet" in architecture.name:  # Fewer proposals save most of the time. MobileNet runs with all 1,000.
        monkeypatch.setitem(model.rpn._post_nms_top_n, "testing", 150)
        transforms.apply_overrides(graph, ConfigOverrides({"rpn_post_nms_top_n_test": 150}))
        onnx.save(graph, path := tmp_path / "model.onnx")
    assert_parity(model, path, [oracle.make_scene(700, 100)], min_detections=15)
    onnx.checker.check_model(graph)
    op_types = {node.op_type for body in (graph.graph, *graph.functions) for node in body.node}
    assert not op_types & {"If", "Loop", "Scan", "BatchNormalization"}
    assert [node.op_type for node in graph.graph.node if node.domain] == [
        "Propose",
        "PyramidRoIAlign",
        "Detect",
    ]


def test_the_people_checkpoint_on_video(data, people_onnx):
    video = cv2.VideoCapture(str(data / "video" / "vtest.avi"))
    frames = list(islice((video.read()[1] for _ in range(400)), 0, None, 40))
    assert_parity(oracle.load_people_model(data), people_onnx, frames, min_detections=40)


def test_the_people_checkpoint_on_photos_of_every_shape(data, people_onnx):
    photos = [cv2.imread(str(path)) for path in sorted((data / "tiny_coco").glob("*2017/*.jpg"))]
    photos.sort(key=lambda photo: photo.shape[1] / photo.shape[0])
    selected = [photos[index] for index in np.linspace(0, len(photos) - 1, 16).astype(int)]
    assert_parity(oracle.load_people_model(data), people_onnx, selected, min_detections=15)


def test_the_trained_sample_on_its_clip(monkeypatch):
    """It needs no data from outside the repository."""
    # MultiScaleRoIAlign has no argument for the half-pixel offset with which the sample was trained.
    monkeypatch.setattr(poolers, "roi_align", partial(roi_align, aligned=True))
    video = cv2.VideoCapture(str(sample.CLIP))
    frames = list(islice((video.read()[1] for _ in range(40)), 0, None, 8))
    assert_parity(oracle.wrap_layers(load_sample_network()), sample.MODEL, frames, min_detections=15)


def round_layers_to_fp16(network):
    """A copy whose layers have fp16 weights, inputs and outputs and accumulate in fp32, as on a GPU.

    ONNX Runtime's CPU provider would keep the activations of an fp16 graph in fp32.
    """
    rounded = fold_norms(network).half().float()
    for layer in rounded.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            layer.register_forward_hook(lambda _, inputs, output: output.half().float())
    return rounded


@torch.inference_mode()
def test_fp16_weights_and_activations_keep_the_ap(data):
    dataset = open_data(
        data / "tiny_coco" / "annotations" / "instances_train2017.json", data / "tiny_coco" / "train2017"
    ).all
    person = dataset.class_names.index("person")
    dataset = dataset.select_images(
        [index for index in range(len(dataset)) if person in dataset[index].labels]
    )
    network, _ = load_faster_rcnn(
        Model.find(data / "people_torchvision.pth", arch=PEOPLE_ARCH, classes="person")
    )

    def measure_ap(model):
        results = []
        for index in range(len(dataset)):
            outputs = model(torch.from_numpy(dataset.read_image(index)[None]))
            (result,) = to_detections(outputs[name] for name in ("boxes", "scores", "labels", "count"))
            results.append(replace(result, class_name=np.full(len(result), "person")))
        return evaluate(dataset, results, class_names=["person"]).ap, results[0].confidence

    (fp32_ap, fp32_scores), (fp16_ap, fp16_scores) = map(measure_ap, (network, round_layers_to_fp16(network)))
    assert abs(fp32_scores[:3] - fp16_scores[:3]).max() > 1e-5, "nothing was rounded"
    assert fp16_ap + 0.003 >= fp32_ap > 0.05


def test_custom_anchors_size_and_normalisation_through_a_config_file(tmp_path, monkeypatch):
    settings = {"min_size": 200, "max_size": 300, "image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    settings |= {"rpn_post_nms_top_n_test": 120, "box_nms_thresh": 0.4}
    sizes, ratios = [[10, 14], [20, 28], [40, 56], [80, 112], [160, 224]], [0.4, 1.5]
    torchvision_model = oracle.build_seeded_model(
        "resnet18", rpn_anchor_generator=AnchorGenerator(sizes, [ratios] * 5), **settings
    )
    torch.save(torchvision_model.state_dict(), tmp_path / "custom.pth")
    (tmp_path / "custom.json").write_text(
        json.dumps(settings | {"anchor_sizes": sizes, "aspect_ratios": ratios})
    )
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(
        app, ["export", "custom.pth", "--config", "custom.json", "--out", "custom.onnx"]
    )
    assert result.exit_code == 0, result.exception
    assert "rpn_nms_thresh 0.7" in result.stderr
    assert "min_size" not in result.stderr
    frames = [oracle.make_scene(*size, seed) for seed, size in enumerate([(640, 480), (251, 627), (90, 90)])]
    assert_parity(torchvision_model, tmp_path / "custom.onnx", frames, min_detections=30)
