"""Selects the TensorRT library that builds an engine, and the GPU that it is built for."""

import re
from collections.abc import Collection
from typing import NamedTuple

from rcnn_runtime.backends.base import parse_gpu_index
from rcnn_runtime.backends.tensorrt.library import RTX, RTX_CAPABILITIES, Library, load_library
from rcnn_runtime.backends.tensorrt.loading import require_gpu
from rcnn_runtime.cuda import driver
from rcnn_runtime.cuda.device_info import get_jetson_release
from rcnn_runtime.errors import BackendError

TARGETS = ", ".join(f"sm{capability}" for capability in RTX_CAPABILITIES)


class Target(NamedTuple):
    """A TensorRT library and the GPU to build for."""

    library: Library
    capability: int
    gpu: driver.Gpu | None
    """None in a build ahead of time."""

    def __str__(self) -> str:
        return f"{self.gpu.name} (sm{self.capability})" if self.gpu else f"sm{self.capability}"

    def compute_workspace_limit(self, plugin_bytes: int) -> int | None:
        """Return the scratch bytes that a layer may use, at least `plugin_bytes`; None for an unknown GPU.

        A stream may run on the GPU during a build, and a Jetson's memory is also the system's.
        """
        if self.gpu is None:
            return None
        total_bytes = int(driver.call("cuDeviceTotalMem", driver.call("cuDeviceGet", self.gpu.index)))
        return max(total_bytes // (4 if get_jetson_release() else 2), plugin_bytes)


def parse_target(target: str, capabilities: Collection[int], hint: str = "") -> int:
    """Return the compute capability that `target` names: 86 for "sm86", "sm_86" or "86".

    Raises:
        BackendError: It is not one of `capabilities`. The message ends with `hint`.
    """
    match = re.fullmatch(r"(?:sm_?)?(\d{2,3})", target.strip().lower())
    if not match or int(match[1]) not in capabilities:
        supported = ", ".join(f"sm{capability}" for capability in capabilities)
        raise BackendError(f"--target takes {supported}, not {target!r}{hint}")
    return int(match[1])


def get_ahead_of_time_target(target: str) -> Target:
    """Return the TensorRT-RTX target for a compute capability such as "sm86". It needs no GPU."""
    hint = ". For a Jetson or a data-centre GPU, run rcnn build on the device, without --target"
    capability = parse_target(target, RTX_CAPABILITIES, hint)
    return Target(load_library(RTX), capability, None)


def get_local_target(device: str) -> Target:
    """Return the installed TensorRT and the GPU that `device`, "auto" or "cuda:N", selects."""
    trt, index = load_library(), parse_gpu_index(device)
    try:
        gpu = require_gpu(index)
    except BackendError as error:
        raise BackendError(f"{error}. --target builds without one, for {TARGETS}") from error
    trt.check_supports(gpu)
    return Target(trt, gpu.capability, gpu)
