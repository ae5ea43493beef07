"""The backends: what each needs, and which one `auto` opens. It imports a backend only to use it."""

import platform
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rcnn_runtime.backends.base import Backend, parse_gpu_index
from rcnn_runtime.cuda.device_info import list_gpu_names
from rcnn_runtime.errors import BackendError, ModelError, get_first_line
from rcnn_runtime.log import log
from rcnn_runtime.models.source import Model, load_entry_point
from rcnn_runtime.system.installation import format_install_hint

if TYPE_CHECKING:
    from onnx import ModelProto

BUILT_IN = {"onnxruntime": "OnnxRuntimeBackend", "openvino": "OpenVinoBackend", "tensorrt": "TensorRTBackend"}
BACKENDS = ("auto", "tensorrt", "onnxruntime", "openvino", "torch")
PRECISIONS = ("auto", "fp32", "fp16", "bf16")
MODES = ("latency", "throughput")
GPU_BACKENDS = ("tensorrt", "torch", "onnxruntime")
"""Fastest first. ONNX Runtime's NMS synchronises once for each class and frame."""
CPU_BACKENDS = ("openvino", "onnxruntime", "torch")

Result = TypeVar("Result")


class Candidate(NamedTuple):
    """One backend on one device."""

    backend: str
    device: str
    """`cpu` or `cuda:N`."""

    def __str__(self) -> str:
        return f"{self.backend} {self.device}"

    @property
    def gpu_index(self) -> int | None:
        return parse_gpu_index(self.device)

    @property
    def builds_engine(self) -> bool:
        """Whether opening a model first builds it, for minutes and for one frame size."""
        return self.backend == "tensorrt"

    def explain_missing_requirement(self, gpu_count: int) -> str | None:
        """Return why it cannot run, as far as that shows without loading a library; else None."""
        if self.gpu_index is not None and self.gpu_index >= gpu_count:
            reason = f"there is no GPU {self.device}: the NVIDIA driver shows {gpu_count}"
            return reason if gpu_count else "no NVIDIA GPU was found"
        if self.backend == "tensorrt" or find_spec(self.backend):
            return None
        if self.backend == "torch":
            return f"PyTorch is not installed: {format_install_hint('export')}"
        is_x86 = platform.machine() in ("x86_64", "AMD64")
        if self.backend == "openvino" and not is_x86:
            return "it is installed on x86 processors only"
        has_cuda_build = self.backend == "onnxruntime" and is_x86 and platform.system() != "Darwin"
        return f"it is not installed: run pip install {'onnxruntime-gpu' if has_cuda_build else self.backend}"

    def explain_unsupported_model(self, model: Model) -> str | None:
        """Return why it cannot run this kind of model; else None."""
        if model.kind == "engine" and self.backend != "tensorrt":
            return "only the tensorrt backend runs an engine"
        if not model.has_checkpoint and self == Candidate("torch", "cpu"):
            return "on a CPU it runs checkpoints, not ONNX files"
        if model.needs_torch and self.backend != "torch":
            return f"only the torch backend runs {model.architecture}"
        return None


