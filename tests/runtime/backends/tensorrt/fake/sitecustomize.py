"""Gives a child process of a test the emulated GPU that its parent has."""

import os

if os.environ.get("FAKE_TENSORRT_EMULATED"):
    from tests.support.emulator import emulate_gpu

    _emulation = emulate_gpu()
    emulator = _emulation.__enter__()

    import tensorrt

    tensorrt.emulator = emulator
