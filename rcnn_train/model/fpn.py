"""The feature pyramid network (FPN; Lin et al., 2017)."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.model.layers import make_conv_block


class FPN(nn.Module):
    """Without `config.pyramid` it has no layers, and returns the backbone's only feature map."""

    def __init__(self, config: ModelConfig, backbone_channels: Sequence[int]) -> None:
        super().__init__()
        self.strides, self.pooled_level = config.trunk_strides, config.pooled_level
        in_channels, out_channels = backbone_channels if config.pyramid else (), config.pyramid_channels
        make_block = partial(make_conv_block, out_channels=out_channels, norm=config.pyramid_norm, relu=False)
        self.lateral = nn.ModuleList(make_block(channels, kernel_size=1) for channels in in_channels)
        self.output = nn.ModuleList(make_block(out_channels, kernel_size=3) for _ in in_channels)

    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return the (N, C, H, W) FPN levels of the backbone's `feature_maps`. Both are finest first."""
        if not self.lateral:
            return [feature_maps[0]]
        top_down = self.lateral[-1](feature_maps[-1])
        levels = [self.output[-1](top_down)]
        for level in reversed(range(len(self.strides) - 1)):
            # Images are padded to a multiple of the coarsest stride, so a finer map is exactly double.
            if self.strides[level] < self.strides[level + 1]:
                top_down = functional.interpolate(top_down, scale_factor=2.0, mode="nearest")
            top_down = self.lateral[level](feature_maps[level]) + top_down
            levels.insert(0, self.output[level](top_down))
        if self.pooled_level:
            levels.append(functional.max_pool2d(levels[-1], kernel_size=1, stride=2))
        return levels
