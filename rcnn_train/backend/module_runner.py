"""Runs the PyTorch network as it is, with none of the kernels."""

from collections.abc import Sequence

import numpy as np
import torch

from rcnn_runtime.models.outputs import DETECTION_OUTPUTS, Outputs


class ModuleRunner:
    """For a CPU, and on a GPU for the region-based architectures and for graphs that cannot be lowered."""

    max_batch, precision = 1, "fp32"

    def __init__(self, network: torch.nn.Module, device: str = "cpu") -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device = device

    @torch.inference_mode()
    def infer(self, frames: Sequence[np.ndarray], output_names: Sequence[str] = DETECTION_OUTPUTS) -> Outputs:
        """Return the outputs `output_names` for `frames` of one size."""
        outputs = self.network(torch.from_numpy(np.stack(frames)).to(self._device))
        return {name: outputs[name].cpu().numpy() for name in output_names}

    def close(self) -> None:
        """Free the network."""
        del self.network
