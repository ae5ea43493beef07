"""The head of the region proposal network (RPN)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.model.layers import make_conv_block


class SoftmaxPredictor(nn.Module):
    """The paper's 2A scores and 4A deltas, as a convolution with 5A outputs.

    A softmax over two scores is the sigmoid of their difference, so the losses and gradients are the same.
    """

    def __init__(self, channels: int, anchor_count: int) -> None:
        super().__init__()
        self.scores = nn.Conv2d(channels, 2 * anchor_count, 1)
        """A for the background, then A for an object."""
        self.deltas = nn.Conv2d(channels, 4 * anchor_count, 1)

    @staticmethod
    def _join_outputs(scores: Tensor, deltas: Tensor) -> Tensor:
        background, objects = scores.chunk(2)
        return torch.cat([objects - background, deltas])

    @property
    def weight(self) -> Tensor:
        # Read channels-last, so that the gradients come back in their parameters' layout.
        rows = (layer.weight.permute(0, 2, 3, 1).flatten(1) for layer in (self.scores, self.deltas))
        return self._join_outputs(*rows)[..., None, None]

    @property
    def bias(self) -> Tensor:
        return self._join_outputs(self.scores.get_parameter("bias"), self.deltas.get_parameter("bias"))

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.conv2d(hidden, self.weight, self.bias)

    def to_conv(self) -> nn.Conv2d:
        """Return an equivalent, frozen 1x1 convolution, for inference."""
        conv = nn.Conv2d(self.scores.in_channels, len(self.bias), 1, device="meta")
        conv.load_state_dict({"weight": self.weight.detach(), "bias": self.bias.detach()}, assign=True)
        return conv.requires_grad_(False)


class RPNHead(nn.Module):
    """Predicts the objectness and the deltas of A anchors in each cell of the levels `config.rpn_levels`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        channels, self.levels = config.pyramid_channels, config.rpn_levels
        self.convs = nn.Sequential(
            *(make_conv_block(channels, channels, 3, norm=False, relu=True) for _ in range(config.rpn_convs))
        )
        # Objectness and deltas are one convolution, so that the largest maps are read once.
        anchor_count = config.propose.anchors_per_cell
        self.predict: SoftmaxPredictor | nn.Conv2d
        if config.rpn_softmax:
            self.predict = SoftmaxPredictor(channels, anchor_count)
        else:
            self.predict = nn.Conv2d(channels, 5 * anchor_count, 1)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return (N, 5A, H, W) for each (N, C, H, W) level that is used: A logits, then 4A deltas."""
        return [self.predict(self.convs(features[level])) for level in self.levels]
