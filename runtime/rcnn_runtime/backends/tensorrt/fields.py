"""Reads the values of a TensorRT `PluginField`, also where the bindings do so incorrectly.

Under NumPy 2, `PluginField.data` of TensorRT 10.3 to 10.15 repeats the first element, whatever the field's
type, because their pybind11 reads each dtype's item size as zero. The C++ object itself is correct.
"""

import ctypes
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from rcnn_runtime.errors import BackendError

FieldReader = Callable[[Any], np.ndarray]


class _NativeField(ctypes.Structure):
    """`nvinfer1::PluginField`, which is part of TensorRT's plugin ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


def read_native_field(field: Any) -> np.ndarray:
    """Return the values of `field`, from the C++ object that its pybind11 instance wraps."""
    # The pointer to that object follows the instance's PyObject header.
    native = ctypes.POINTER(_NativeField).from_address(id(field) + object.__basicsize__).contents
    dtype = np.dtype(field.type.name.lower())
    return np.frombuffer(ctypes.string_at(native.data, native.length * dtype.itemsize), dtype)


def select_field_reader(api: Any) -> FieldReader:
    """Return the first field reader that reads a test field correctly with the TensorRT module `api`."""
    expected = np.array([1, 2], np.int32)
    field = api.PluginField("pair", expected, api.PluginFieldType.INT32)
    readers: list[FieldReader] = [attrgetter("data")]
    if type(api.PluginField).__name__ == "pybind11_type":
        readers.append(read_native_field)
    for reader in readers:
        if np.array_equal(reader(field), expected):
            return reader
    raise BackendError(
        f'TensorRT {api.__version__} misreads NumPy {np.__version__}: run pip install "numpy<2"'
    )
