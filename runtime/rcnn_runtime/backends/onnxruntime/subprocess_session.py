"""An ONNX Runtime session in a child process, for machines on which loading that library corrupts the heap.

Up to 1.26, on Arm, it sizes two arrays by the number of cores and indexes them by CPU id. So it writes past
their ends where the ids have gaps, as a Jetson Orin's do in the power modes that switch cores off.
"""

import os
import pickle
import platform
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rcnn_runtime.errors import BackendError, RcnnError
from rcnn_runtime.log import log
from rcnn_runtime.system.subprocess_runner import build_python_command

ONLINE_CPUS_FILE = Path("/sys/devices/system/cpu/online")
LAST_AFFECTED_VERSION = (1, 26)
CAUSE = "ONNX Runtime up to 1.26 can corrupt its heap on an Arm CPU whose online cores have gaps in their ids"


@cache
def needs_subprocess() -> bool:
    """Whether this process must not import ONNX Runtime."""
    if platform.machine() != "aarch64" or not ONLINE_CPUS_FILE.exists():
        return False
    has_gaps = not re.fullmatch(r"0(-\d+)?", ONLINE_CPUS_FILE.read_text("ascii").strip())
    versions = [
        tuple(map(int, installed.version.split(".")[:2]))
        for name in ("onnxruntime", "onnxruntime-gpu")
        for installed in distributions(name=name)
    ]
    is_affected = has_gaps and any(version <= LAST_AFFECTED_VERSION for version in versions)
    if is_affected:
        log.info("%s, so it runs in a child process.", CAUSE)
    return is_affected


class SubprocessSession:
    """Forwards method calls to the session that `create_session()` returns in a child process.

    `create_session` must be picklable. The process ends when this object is dropped or its parent dies.
    """

    def __init__(self, create_session: Callable[[], Any]) -> None:
        self._process = subprocess.Popen(
            build_python_command(_serve_session),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which may still finish its frame.
        )
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, _stop_process, self._process)
        self._send_request(create_session)

    def __getattr__(self, method_name: str) -> Callable[..., Any]:
        return lambda *arguments: self._send_request((method_name, arguments))

    def _send_request(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                error, result = pickle.load(self._process.stdout)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError) as failure:
                self._stop()
                raise BackendError(
                    f"its process ended. {CAUSE}: use nvpmodel to choose a power mode with every core"
                ) from failure
            except BaseException:  # After an interrupt, the next request would get this one's reply.
                self._stop()
                raise
        if error:
            raise error
        return result


def _stop_process(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:  # Leaving the block closes the pipes and waits.
        process.kill()


def _serve_session(_argument: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the library prints must not reach the pipe.
    session = None
    reply: tuple[Exception | None, Any]
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                if session is None:
                    session, reply = request(), (None, None)
                else:
                    reply = None, _call_method(session, *request)
            except Exception as error:  # Unpickling one of the library's own would import it.
                reply = error if isinstance(error, RcnnError) else RuntimeError(str(error)), None
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)  # The library's destructors are where the damage shows.


def _call_method(session: Any, method_name: str, arguments: tuple[Any, ...]) -> Any:
    result = getattr(session, method_name)(*arguments)
    return [SimpleNamespace(name=value.name) for value in result] if method_name == "get_inputs" else result
