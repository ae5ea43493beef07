import numpy as np
import pytest

from rcnn_runtime.media.preprocessing import preprocess_frame
from rcnn_runtime.models.config import ModelConfig, Size


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_torchvisions_transform_for_frames_smaller_and_far_larger(seed):
    import torch
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    random = np.random.default_rng(seed)
    width, height = (
        [(128, 128), (1, 1), (700, 129)][seed] if seed < 3 else random.integers(20, 700, 2).tolist()
    )
    frame = random.integers(0, 256, (height, width, 3), np.uint8)
    mean, std = (0.3, 0.5, 0.6), (0.2, 0.3, 0.4)
    config = ModelConfig(
        class_names=["a"], class_ids=[1], min_size=64, max_size=400, image_mean=mean, image_std=std
    )
    image = torch.from_numpy(frame[..., ::-1].copy()).permute(2, 0, 1) / 255
    expected = GeneralizedRCNNTransform(64, 400, mean, std).eval()([image])[0].tensors.permute(0, 2, 3, 1)
    np.testing.assert_allclose(
        preprocess_frame(frame, config, config.compute_sizes(Size(width, height))), expected, atol=1e-3
    )
