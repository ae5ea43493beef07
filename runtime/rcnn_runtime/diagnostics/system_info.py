"""Collects system information for a report. A query that crashes or hangs does not affect the others."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from rcnn_runtime.cuda.device_info import get_jetson_release, get_power_mode
from rcnn_runtime.system.formatting import format_count
from rcnn_runtime.system.processor import read_cpu_flags
from rcnn_runtime.system.subprocess_runner import PartialResults, run_in_subprocess

Query = Callable[[], Any]
"""A module-level function with a JSON-serializable result."""

REPORTED_VARIABLES = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
"""The only environment variables in a report, since others may contain secrets."""
_PACKAGES = (
    *("rcnn-edge", "numpy", "av", "pillow", "onnx", "openvino", "torch", "torchvision", "timm", "gradio"),
    *(f"onnxruntime{suffix}" for suffix in ("", "-gpu", "-openvino", "-directml")),
    *(f"opencv{contrib}-python{headless}" for contrib in ("", "-contrib") for headless in ("", "-headless")),
    *(f"tensorrt{suffix}" for suffix in ("", "-cu12", "-cu13", "-rtx")),
    *("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)
_SIMD_FLAGS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimdhp", "asimddp")


def collect_system_info(
    queries: Mapping[str, Query], timeout: float
) -> tuple[dict[str, Any], dict[str, str]]:
    """Run `queries` in a subprocess, which is restarted after a crash or after `timeout` seconds.

    Returns:
        The results of the queries that completed, and the failure messages of the others, both by key.
    """
    pending = {key: (query.__module__, query.__name__) for key, query in queries.items()}
    info: dict[str, Any] = {}
    failures = {}
    while pending:
        results, failure, _ = run_in_subprocess(_run_queries, pending, timeout=timeout)
        info |= results
        pending = {key: query for key, query in pending.items() if key not in results}
        # A query counts as failed only when it ran first, so that no other library can have caused it.
        if not results:
            first_key = next(iter(pending))
            failures[first_key] = str(failure)
            del pending[first_key]
    return info, failures


def _run_queries(queries: dict[str, tuple[str, str]]) -> PartialResults:
    for key, (module, function_name) in queries.items():
        yield {key: getattr(import_module(module), function_name)()}


def get_platform_info() -> dict[str, Any]:
    """Return the OS, Python version, CPU, core count, Jetson power mode and `REPORTED_VARIABLES`."""
    distribution = _search_file("/etc/os-release", r'^PRETTY_NAME="?([^"\n]*)')
    jetson_release = ".".join(map(str, get_jetson_release() or ()))
    os_parts = [distribution, platform.platform(), jetson_release and f"Jetson Linux R{jetson_release}"]
    return {
        "os": ", ".join(filter(None, os_parts)),
        "python": platform.python_version(),
        "cpu": _describe_cpu(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "power_mode": get_power_mode() or None,
        "settings": {name: os.environ[name] for name in REPORTED_VARIABLES if name in os.environ},
    }


def get_package_versions() -> dict[str, str]:
    """Return the versions of the installed packages that affect speed and results, by name."""
    versions = {}
    for name in sorted(_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def format_cpu_info(info: Mapping[str, Any]) -> str:
    """Format the CPU, core count, power mode and variables of `get_platform_info()` as one line."""
    parts = [info["cpu"], format_count(info["cores"], "core")]
    parts += [f"power mode {info['power_mode']}"] if info["power_mode"] else []
    return ", ".join(parts + [f"{name}={value}" for name, value in info["settings"].items()])


def _describe_cpu() -> str:
    """Return the name of the board or CPU, with those of `_SIMD_FLAGS` that it supports."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    board = _search_file("/proc/device-tree/model", r"([^\0]+)")
    cpu_model = _search_file("/proc/cpuinfo", r"^model name\s*: (.*)")
    name = board or cpu_model or platform.processor() or platform.machine()
    flags = read_cpu_flags()
    simd_flags = " ".join(flag for flag in _SIMD_FLAGS if flag in flags)
    return f"{name} ({simd_flags})" if simd_flags else name


def _search_file(path: str, regex: str) -> str:
    """Return the first group of `regex` in the file, or "" if it does not match or the file is unreadable."""
    try:
        match = re.search(regex, Path(path).read_text("utf-8", "replace"), re.MULTILINE)
    except OSError:
        return ""
    return match[1] if match else ""
