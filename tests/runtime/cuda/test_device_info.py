"""The calls to the NVIDIA driver, against a small C library with its signatures."""

import ctypes
import subprocess

import pytest

from rcnn_runtime.cuda import device_info

DRIVER = """
#include <stdio.h>
int broken, current;
size_t used = 5ull << 30;
#define CONTEXT ((void *)0x123456789a)
int cuInit(unsigned flags) { return broken; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDriverGetVersion(int *version) { *version = 12060; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = 7; return index ? 101 : 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Orin"); return 0; }
int cuDeviceGetAttribute(int *value, int what, int device) { *value = what == 75 ? 8 : 7; return what > 76; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = 8ull << 30; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = CONTEXT; return device != 7; }
int cuCtxPushCurrent_v2(void *context) { current = context == CONTEXT; return !current; }
int cuCtxPopCurrent_v2(void **context) { current = 0; return 0; }
int cuMemGetInfo_v2(size_t *left, size_t *all) { *left = (*all = 8ull << 30) - used; return !current; }
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    path = tmp_path / "driver.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=DRIVER, text=True, check=True)
    library = ctypes.CDLL(str(path))
    for module in (device_info,):
        monkeypatch.setattr(module, "load_cuda_driver", lambda: library)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 540.4.0")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return library


def test_a_driver_that_works_and_then_does_not(driver):
    assert device_info.describe_gpus() == [{"name": "Orin", "sm": 87, "memory_mib": 8192}]
    assert device_info.describe_driver() == "540.4.0, runs CUDA up to 12.6"
    used = ctypes.c_size_t.in_dll(driver, "used")
    assert device_info.measure_freed_bytes(lambda: setattr(used, "value", 0), 0) == 5 << 30
    assert (
        device_info.measure_freed_bytes(lambda: None, 0) is None
        and not ctypes.c_int.in_dll(driver, "current").value
    )
    ctypes.c_int.in_dll(driver, "broken").value = 100
    assert device_info.describe_gpus() == [] and device_info.describe_driver().endswith(
        "does not start: CUDA_ERROR_NO_DEVICE"
    )


def test_a_card_without_a_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(device_info, "load_cuda_driver", lambda: None)
    monkeypatch.setattr(device_info, "PCI_DEVICES", tmp_path)
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x040300\n")  # Audio.
    assert device_info.describe_driver() == "none"
    (card / "class").write_text("0x030200\n")
    assert "install its driver" in device_info.describe_driver()


@pytest.mark.gpu
def test_the_real_driver():
    import torch

    card = torch.cuda.get_device_properties(0)
    memory = card.total_memory >> 20
    assert device_info.describe_gpus()[0] == {
        "name": card.name,
        "sm": 10 * card.major + card.minor,
        "memory_mib": memory,
    }
    torch.cuda.empty_cache()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    assert device_info.measure_freed_bytes(torch.cuda.empty_cache, 0) == pytest.approx(1 << 28, rel=0.1)
