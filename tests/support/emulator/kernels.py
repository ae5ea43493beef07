"""Compile an unchanged `.cu` file for the CPU, and run its kernels."""

import ctypes
import platform
import re
import subprocess
import threading
from functools import cache
from pathlib import Path

from rcnn_runtime.cuda.compiler import KERNEL_DIRECTORY
from rcnn_runtime.system.cache import get_or_create_entry

EMULATOR_DIRECTORY = Path(__file__).parent
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
FLAGS += ["-fsanitize=alignment,bounds", "-fno-gnu-unique", "-fvisibility-inlines-hidden"]
if platform.machine() == "x86_64":
    FLAGS += ["-fcf-protection=none", "-mf16c", "-mfma"]

# A library has one set of fibres.
_launch_lock = threading.Lock()


class KernelFault(AssertionError):
    """What would be a fault or a hang on a GPU."""


class _Launch(ctypes.Structure):
    _fields_ = (("integers", ctypes.c_uint * 8), ("arguments", ctypes.c_char_p))


@cache
def load_kernel_library(source):
    text = source.read_text()
    kernels = re.findall(r"__launch_bounds__\((.*?)\)\s*(\w+)\(", text)
    exports = "".join(f"EXPORT({name}, {bounds})\n" for bounds, name in kernels)
    translation_unit = f'#include <intrinsics.h>\n#line 1 "{source.name}"\n{text}\n{exports}'

    def build_library(path):
        compiled = path.with_suffix(".o")
        command = [
            "g++",
            *FLAGS,
            f"-I{EMULATOR_DIRECTORY}",
            f"-I{KERNEL_DIRECTORY}",
            "-c",
            "-xc++",
            "-",
            "-o",
            compiled,
        ]
        subprocess.run(command, input=translation_unit, text=True, check=True)
        # Linked separately, so that the sanitizer's own library stays out.
        subprocess.run(["g++", "-shared", compiled, "-o", path], check=True)
        compiled.unlink()

    headers = [
        path.read_text()
        for directory in (EMULATOR_DIRECTORY, KERNEL_DIRECTORY)
        for path in sorted(directory.glob("*.*h"))
    ]
    return ctypes.CDLL(str(get_or_create_entry([translation_unit, headers, FLAGS], ".so", build_library)))


class Kernel:
    def __init__(self, source, name):
        self.name, self.max_shared_bytes = name, 48 * 1024
        self.argument_bytes = ctypes.c_int.in_dll(load_kernel_library(source), f"{name}_bytes").value
        self._launch = load_kernel_library(source)[f"{name}_launch"]
        self._launch.restype = ctypes.c_char_p

    def run_grid(self, shape, shared_bytes, arguments, seed):
        """`shape` is the grid's three sides and the block's; `arguments` are the bytes of the struct."""
        with _launch_lock:
            if failure := self._launch(ctypes.byref(_Launch((*shape, shared_bytes, seed), arguments))):
                raise KernelFault(f"{self.name}: {failure.decode()}")
