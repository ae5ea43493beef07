from tests.runtime.backends.tensorrt.fixtures import emulator, engines, read_stderr, tiny_split  # noqa: F401
