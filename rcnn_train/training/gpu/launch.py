"""Launch kernels on tensors, in order with PyTorch's own operators."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rcnn_runtime.cuda import driver
from rcnn_runtime.cuda.launch import Module, load_module

PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
"""In the order of `Precision` in kernels/elements.cuh."""
BLOCK_THREADS = 256


def get_precision_code(dtype: torch.dtype) -> int:
    """Return the kernels' `Precision` value for `dtype`."""
    return list(PRECISIONS).index(dtype)


@contextmanager
def use_device(device: torch.device) -> Iterator[int]:
    """Make the context of `device` current, also in an autograd thread, and yield PyTorch's stream."""
    with driver.get_gpu(device.index or 0).current():
        yield torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


class KernelFile:
    """The kernels `names` of a file in this directory. Each takes an `argument_type` and BLOCK_THREADS."""

    def __init__(self, file_name: str, argument_type: type[ctypes.Structure], *names: str) -> None:
        self.path = Path(__file__).with_name(file_name)
        self._argument_type, self._names = argument_type, names

    def load_module(self) -> Module:
        """Compile and load the file on the current GPU, the first time only."""
        return load_module(self.path, *self._names)

    def launch_kernel(self, name: str, grid: tuple[int, ...], device: torch.device, **fields: Any) -> None:
        """A tensor in `fields` is passed as its address. None, or an omitted field, is null or 0."""
        arguments = self._argument_type(
            **{key: value.data_ptr() if isinstance(value, Tensor) else value for key, value in fields.items()}
        )
        with use_device(device) as stream:
            self.load_module().launch(name, grid, BLOCK_THREADS, arguments, stream)
