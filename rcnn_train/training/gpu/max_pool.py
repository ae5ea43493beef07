"""Launch code of max_pool.cu, the pooling of a ResNet's stem."""

from ctypes import c_int, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from rcnn_runtime.cuda.launch import ALIGNMENT, ceil_div, define_struct
from rcnn_train.training.gpu.epilogue import to_channels_last
from rcnn_train.training.gpu.launch import BLOCK_THREADS, KernelFile, get_precision_code

_Arguments = define_struct(
    **dict.fromkeys(["input", "output"], c_void_p),
    **dict.fromkeys(["vector_count", "depth", "height", "width", "output_height", "output_width"], c_int),
    precision=c_int,
)
MAX_POOL_KERNELS = KernelFile("max_pool.cu", _Arguments, "max_pool")


def is_stem_pooling(layer: Any) -> bool:
    """Return whether `pool_stem` computes `layer`."""
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == (3, 2, 1, 1)


def pool_stem(input: Tensor) -> Tensor:
    """`max_pool2d(input, 3, 2, 1)`, on the kernel if `input` needs no gradient."""
    image_count, channels, height, width = input.shape
    if input.requires_grad or channels % 8:
        return torch.max_pool2d(input, 3, 2, 1)
    output = input.new_empty(image_count, ceil_div(height, 2), ceil_div(width, 2), channels)
    vector_count = output.nbytes // ALIGNMENT
    MAX_POOL_KERNELS.launch_kernel(
        "max_pool",
        (ceil_div(vector_count, BLOCK_THREADS),),
        input.device,
        input=to_channels_last(input),
        output=output,
        vector_count=vector_count,
        depth=channels * input.itemsize // ALIGNMENT,
        height=height,
        width=width,
        output_height=output.shape[1],
        output_width=output.shape[2],
        precision=get_precision_code(input.dtype),
    )
    return output.permute(0, 3, 1, 2)
