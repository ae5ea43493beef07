"""A fixture that runs a test twice: on the emulator, and on a GPU if there is one."""

from contextlib import ExitStack

import numpy as np
import pytest

from rcnn_runtime.cuda import driver
from tests.support.emulator import emulate_gpu
from tests.support.emulator.memory import POISON


class Device:
    """Arrays on the current GPU. Each has its own allocation, so a memory checker knows its bounds."""

    def __init__(self, emulator):
        self.emulator = emulator
        self.stream = int(driver.call("cuStreamCreate", 0))
        self._arrays = {}

    def upload(self, array):
        array = np.ascontiguousarray(array)
        pointer = int(driver.call("cuMemAlloc", array.nbytes))
        driver.call("cuMemcpyHtoD", pointer, array.ctypes.data, array.nbytes)
        driver.call("cuStreamSynchronize", 0)
        self._arrays[pointer] = (array.shape, array.dtype)
        return pointer

    def allocate_poisoned(self, shape, dtype=np.uint8):
        array = np.empty(shape, dtype)
        array.view(np.uint8).fill(POISON)
        return self.upload(array)

    def download(self, pointer):
        array = np.empty(*self._arrays[pointer])
        driver.call("cuStreamSynchronize", self.stream)
        driver.call("cuMemcpyDtoH", array.ctypes.data, pointer, array.nbytes)
        return array

    def close(self):
        driver.call("cuStreamDestroy", self.stream)
        for pointer in self._arrays:
            driver.call("cuMemFree", pointer)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    with ExitStack() as stack:
        emulator = stack.enter_context(emulate_gpu()) if request.param == "emulated" else None
        stack.enter_context(driver.get_gpu(0).current())
        opened = Device(emulator)
        stack.callback(opened.close)
        yield opened


class CudaArrayView:
    """A view of the array at `pointer`, as CuPy or pycuda would describe it. `view` indexes the array."""

    def __init__(self, pointer, array, view=lambda array: array, **changes):
        viewed = view(array)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": viewed.shape,
            "typestr": viewed.dtype.str,
            "data": (pointer + viewed.ctypes.data - array.ctypes.data, False),
            "strides": None if viewed.flags.c_contiguous else viewed.strides,
            **changes,
        }
