"""A run's initial network, and the trainable copy of it."""

import copy
import logging
import math
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from rcnn_runtime.errors import ModelError, get_first_line
from rcnn_runtime.models.class_names import match_class_names
from rcnn_runtime.models.config import ModelConfig
from rcnn_train.checkpoint.imagenet import load_imagenet_weights
from rcnn_train.model import FasterRCNN, Network
from rcnn_train.model.builder import build_network
from rcnn_train.model.folding import fold_norms
from rcnn_train.training.presets import Recipe

ALL_PREFIXES = ("trunk.", "pyramid.", "rpn.", "head.")


def create_network(config: ModelConfig, *, pretrained: bool = True) -> Network:
    """Return a network with randomly initialised heads and, if `pretrained`, an ImageNet backbone."""
    # timm warns that the classifier's weights are unused, which is expected.
    logging.getLogger("timm").setLevel(logging.ERROR)
    network = build_network(config, pretrained_backbone=pretrained)
    if isinstance(network, FasterRCNN):
        _initialize_weights(network.rpn.convs)
    _initialize_weights(network.head.fcs)
    if isinstance(network, FasterRCNN):
        _initialize_weights(network.rpn.predict, std=0.01)
    _initialize_weights(network.head.logits, std=0.01)
    _initialize_weights(network.head.deltas, std=0.001)
    if pretrained:
        load_imagenet_weights(network)
    return network


@torch.no_grad()
def adapt_network(source: Network, config: ModelConfig) -> Network:
    """Return a copy of `source` with the classes of `config`. Classes of the same name keep their weights."""
    network = create_network(config, pretrained=False)
    matches = torch.from_numpy(match_class_names(config.class_names, source.config.class_names))
    # Row 0 is the background.
    new_rows = torch.cat([matches.new_zeros(1), (matches >= 0).nonzero()[:, 0] + 1])
    source_rows = torch.cat([matches.new_zeros(1), matches[matches >= 0] + 1])
    source_state = source.state_dict()
    for key, tensor in network.state_dict().items():
        if key.startswith(("head.logits.", "head.svm.", "head.deltas.")):
            shape = (-1, 4 if "deltas" in key else 1)
            tensor.unflatten(0, shape)[new_rows] = source_state[key].unflatten(0, shape)[source_rows]
        else:
            tensor.copy_(source_state[key])
    return network


def make_trainable_copy(
    network: Network, recipe: Recipe, prefixes: tuple[str, ...] = ALL_PREFIXES
) -> Network:
    """Return a copy in training mode, in which only tensors whose names start with `prefixes` can change.

    Its frozen layers have their batch norms folded. The other tensors keep their names.
    """
    try:
        frozen_names, folded = _find_early_layers(network, recipe.frozen_stride), fold_norms(network)
    except Exception as error:  # timm's models raise many types for an unexpected input size or tracer.
        reason = get_first_line(error)
        raise ModelError(f"{network.config.trunk} cannot be a detector's backbone: {reason}") from error
    model = copy.deepcopy(network).train().requires_grad_(True)
    for name in frozen_names:
        model.trunk.set_submodule(name, folded.trunk.get_submodule(name))
    for layer in model.trunk.modules():
        if recipe.frozen_norms and isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    if recipe.dropout:
        for block in model.head.fcs:
            block.add_module("dropout", nn.Dropout(recipe.dropout))
    for name, module in folded.named_children():
        if not any(prefix.startswith(f"{name}.") for prefix in prefixes):
            model.set_submodule(name, module)
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= name.startswith(prefixes)
    return model


def get_trainable_tensors(model: Network) -> dict[str, Tensor]:
    """Return the parameters and batch norm statistics that training changes, by name."""
    tensors: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for prefix, layer in model.named_modules():
        if layer.training and isinstance(layer, nn.BatchNorm2d):
            tensors |= {name: b for name, b in layer.named_buffers(prefix) if b.is_floating_point()}
    return tensors


def _initialize_weights(module: nn.Module, std: float | None = None) -> None:
    """Draw normal weights with `std`, or by He initialisation if it is None, and zero the biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=std or math.sqrt(2 / layer.weight[0].numel()))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def _find_early_layers(network: Network, max_stride: int) -> list[str]:
    """Return the backbone's convolutions and norms that precede its first output beyond `max_stride`."""
    config, backbone = network.config, network.trunk.eval()
    side = config.warp_size if config.system == "rcnn" else 64
    calls: list[tuple[str, int]] = []

    def record_width(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        calls.append((name, output.shape[-1]))

    with ExitStack() as hooks:
        for name, layer in backbone.named_modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(partial(record_width, name)))
        feature_maps = backbone(next(backbone.parameters()).new_zeros(1, 3, side, side))
    levels = zip(backbone.channels, config.trunk_strides, strict=True)
    expected_shapes = [(channels, side // stride, side // stride) for channels, stride in levels]
    if config.system != "rcnn" and [level.shape[1:] for level in feature_maps] != expected_shapes:
        raise ValueError("its feature maps are not (channels, height, width) at integer strides")
    # A width of 1 is a squeeze-and-excitation gate, not a coarser feature map.
    end = next((index for index, (_, width) in enumerate(calls) if 1 < width < side / max_stride), 0)
    return [name for name, _ in calls[:end]]