def list_candidates(backend: str, device: str) -> list[Candidate]:
    """Return the candidates on `device` for `backend`, which is `all` or names separated by commas."""
    known = dict.fromkeys(GPU_BACKENDS + CPU_BACKENDS)
    names = list(known) if backend == "all" else [name.strip() for name in backend.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise BackendError(f"there is no backend {unknown[0]!r}: choose from all, {', '.join(known)}")
    index = parse_gpu_index(device)
    candidates = [Candidate(name, f"cuda:{index}") for name in GPU_BACKENDS if index is not None]
    candidates += [Candidate(name, "cpu") for name in CPU_BACKENDS if device in ("auto", "cpu")]
    if not (candidates := [candidate for candidate in candidates if candidate.backend in names]):
        raise BackendError(f"{backend} does not run on the device {device}")
    return candidates


def load_backend_class(name: str) -> type[Backend]:
    """Import the backend `name` and return its class."""
    if name in BUILT_IN:
        return getattr(import_module(f"rcnn_runtime.backends.{name}.backend"), BUILT_IN[name])
    return load_entry_point("backends", name)


def open_graph(
    graph: "ModelProto", backend: str = "auto", device: str = "auto", precision: str = "auto"
) -> Backend:
    """Open a backend for a graph in memory. `auto` never switches backends, which would spoil a timing."""
    from rcnn_runtime.graph.transforms import get_metadata
    from rcnn_runtime.models.in_memory import InMemoryModel

    model = InMemoryModel("the graph", "onnx", graph=graph)
    return open_backend(
        model, backend, device, precision, engines="now" if get_metadata(graph).frame_size else "never"
    )


def open_backend(
    model: Model,
    backend: str,
    device: str,
    precision: str,
    mode: str = "latency",
    *,
    engines: str = "background",
) -> Backend:
    """Open the named backend or, with `auto`, the fastest that works. The options are those of `Detector`.

    `engines` says when `auto` builds a TensorRT engine: in the `background`, `now` or `never`.
    """
    options = ("backend", backend, BACKENDS), ("precision", precision, PRECISIONS), ("mode", mode, MODES)
    for option, value, choices in options:
        if value not in choices:
            raise BackendError(f"there is no {option} {value!r}: choose from {', '.join(choices)}")
    if backend == "auto" and model.kind == "engine":
        backend = "tensorrt"
    elif backend == "auto" and model.needs_torch:
        backend = "torch"
    elif backend == "auto" and precision == "bf16":
        backend = "openvino"
    if precision == "bf16" and backend != "openvino":
        raise BackendError(f"only the openvino backend computes in bf16, and this needs {backend}")
    index = parse_gpu_index(device)
    if backend in ("tensorrt", "openvino"):
        return _open_named(backend, model, device, precision, mode)

    gpus = [] if index is None else list_gpu_names()
    if index is None or (device == "auto" and not gpus):
        return _open_on_cpu(model, backend, precision, mode)
    if index >= len(gpus):
        raise BackendError(f"there is no GPU {device}: the NVIDIA driver shows {len(gpus)}")
    return _open_on_gpu(model, backend, precision, mode, index, engines, may_use_cpu=device == "auto")


def _open_on_gpu(
    model: Model, backend: str, precision: str, mode: str, index: int, engines: str, *, may_use_cpu: bool
) -> Backend:
    """The first backend that works on GPU `index`. Under `auto` it switches to TensorRT where it can."""
    failures: list[str] = []

    def try_backend(name: str, function: Callable[..., Result], *arguments: object) -> Result | None:
        try:
            return function(*arguments)
        except ModelError:
            raise
        except Exception as error:  # A broken CUDA installation fails in many ways.
            failures.append(f"{name}: {get_first_line(error)}")
            return None

    def check_tensorrt() -> bool:
        load_backend_class("tensorrt").check_available(index)
        return True

    has_tensorrt = backend == "auto" and try_backend("tensorrt", check_tensorrt)
    can_switch = has_tensorrt and engines == "background"
    names = list(GPU_BACKENDS[1:]) if backend == "auto" else [backend]
    if has_tensorrt and engines == "now":
        names.insert(0, "tensorrt")
    elif can_switch and not may_use_cpu:
        names.append("tensorrt")  # Built at once, since nothing could run meanwhile.
    for name in names:
        if opened := try_backend(name, _open_named, name, model, f"cuda:{index}", precision):
            break
    else:
        gpu_name = list_gpu_names()[index]
        if not may_use_cpu:
            raise BackendError(f"nothing can run on {gpu_name}. {'; '.join(failures)}")
        extent = "is used only for frames of a recurring size" if can_switch else "is not used"
        log.warning("%s %s. %s", gpu_name, extent, "; ".join(failures))
        opened, failures = _open_on_cpu(model, backend, precision, mode), []
    for failure in failures:
        log.info("A backend was passed over. %s", failure)
    if not can_switch or opened.name == "tensorrt":
        return opened
    from rcnn_runtime.backends.switching import SwitchingBackend

    return SwitchingBackend(model, opened, index, precision)


def _open_on_cpu(model: Model, backend: str, precision: str, mode: str) -> Backend:
    if backend == "auto" and precision != "fp16" and find_spec("openvino"):
        try:
            return _open_named("openvino", model, "cpu", precision, mode)
        except BackendError as error:
            log.info("A backend was passed over. openvino: %s", get_first_line(error))
    return _open_named("onnxruntime" if backend == "auto" else backend, model, "cpu", precision)


def _open_named(name: str, model: Model, device: str, precision: str, mode: str = "latency") -> Backend:
    return load_backend_class(name)(model, device=device, precision=precision, mode=mode)
