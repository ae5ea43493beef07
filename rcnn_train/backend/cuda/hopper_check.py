"""A quick check of hopper.cu on the GPU that will run it, because no test without such a GPU can make one."""

import torch
from torch.nn import functional

from rcnn_runtime.errors import BackendError
from rcnn_runtime.log import log
from rcnn_train.backend.cuda import hopper
from rcnn_train.backend.cuda.convolution import to_channels_last
from rcnn_train.backend.cuda.layers import Geometry, Queue
from rcnn_train.backend.cuda.session import Session

CHANNELS = 136
"""More than 128, so that every tile width applies."""


def load_checked_kernels(session: Session) -> hopper.HopperKernels | None:
    """Return the kernels if each computes a small residual block as the CPU does; else warn, with None."""
    try:
        kernels = hopper.HopperKernels()
        _check_kernels(kernels, session)
    except BackendError as error:
        log.warning("Running cuDNN's convolutions, because the kernel for sm 90 failed its check: %s", error)
        return None
    return kernels


def _check_kernels(kernels: hopper.HopperKernels, session: Session) -> None:
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 8, 9, 11), (2, 8, 5, 6), (CHANNELS, 8, 3, 3), (CHANNELS, 8, 1, 1), (2, CHANNELS, 5, 6)
    # Every sum of these small integers is exact in half precision.
    tensors = [torch.randint(-3, 4, shape, generator=generator).float() for shape in shapes]
    features, shortcut, weight, shortcut_weight, residual = tensors
    bias = torch.arange(CHANNELS).float()
    expected = functional.conv2d(features, weight, bias, 2, 1) + functional.conv2d(shortcut, shortcut_weight)
    expected = (expected + residual).relu()

    features, shortcut, *weights, residual = (
        to_channels_last(one.half()).to(session.device) for one in tensors
    )
    operands = [(features, Geometry((3, 3), (2, 2), (1, 1, 1, 1))), (shortcut, Geometry())]
    parameters = hopper.pack_weights(weights), hopper.pack_bias(bias).to(session.device)
    for columns in (64, 128, 256):
        output, tiling = torch.zeros_like(residual), hopper.Tiling(128, columns, 1, is_persistent=False)
        kernels.convolve(operands, *parameters, residual, "relu", output, tiling, Queue(session.stream))
        if not torch.equal(output.cpu().float(), expected):
            raise BackendError(f"its result with tiles of {tiling} is wrong")
