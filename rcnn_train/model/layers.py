"""The convolution block of the FPN and of both heads."""

from torch import nn


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, *, norm: bool, relu: bool
) -> nn.Sequential:
    """Return a convolution with "same" padding, then a batch norm if `norm`, then a ReLU if `relu`."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=not norm)
    block = nn.Sequential(conv)
    if norm:
        block.append(nn.BatchNorm2d(out_channels))
    if relu:
        block.append(nn.ReLU(inplace=True))
    return block
