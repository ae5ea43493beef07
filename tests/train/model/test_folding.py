import pytest
import torch

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.model import FasterRCNN
from rcnn_train.model.folding import fold_norms


@pytest.mark.parametrize(
    ("backbone", "all_fold"),
    [
        ("resnet18", True),
        ("timm/tf_mobilenetv3_small_075", True),
        ("timm/test_resnet", True),
        ("timm/resnetv2_18", False),
    ],
)
def test_folding_keeps_the_features(backbone, all_fold):
    torch.manual_seed(0)
    shape = {"trunk": backbone, "trunk_strides": (8, 16), "anchor_sizes": (16, 32, 64), "head_fcs": (8,)}
    config = ModelConfig(class_names=("a",), class_ids=(1,), pyramid_channels=8, pyramid_norm=True, **shape)
    network, images = FasterRCNN(config), torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        for norm in network.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_()
        network.pyramid(network.trunk(images))
        folded = fold_norms(network.eval())
        torch.testing.assert_close(
            folded.pyramid(folded.trunk(images)), network.pyramid(network.trunk(images)), atol=1e-3, rtol=1e-3
        )
    # A pre-activation network has norms that follow a sum, not a convolution.
    assert any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules()) != all_fold
