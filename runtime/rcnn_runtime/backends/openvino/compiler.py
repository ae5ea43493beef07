"""Compiles ONNX stages with OpenVINO for this CPU, and keeps the results in the cache."""

import hashlib
import io
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from rcnn_runtime import graph
from rcnn_runtime.backends.base import get_thread_limit
from rcnn_runtime.errors import BackendError, ModelError, RcnnError, get_first_line
from rcnn_runtime.models.config import ModelConfig
from rcnn_runtime.models.in_memory import InMemoryModel
from rcnn_runtime.models.overrides import ConfigOverrides
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.cache import get_or_create_entry, hash_file
from rcnn_runtime.system.processor import get_safe_weight_bits

MAX_STREAMS = 4
"""Each holds a frame's activations, which for ResNet-50 are hundreds of megabytes."""
KERNEL_CACHE_CAPACITY = 1024
"""A stage keeps so many of each kind for the shapes that it has met. OpenVINO's 5,000 can take gigabytes."""
PRECISION_HINTS = {"fp32": "f32", "bf16": "bf16"}


@cache
def import_openvino() -> Any:
    """OpenVINO. Its import reports to its maker, unless it finds no package to report with."""
    hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise BackendError(
            f"OpenVINO does not load ({get_first_line(error)}): pip install openvino"
        ) from error
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


def get_error_cause(error: Exception) -> str:
    """Return the last line of `error`. OpenVINO's errors begin with a trace through its source files."""
    return str(error).strip().rpartition("\n")[2]


@cache
def _hash_stage_sources() -> list[str]:
    """The code that writes the stages. Installs from git differ in it, though they share a version."""
    directories = Path(graph.__file__).parent, Path(__file__).parent
    return [hash_file(path) for directory in directories for path in sorted(directory.glob("*.py"))]


class Compiler:
    def __init__(self, model: Model, precision: str, mode: str) -> None:
        self._core, self._model = import_openvino().Core(), model
        self._is_cacheable = not isinstance(model, InMemoryModel)
        self._model_key = self._is_cacheable and replace(model, overrides=ConfigOverrides()).get_cache_key()
        # OpenVINO's own choice is bf16 only where the CPU computes in it, and does not merely emulate it.
        has_native_bf16 = (
            self._core.get_property("CPU", "INFERENCE_PRECISION_HINT") == import_openvino().Type.bf16
        )
        default = os.environ.get("RCNN_CPU_PRECISION") or ("bf16" if has_native_bf16 else "fp32")
        self.precision = default if precision == "auto" else precision
        if self.precision not in ("fp32", "bf16") or (self.precision == "bf16" and not has_native_bf16):
            raise BackendError(f"OpenVINO cannot compute in {self.precision} on this CPU")
        cores = get_thread_limit() or self._core.get_property("CPU", "RANGE_FOR_STREAMS")[1]
        self.streams = min(cores, MAX_STREAMS) if mode == "throughput" else 1

    def compile_layers(
        self, name: str, config: ModelConfig, precision: str, build_stage: Callable[[], ModelProto]
    ) -> Any:
        """Compile a stage with weights, which no threshold or class name changes."""
        workload = [
            config.min_size,
            config.max_size,
            config.rpn_post_nms_top_n_test,
        ]  # It decides on Winograd.
        key = [name, self._model_key, repr(config.get_layer_settings()), workload]
        return self._load_or_compile(key, precision, get_thread_limit(), build_stage)

    def compile_operator(self, name: str, stage: ModelProto) -> Any:
        """Compile a stage of box arithmetic, always in float32."""
        threads = (
            get_thread_limit() if name == "roi_align" else self.streams
        )  # The rest are too small to share.
        key = [hashlib.sha256(stage.SerializeToString()).hexdigest()]
        return self._load_or_compile(key, "fp32", threads, lambda: stage)

    def _load_or_compile(
        self, key: list[Any], precision: str, threads: int, build_stage: Callable[[], ModelProto]
    ) -> Any:
        options = {
            "INFERENCE_PRECISION_HINT": PRECISION_HINTS[precision],
            "NUM_STREAMS": str(self.streams),
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # The cores are shared with decoding, and with other programs.
            "CPU_RUNTIME_CACHE_CAPACITY": str(KERNEL_CACHE_CAPACITY),
        }

        def compile_stage() -> Any:
            try:
                return self._core.compile_model(
                    self._core.read_model(build_stage().SerializeToString()), "CPU", options
                )
            except RuntimeError as error:
                raise BackendError(
                    f"OpenVINO cannot load {self._model.source}: {get_error_cause(error)}"
                ) from error

        def write_blob(path: Path) -> None:
            compile_stage().export_model(stream := io.BytesIO())
            path.write_bytes(stream.getbuffer())

        if not self._is_cacheable:
            return compile_stage()
        cpu = [
            self._core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]
        cpu.append(get_safe_weight_bits())
        try:
            path = get_or_create_entry(
                [key, _hash_stage_sources(), import_openvino().__version__, cpu, options], ".blob", write_blob
            )
        except (BackendError, ModelError):
            raise
        except (RcnnError, OSError):  # A read-only or full disk only costs the time to compile.
            return compile_stage()
        try:
            # Mapped, so that weights take memory only in the layout that the kernels read.
            with path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            blob = import_openvino().Tensor(np.frombuffer(mapping, np.uint8), shared_memory=True)
            compiled = self._core.import_model(blob, "CPU", options)
        except (OSError, ValueError, RuntimeError):  # Gone or refused: the next start stores it anew.
            with suppress(OSError):
                path.unlink()
            return compile_stage()
        # OpenVINO goes on reading them, and holds no reference.
        compiled.blob, compiled.mapping = blob, mapping
        drop_pages(compiled)
        return compiled


def drop_pages(compiled: Any) -> None:
    """Release the pages of a stage's mapped weights. Those that are read again come back from the file."""
    if hasattr(compiled, "mapping") and hasattr(mmap, "MADV_DONTNEED"):
        compiled.mapping.madvise(mmap.MADV_DONTNEED)
