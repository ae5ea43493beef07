from tests.support.emulator.device import device  # noqa: F401
