"""A torchvision detector small enough for tests that only need some model."""

import torch
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from rcnn_runtime.models.source import Model
from rcnn_train import checkpoint
from tests.support.oracle import calibrate_weights

CLASSES = ["cat", "dog", "bird"]
ANCHORS = ((16,), (32,), (64,))
SETTINGS = {"min_size": 96, "max_size": 160, "rpn_pre_nms_top_n_test": 60, "rpn_post_nms_top_n_test": 40}


def build_tiny_model():
    torch.manual_seed(0)
    backbone = BackboneWithFPN(resnet18(), {"layer1": "0", "layer2": "1"}, [64, 128], 16)
    heads = {"box_head": TwoMLPHead(16 * 49, 32), "box_predictor": FastRCNNPredictor(32, len(CLASSES) + 1)}
    anchors = AnchorGenerator(ANCHORS, ((0.5, 1, 2),) * 3)
    return calibrate_weights(FasterRCNN(backbone, rpn_anchor_generator=anchors, **heads, **SETTINGS).eval())


def write_checkpoint(path):
    state_dict_path = path.with_suffix(".pth")
    torch.save(build_tiny_model().state_dict(), state_dict_path)
    network, _ = checkpoint.load_faster_rcnn(
        Model.find(state_dict_path, config=SETTINGS | {"anchor_sizes": ANCHORS}, classes=CLASSES)
    )
    checkpoint.save_checkpoint(network, path)
    state_dict_path.unlink()
