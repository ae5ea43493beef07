"""Makes a model that was quantized for a GPU, or for a CPU with VNNI, correct on any CPU."""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from rcnn_runtime.log import log
from rcnn_runtime.system.processor import get_safe_weight_bits

MAX_SAFE_WEIGHT = 64
"""Two products of this and an input of 255 add up within 16 bits."""


def is_depthwise_shape(shape: tuple[int, ...]) -> bool:
    """Return whether weights of `shape` have one input channel, so that kernels add no pairs in 16 bits."""
    return len(shape) == 4 and shape[1] == 1


def find_overflowing_weights(graph: ModelProto) -> Iterator[tuple[TensorProto, TensorProto]]:
    """Yield the int8 weights of `graph` that would overflow on this CPU, each with its scales."""
    tensors = {tensor.name: tensor for tensor in graph.graph.initializer}
    for node in graph.graph.node if get_safe_weight_bits() < 8 else ():
        if node.op_type != "DequantizeLinear" or not tensors.keys() >= set(node.input):
            continue
        weights, scales = (tensors[name] for name in node.input[:2])
        is_dense = weights.data_type == TensorProto.INT8 and not is_depthwise_shape(tuple(weights.dims))
        if is_dense and np.abs(numpy_helper.to_array(weights), dtype=np.int16).max() > MAX_SAFE_WEIGHT:
            yield weights, scales


def narrow_int8_weights(graph: ModelProto) -> None:
    """Round the weights of `graph` that would overflow on this CPU to 7 bits, in place."""
    if pairs := list(find_overflowing_weights(graph)):
        log.info(
            "This CPU has no VNNI, so 8-bit weights are rounded to 7 bits. Optimize here to lose less AP."
        )
    for weights, scales in pairs:
        halved = (numpy_helper.to_array(weights) / 2).round().astype(np.int8)
        weights.CopyFrom(numpy_helper.from_array(halved, weights.name))
        scales.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scales) * 2, scales.name))
