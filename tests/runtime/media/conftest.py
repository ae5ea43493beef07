from tests.runtime.streams.conftest import clip, rtsp  # noqa: F401
