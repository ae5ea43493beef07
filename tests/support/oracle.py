"""Unmodified torchvision detectors, the independent oracle, with seeded weights that give detections."""

import numpy as np
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import MultiScaleRoIAlign

from rcnn_runtime.detections import Detections
from rcnn_runtime.verification.parity import to_detections
from tests.support.scenes import make_scene


def to_tensor(frame):
    return torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1).float() / 255


def build_torchvision_model(arch, classes=4, **settings):
    """An untrained detector. `arch` is a builder's name, or a ResNet's for an FPN detector on it."""
    if arch.startswith("fasterrcnn"):
        return getattr(detection, arch)(weights_backbone=None, num_classes=classes, **settings).eval()
    backbone = resnet_fpn_backbone(backbone_name=arch, weights=None)
    return detection.FasterRCNN(backbone, num_classes=classes, **settings).eval()


def build_seeded_model(arch, classes=4, seed=0, **settings):
    """Return a detector that behaves like a trained one: many proposals, and a range of scores."""
    torch.manual_seed(seed)
    return calibrate_weights(build_torchvision_model(arch, classes, **settings))


@torch.no_grad()
def calibrate_weights(model):
    """Rescale each layer, in one pass over a small scene, so that its output has a set mean and std."""
    rpn, predictor = model.rpn.head, model.roi_heads.box_predictor
    classes = predictor.cls_score.out_features
    target_stds = {
        rpn.cls_logits: 1.5,
        rpn.bbox_pred: 0.25,
        predictor.cls_score: 2.0,
        predictor.bbox_pred: 0.7,
    }
    calibrated = set()

    def rescale_layer(layer, inputs):
        if layer in calibrated:
            return
        calibrated.add(layer)
        if hasattr(layer, "running_var"):
            layer.running_mean.copy_(inputs[0].mean((0, 2, 3)))
            layer.running_var.copy_(inputs[0].var((0, 2, 3)) + 0.1)
            layer.weight.uniform_(0.3, 0.7)
            layer.bias.normal_(0.3, 0.1)
            return
        output = layer.forward(inputs[0]).transpose(0, 1).flatten(1)
        centred = layer.bias is not None and output.shape[1] > 1
        mean = output.mean(1) if centred else torch.zeros(len(output))
        gain = target_stds.get(layer, 1.0) / (output - mean[:, None]).std()
        layer.weight.mul_(gain)
        if centred:
            layer.bias.sub_(mean).mul_(gain)
        if layer is predictor.cls_score:
            layer.bias[0] += 2 + np.log(classes)

    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear) or hasattr(m, "running_var")]
    hooks = [layer.register_forward_pre_hook(rescale_layer) for layer in layers]
    original_settings = model.transform.min_size, model.rpn._post_nms_top_n
    model.transform.min_size, model.rpn._post_nms_top_n = (256,), {"testing": 64}
    model([to_tensor(make_scene(320, 256, seed=99))])
    model.transform.min_size, model.rpn._post_nms_top_n = original_settings
    for hook in hooks:
        hook.remove()
    return model


def load_people_model(data):
    """The trained people checkpoint in torchvision's own model."""
    model = build_torchvision_model("fasterrcnn_mobilenet_v3_large_320_fpn", classes=2)
    model.load_state_dict(torch.load(data / "people_torchvision.pth"))
    return model


class _Backbone(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.layers = nn.Sequential(network.trunk, network.pyramid)
        self.out_channels = network.config.pyramid_channels

    def forward(self, images):
        return {str(level): feature_map for level, feature_map in enumerate(self.layers(images))}


def wrap_layers(network):
    """torchvision's detector around the layers of our `network`, whose architecture it has no builder for.

    Preprocessing, anchors, proposals, RoIAlign and postprocessing are torchvision's.
    """
    config, anchor_count = network.config, network.config.propose.anchors_per_cell

    def run_rpn_head(feature_maps):
        outputs = network.rpn(feature_maps)
        return [output[:, :anchor_count] for output in outputs], [
            output[:, anchor_count:] for output in outputs
        ]

    prefixes = ("min_size", "max_size", "image_", "rpn_pre", "rpn_post", "rpn_nms", "rpn_score", "bbox_")
    names = ("box_score_thresh", "box_nms_thresh", "box_detections_per_img")
    levels = [str(level) for level in range(len(config.roi_align.strides))]
    aspect_ratios = config.aspect_ratios * (len(config.anchor_sizes) // len(config.aspect_ratios))
    return detection.FasterRCNN(
        _Backbone(network),
        rpn_anchor_generator=AnchorGenerator(config.anchor_sizes, aspect_ratios),
        rpn_head=run_rpn_head,
        box_roi_pool=MultiScaleRoIAlign(levels, config.roi_size, config.roi_sampling_ratio),
        box_head=nn.Identity(),
        box_predictor=network.head,
        **{name: value for name, value in config if name.startswith(prefixes + names)},
    ).eval()


@torch.inference_mode()
def run_torchvision(model, frames):
    """torchvision's `Detections` for BGR frames, one at a time because it pads a batch."""
    detections = []
    for frame in frames:
        (result,) = model([to_tensor(frame)])
        boxes, scores, labels = (result[key].numpy() for key in ("boxes", "scores", "labels"))
        detections.append(Detections(boxes, scores, labels, labels.astype(str)))
    return detections


def run_parts(files, frames):
    """Chains the parts on plain ONNX Runtime, as a user's own program would."""
    import onnxruntime

    sessions = [onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]) for file in files]
    for frame in frames:
        values = {"frames": frame[None]}
        for session in sessions:
            results = session.run(
                None, {input_info.name: values[input_info.name] for input_info in session.get_inputs()}
            )
            values.update(zip((output.name for output in session.get_outputs()), results, strict=True))
        yield from to_detections(values[name] for name in ("boxes", "scores", "labels", "count"))
