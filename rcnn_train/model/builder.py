"""Build the network of any architecture from its config."""

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.model import FasterRCNN, Network
from rcnn_train.model.region_based.networks import RCNN, FastRCNN, SPPNet

NETWORK_CLASSES: dict[str, type[Network]] = {
    "rcnn": RCNN,
    "spp-net": SPPNet,
    "fast-rcnn": FastRCNN,
    "faster-rcnn": FasterRCNN,
}


def build_network(config: ModelConfig, *, pretrained_backbone: bool = False) -> Network:
    """Return an untrained network. `pretrained_backbone` downloads a timm backbone's ImageNet weights."""
    return NETWORK_CLASSES[config.system](config, pretrained_backbone=pretrained_backbone)
