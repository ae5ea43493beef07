"""Builds an engine into the cache in a child process, while the caller continues."""

import os
import pickle
import threading
import weakref
from concurrent.futures import CancelledError, Future
from contextlib import suppress

from rcnn_runtime.backends.tensorrt.engine_cache import BUILD_TIMEOUT, record_failure
from rcnn_runtime.errors import BackendError
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.subprocess_runner import PartialResults, run_in_subprocess

NICENESS = 10
"""The build has a lower CPU priority than the stream that runs meanwhile."""


class BackgroundBuild:
    """A build in a child process. `cancel()` ends that process, and so do dropping this object and exiting.

    `future` completes when the engine is in the cache, or with the build's error.
    """

    def __init__(self, model: Model, precision: str, index: int, engine_key: object) -> None:
        self.future: Future[None] = Future()
        cancelled = threading.Event()
        # JSON would turn the settings' tuples into lists, and so change the cache key.
        request = pickle.dumps((model, precision, index)).hex()
        # Python joins other threads before it runs finalizers, so only a daemon can be cancelled at exit.
        thread = threading.Thread(
            target=_supervise_build,
            args=(request, engine_key, cancelled, self.future),
            name="rcnn-engine-build",
            daemon=True,
        )
        thread.start()
        self.cancel = weakref.finalize(self, _cancel_build, thread, cancelled)


def _cancel_build(thread: threading.Thread, cancelled: threading.Event) -> None:
    cancelled.set()
    if thread is not threading.current_thread():  # The garbage collector may run in any thread.
        thread.join()


def _supervise_build(
    request: str, engine_key: object, cancelled: threading.Event, future: "Future[None]"
) -> None:
    try:
        with record_failure(engine_key):  # The child cannot record its own crash.
            result = run_in_subprocess(_build_engine, request, timeout=BUILD_TIMEOUT, cancelled=cancelled)
            if result.failure:
                raise BackendError(result.failure)
    except CancelledError:
        future.cancel()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(None)


def _build_engine(request: str) -> PartialResults:
    with suppress(AttributeError, OSError):  # Windows has no nice.
        os.nice(NICENESS)
    from rcnn_runtime.backends.tensorrt.backend import get_cached_engine

    model, precision, index = pickle.loads(bytes.fromhex(request))
    yield {"path": str(get_cached_engine(model, index, precision))}
