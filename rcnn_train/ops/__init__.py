"""PyTorch reference implementations of the operators that `rcnn_runtime.models.operators` defines.

`selective_search`, the proposal method of the region-based architectures, does not import torch.
"""
