"""The activations of the box head's layers for each region of an image, in any architecture."""

import numpy as np
import torch

from rcnn_runtime.errors import ModelError
from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_train.model import Network


def get_layer_names(config: ModelConfig) -> tuple[str, ...]:
    """Return the papers' names: pool5 for the RoI features, then fc6 and so on, each after its ReLU."""
    return ("pool5", *(f"fc{6 + index}" for index in range(len(config.head_fcs))))


@torch.no_grad()
def compute_region_activations(
    network: Network, image: np.ndarray, layer: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (R, 4) proposals of an (H, W, 3) BGR `image`, and their (R, C, positions) activations.

    `layer` is one of `get_layer_names`. The positions of pool5 are its bins in row-major order, followed in
    SPP-net by those of `spp_levels`. The other layers have one position.
    """
    config, head, names = network.config, network.head, get_layer_names(network.config)
    if layer not in names:
        raise ModelError(f"this model has no layer {layer}: choose from {', '.join(names)}")
    chunks: list[torch.Tensor] = []
    if layer == names[0]:
        channels, position_count = config.pyramid_channels, head.input_size // config.pyramid_channels
        hook = head.register_forward_pre_hook(lambda _, inputs: chunks.append(inputs[0]))
    else:
        fc_index = names.index(layer) - 1
        channels, position_count = config.head_fcs[fc_index], 1
        hook = head.fcs[fc_index].register_forward_hook(lambda _, __, output: chunks.append(output))
    with hook:
        outputs = network(torch.from_numpy(image)[None].to(head.logits.weight.device))
    boxes = outputs["proposals"][0, : int(outputs["proposal_count"])].cpu().numpy()
    original_size, resized_size, _ = config.compute_sizes(Size.from_image(image))
    activations = torch.cat(chunks).reshape(len(boxes), channels, position_count).float().cpu().numpy()
    return boxes * np.tile(np.divide(original_size, resized_size, dtype=np.float32), 2), activations
