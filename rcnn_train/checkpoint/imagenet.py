"""ImageNet weights of the papers' backbones, AlexNet and VGG, including those of fc6 and fc7."""

from pathlib import Path

import torch
from torchvision.models import AlexNet_Weights

from rcnn_runtime.log import log
from rcnn_train.checkpoint.coco import download_weights
from rcnn_train.checkpoint.pickled import read_tensors
from rcnn_train.model import Network
from rcnn_train.model.backbones import ALEXNET

ALEXNET_URL = AlexNet_Weights.IMAGENET1K_V1.url
FC_WIDTH = 4096


def get_pool5_size(backbone: str) -> int | None:
    """Return the side of the grid on which `backbone`'s fc6 was trained, or None if it has no fc6."""
    return 6 if backbone == ALEXNET else 7 if backbone.startswith("timm/vgg") else None


@torch.no_grad()
def load_imagenet_weights(network: Network) -> None:
    """Load the ImageNet weights that timm does not supply: AlexNet's convolutions, and fc6 and fc7."""
    config = network.config
    pool5_size = get_pool5_size(config.trunk)
    if pool5_size is None:
        return
    if config.trunk == ALEXNET:
        hint = f"Fetch it elsewhere into {Path(torch.hub.get_dir(), 'checkpoints')}, or give --trunk."
        tensors = read_tensors(download_weights(ALEXNET_URL, hint))
        network.trunk.load_state_dict({key: tensors[f"features.{key}"] for key in network.trunk.state_dict()})
    if config.pyramid:
        return
    if (config.roi_size, config.head_convs, config.head_fcs) != (pool5_size, (), (FC_WIDTH, FC_WIDTH)):
        log.info("The box head is not shaped like ImageNet's fc6 and fc7, so it starts from random weights.")
        return
    if config.trunk == ALEXNET:
        names = "classifier.1", "classifier.4"
    else:
        import timm

        tensors = timm.create_model(config.trunk.removeprefix("timm/"), pretrained=True).state_dict()
        names = "pre_logits.fc1", "pre_logits.fc2"
    if tensors[f"{names[0]}.weight"][0].numel() != config.pyramid_channels * pool5_size**2:
        return  # The head reads an earlier feature map than conv5.
    for block, name, in_channels in zip(
        network.head.fcs, names, (config.pyramid_channels, FC_WIDTH), strict=True
    ):
        weight = block.get_parameter("0.weight").view(FC_WIDTH, in_channels, -1)
        pretrained = tensors[f"{name}.weight"].reshape(FC_WIDTH, in_channels, -1)
        # SPP-net's additional grids start with zero weights, so the layer's output is unchanged.
        weight.zero_()[..., : pretrained.shape[2]] = pretrained
        block.get_parameter("0.bias").copy_(tensors[f"{name}.bias"])
