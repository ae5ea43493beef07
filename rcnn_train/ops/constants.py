"""Small constant tensors, uploaded once: a copy from the host blocks it, and a CUDA graph cannot hold one."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def get_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the possibly nested tuple `values` as a tensor. It is shared, and must not be modified."""
    with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
        return torch.tensor(values, dtype=dtype, device=device)
