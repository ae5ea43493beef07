"""The bundled sample as a PyTorch model, for the commands that need a checkpoint."""

import torch
from onnx import numpy_helper
from torch import nn

from rcnn_runtime import sample
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.graph.transforms import get_metadata
from rcnn_runtime.models.source import Model
from rcnn_train.model import FasterRCNN


@torch.no_grad()
def load_sample_network() -> FasterRCNN:
    """Rebuild the network from the sample's ONNX file, which keeps the parameter names.

    The file's batch norms are folded, so each becomes an identity that adds the bias of its convolution.
    """
    graph = load_graph(Model.find(sample.MODEL))
    initializers = {
        tensor.name.removeprefix("network."): torch.tensor(numpy_helper.to_array(tensor))
        for tensor in graph.graph.initializer
    }
    network, conv_name = FasterRCNN(get_metadata(graph).config).eval(), ""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            conv_name = name
            for parameter_name, parameter in layer.named_parameters():
                parameter.copy_(initializers[f"{name}.{parameter_name}"])
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.get_buffer("running_var").sub_(layer.eps)
            layer.bias.copy_(initializers[f"{conv_name}.bias"])
    return network
