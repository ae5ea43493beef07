"""Select the torch device, and move a network onto it."""

from typing import TypeVar

import torch

from rcnn_runtime.backends.base import parse_gpu_index
from rcnn_runtime.errors import BackendError

ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)


def select_device(name: str) -> torch.device:
    """Return the device for "cpu", "cuda" or "cuda:N". "auto" is the first GPU, or the CPU if there is none.

    Raises:
        BackendError: `name` has another form, or names a GPU that PyTorch does not see.
    """
    index = parse_gpu_index(name)
    if index is not None and index < torch.cuda.device_count():
        return torch.device("cuda", index)
    if name.startswith("cuda"):
        raise BackendError(f"PyTorch {torch.__version__} sees no GPU {name}")
    return torch.device("cpu")


def move_network(network: ModuleType, device: torch.device | str) -> ModuleType:
    """Move `network` to `device` in place, in the channels-last layout, and return it."""
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
