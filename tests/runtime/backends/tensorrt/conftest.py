from tests.runtime.backends.tensorrt.fixtures import emulator, engines, fake_tensorrt, read_stderr, tiny_split  # noqa: F401
