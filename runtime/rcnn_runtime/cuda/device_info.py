"""Asks the NVIDIA driver about itself and its GPUs. The base install has no CUDA package.

`install.py` runs this file before anything is installed, so it imports the standard library alone.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

JETSON_RELEASE_FILE = Path("/etc/nv_tegra_release")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def load_cuda_driver() -> ctypes.CDLL | None:
    """Return the driver's library, or None if it is not installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def describe_gpus() -> list[dict[str, Any]]:
    """Return each GPU's `name`, compute capability `sm` and `memory_mib`."""
    driver, count = load_cuda_driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    device, major, minor, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, gpus = ctypes.create_string_buffer(256), []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        capability = 10 * major.value + minor.value
        gpus.append({"name": name.value.decode(), "sm": capability, "memory_mib": size.value >> 20})
    return gpus


def list_gpu_names() -> list[str]:
    """Return the GPUs' names, in the order of their indices."""
    return [gpu["name"] for gpu in describe_gpus()]


def get_driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, as (major, minor); None without a driver."""
    version = ctypes.c_int()
    if not (driver := load_cuda_driver()) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def get_jetson_release() -> tuple[int, ...] | None:
    """The version of Jetson Linux, such as (36, 4, 3); None on any other machine."""
    try:
        text = JETSON_RELEASE_FILE.read_text("utf-8", "replace")
    except OSError:
        return None
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", text)
    return (int(match[1]), *map(int, match[2].split("."))) if match else None


def get_cuda_extra() -> str | None:
    """The extra that suits this machine's driver; None if there is no driver, or it is too old."""
    if release := get_jetson_release():
        return None if release[0] < 36 else "jetpack6" if release[0] == 36 else "jetpack7"
    major, _ = get_driver_cuda_version() or (0, 0)
    return None if major < 12 else "cu12" if major == 12 else "cu13"


def describe_driver() -> str:
    """The driver's version and the newest CUDA that it runs, or what is wrong with it."""
    driver = load_cuda_driver()
    if driver is None:
        return "none, though an NVIDIA card is fitted: install its driver" if _has_nvidia_card() else "none"
    version, error = get_driver_cuda_version(), ctypes.c_char_p()
    parts = [_get_driver_release(), f"runs CUDA up to {version[0]}.{version[1]}" if version else ""]
    if status := driver.cuInit(0):
        driver.cuGetErrorName(status, ctypes.byref(error))
        parts.append(f"does not start: {error.value.decode() if error.value else status}")
    return ", ".join(filter(None, parts))


def measure_freed_bytes(close: Callable[[], object], index: int) -> int | None:
    """The bytes that `close()` gives back to GPU `index`. A Jetson has no count for one process."""
    driver, device, context = load_cuda_driver(), ctypes.c_int(), ctypes.c_void_p()
    if (
        driver is None
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or driver.cuCtxPushCurrent_v2(context)
    ):
        close()
        return None
    before, after, total = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t()
    failed = driver.cuMemGetInfo_v2(ctypes.byref(before), ctypes.byref(total))
    close()
    failed = failed or driver.cuMemGetInfo_v2(ctypes.byref(after), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return None if failed or after.value <= before.value else after.value - before.value


def get_power_mode() -> str:
    """Return a Jetson's power mode, on which its speed depends; an empty string on other machines."""
    return _read_first_output_line("nvpmodel", "-q").removeprefix("NV Power Mode: ")


def _get_driver_release() -> str:
    # When it fails it prints why, such as a library that no longer matches the kernel's module.
    return _read_first_output_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def _read_first_output_line(name: str, *arguments: str) -> str:
    if not (program := shutil.which(name)):
        return ""
    process = subprocess.run(
        [program, *arguments], capture_output=True, text=True, errors="replace", check=False
    )
    return process.stdout.strip().partition("\n")[0]


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == "0x10de"
        and (device / "class").read_text().startswith("0x03")
        for device in PCI_DEVICES.glob("*")
    )
