"""Opens ONNX Runtime sessions with the options that this project needs."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from rcnn_runtime.backends.base import get_thread_limit
from rcnn_runtime.backends.onnxruntime.subprocess_session import SubprocessSession, needs_subprocess
from rcnn_runtime.errors import BackendError
from rcnn_runtime.graph.int8_weights import find_overflowing_weights

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def open_session(
    graph: onnx.ModelProto, providers: Sequence[Any] = (CPU,), profile: Path | None = None
) -> Any:
    """Return an `InferenceSession`. With `profile`, each node's times go to a file with that prefix."""
    may_overflow = any(find_overflowing_weights(graph))
    create_session = partial(_create_session, graph.SerializeToString(), providers, profile, may_overflow)
    return SubprocessSession(create_session) if needs_subprocess() else create_session()


def _create_session(graph: bytes, providers: Sequence[Any], profile: Path | None, may_overflow: bool) -> Any:
    import onnxruntime  # Only in the process that `open_session` chose.

    if providers[0] != CPU:
        if CUDA not in onnxruntime.get_available_providers():
            raise BackendError("this ONNX Runtime has no CUDA provider")
        with redirect_stdout(io.StringIO()):  # It prints remarks, and standard output may carry JSON.
            onnxruntime.preload_dlls()
    onnxruntime.disable_telemetry_events()  # For a program that imported it before us.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors reach us as exceptions; it would print them as well.
    # The number of proposals changes from frame to frame, so a remembered plan of memory rarely fits.
    options.enable_mem_pattern = False
    # Between frames the cores belong to decoding and encoding.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if may_overflow:  # Slower int8 kernels, which are exact.
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = get_thread_limit()
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    # Without `enable_fallback`, a failure on the GPU would be retried on the CPU.
    return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=0)


def get_gpu_providers(index: int) -> list[Any]:
    """Return the providers for GPU `index`."""
    # Frames come in many sizes, and an exhaustive search would stall on each new one.
    return [(CUDA, {"device_id": index, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}), CPU]
