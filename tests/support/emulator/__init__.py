"""A GPU emulated on the CPU: the unchanged kernels, behind a fake CUDA driver.

    with emulate_gpu() as emulator, driver.get_gpu(0).current():
        pointer = driver.call("cuMemAlloc", 1024)

Device memory is host memory, so kernels also take the pointers of NumPy arrays and CPU tensors.
"""

from contextlib import contextmanager, suppress
from functools import cache, partial
from unittest.mock import patch

from rcnn_runtime.cuda import compiler, driver

_checked_signatures = set()


@cache
def _is_driver_absent():
    try:
        driver.import_bindings().cuDriverGetVersion()
    except (RuntimeError, OSError):
        return True
    return False


def _call_emulator(emulator, name, *arguments):
    # The real binding checks its arguments before it finds that there is no driver.
    signature = (name, *map(type, arguments))
    if signature not in _checked_signatures and _is_driver_absent():
        with suppress(RuntimeError, OSError):
            getattr(driver.import_bindings(), name)(*arguments)
        _checked_signatures.add(signature)
    return emulator.call(name, *arguments)


@contextmanager
def emulate_gpu(**options):
    """Send `rcnn_runtime.cuda.driver`'s calls to a new `Emulator(**options)`, which is yielded."""
    from tests.support.emulator.fake_driver import Emulator

    emulator = Emulator(**options)
    driver.get_gpu.cache_clear()
    try:
        with (
            patch.object(driver, "_get_function", lambda name: partial(_call_emulator, emulator, name)),
            patch.object(compiler, "get_cubin", lambda source, capability: bytes(source)),
        ):
            yield emulator
            for allocation in emulator.allocations.values():
                allocation.check_margins()
    finally:
        driver.get_gpu.cache_clear()
