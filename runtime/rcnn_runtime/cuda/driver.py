"""Checked calls to the CUDA driver, in each GPU's primary context, which PyTorch and TensorRT share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from rcnn_runtime.cuda.install_hint import format_gpu_install_hint
from rcnn_runtime.errors import BackendError, get_first_line


@cache
def import_bindings(name: str = "driver") -> Any:
    """Import and return the module `cuda.bindings.<name>`."""
    try:
        return import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BackendError(f"the CUDA kernels need cuda-bindings: {format_gpu_install_hint()}") from error


def _get_function(name: str) -> Any:
    return getattr(import_bindings(), name)


def call(name: str, *arguments: Any) -> Any:
    """Call the driver's function `name`, and raise `BackendError` if it fails.

    Returns:
        Its result without the status: one value, a tuple of several, or None.
    """
    status, *results = _get_function(name)(*arguments)
    if status:
        raise BackendError(f"CUDA's {name} failed: {status.name}")
    return results[0] if len(results) == 1 else tuple(results) or None


def get_unavailable_reason() -> str | None:
    """Return a message that says why no GPU can be used, or None if one can."""
    try:
        call("cuInit", 0)
        return None if call("cuDeviceGetCount") else "no NVIDIA GPU was found"
    except BackendError as error:
        return str(error)
    except (RuntimeError, OSError) as error:
        return f"no NVIDIA driver was found ({get_first_line(error)})"


@dataclass(frozen=True, eq=False)
class Gpu:
    """A GPU and its primary context."""

    index: int
    name: str
    capability: int
    """As in `sm_87`: ten times the major version plus the minor."""
    context: Any

    @cached_property
    def multiprocessor_count(self) -> int:
        """The number of streaming multiprocessors."""
        attribute = import_bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        return call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", self.index))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's GPU for the block. Nearly every driver call needs one."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


@cache
def get_gpu(index: int, /) -> Gpu:
    """Return the GPU cuda:`index`. Its context is never released, so loaded kernels stay valid."""
    if reason := get_unavailable_reason():
        raise BackendError(reason)
    gpu_count = int(call("cuDeviceGetCount"))
    if not 0 <= index < gpu_count:
        raise BackendError(f"there is no GPU cuda:{index}: this machine has {gpu_count}")
    device = call("cuDeviceGet", index)
    attributes = import_bindings().CUdevice_attribute
    major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    return Gpu(index, name, 10 * major + minor, call("cuDevicePrimaryCtxRetain", device))


def get_current_gpu() -> Gpu:
    """Return the GPU whose context is current in the calling thread."""
    return get_gpu(int(call("cuCtxGetDevice")))


def create_stream() -> int:
    """Create a stream that does not synchronise with the default stream."""
    return int(call("cuStreamCreate", int(import_bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)))


def create_event() -> Any:
    """Create an event without timing, for ordering streams."""
    return call("cuEventCreate", int(import_bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING))


def wait_for_stream(stream: int, producer_stream: int) -> None:
    """Order later work on `stream` after all work now on `producer_stream`, without blocking the host."""
    event = create_event()
    try:
        call("cuEventRecord", event, producer_stream)
        call("cuStreamWaitEvent", stream, event, 0)
    finally:
        call("cuEventDestroy", event)
