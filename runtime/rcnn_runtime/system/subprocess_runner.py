"""Runs a task in a subprocess, which may crash or hang without affecting this process.

A task is a module-level generator function whose arguments and yielded dicts are JSON-serializable. Each
dict is stored at once, so that partial results survive a failure.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rcnn_runtime.errors import RcnnError, get_first_line
from rcnn_runtime.log import log

PartialResults = Iterator[dict[str, Any]]

_MESSAGES_FILE, _OUTPUT_FILE = "reply.jsonl", "output.txt"
_POLL_SECONDS = 0.05


class SubprocessResult(NamedTuple):
    """What a task produced, whether or not it completed."""

    results: dict[str, Any]
    """The dicts that the task yielded, merged in order."""
    failure: str | None
    """A message that says why it did not complete, or None if it did."""
    warnings: list[str]
    """The distinct warnings that it logged."""


def build_python_command(function: Callable[[str], object], argument: str = "") -> list[str]:
    """Return the command of a process that has this one's `sys.path` and calls `function(argument)`."""
    # With `-m`, a user's `onnx.py` in the current directory would be imported in place of the library.
    statement = (
        f"import sys; sys.path[:] = sys.argv[2:]; import {function.__module__} as module; "
        f"module.{function.__name__}(sys.argv[1])"
    )
    return [sys.executable, "-c", statement, argument, *sys.path]


def run_in_subprocess(
    task: Callable[..., PartialResults],
    *arguments: Any,
    timeout: float,
    environment: Mapping[str, str] = {},
    cancelled: threading.Event | None = None,
) -> SubprocessResult:
    """Run `task(*arguments)`. On return or interruption, the subprocess and its children have ended.

    Args:
        timeout: The seconds after which the subprocess is killed.
        environment: Variables to add to its environment.
        cancelled: An event that another thread sets to interrupt this call with `CancelledError`.
    """
    with TemporaryDirectory(prefix="rcnn-", ignore_cleanup_errors=True) as directory_name:
        directory = Path(directory_name)
        (directory / _MESSAGES_FILE).touch()
        request = json.dumps([task.__module__, task.__name__, arguments], default=str)
        with (directory / _OUTPUT_FILE).open("wb") as output:
            process = subprocess.Popen(
                build_python_command(_run_task, directory_name),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                # A killed task cannot remove its own temporary files.
                env={**os.environ, "TMPDIR": directory_name, **environment},
                start_new_session=True,
            )
        assert process.stdin
        try:
            with suppress(OSError):  # It may have died already.
                process.stdin.write(f"{request}\n".encode())
                process.stdin.flush()
            status = _wait_for_exit(process, timeout, cancelled)
        finally:
            _kill_process_tree(process)
            with suppress(OSError):
                process.stdin.close()
        return _read_result(directory, status, timeout)


def _wait_for_exit(
    process: "subprocess.Popen[bytes]", timeout: float, cancelled: threading.Event | None
) -> int | None:
    """Return the exit status, or None after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while (remaining := deadline - time.monotonic()) > 0:
        if cancelled and cancelled.is_set():
            raise CancelledError
        with suppress(subprocess.TimeoutExpired):
            return process.wait(min(remaining, _POLL_SECONDS))
    return process.poll()


def _kill_process_tree(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    elif process.poll() is None:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    with suppress(subprocess.TimeoutExpired):  # A process stuck inside a driver outlives any signal.
        process.wait(5)


def _read_result(directory: Path, status: int | None, timeout: float) -> SubprocessResult:
    messages: dict[str, list[Any]] = {"result": [], "warning": [], "end": []}
    # The text after the last line break is empty, or a line that a crash truncated.
    for line in (directory / _MESSAGES_FILE).read_text("ascii").split("\n")[:-1]:
        kind, content = json.loads(line)
        messages[kind].append(content)
    failure = next(iter(messages["end"]), None)
    if not failure and status is None:
        failure = f"it did not finish in {timeout:g} s, and was stopped"
    elif not failure and (status or not messages["end"]):
        last_lines = (directory / _OUTPUT_FILE).read_text("utf-8", "replace").strip().splitlines()[-1:]
        details = [line.strip()[:300] for line in last_lines]
        failure = ": ".join([f"it {_describe_exit(status or 0)}", *details])
    results = {name: value for partial in messages["result"] for name, value in partial.items()}
    return SubprocessResult(results, failure, list(dict.fromkeys(messages["warning"])))


def _describe_exit(status: int) -> str:
    if status == -9:
        return "was killed, perhaps for lack of memory"
    return f"crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"


def _run_task(directory: str) -> None:
    module, name, arguments = json.loads(sys.stdin.buffer.readline())
    if sys.platform != "win32":
        threading.Thread(target=_exit_with_parent, daemon=True).start()

    def send_message(kind: str, content: object) -> None:
        with Path(directory, _MESSAGES_FILE).open("a", encoding="ascii") as file:
            file.write(json.dumps([kind, content]) + "\n")

    class ForwardingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send_message("warning", record.getMessage())

    log.handlers = [ForwardingHandler(logging.WARNING)]
    try:
        for partial_result in getattr(import_module(module), name)(*arguments):
            send_message("result", partial_result)
    except RcnnError as error:
        send_message("end", " ".join(str(error).splitlines()))
    except Exception as error:
        send_message("end", f"{type(error).__name__}: {get_first_line(error)}")
    else:
        send_message("end", None)


def _exit_with_parent() -> None:
    """Kill this process group when the parent's pipe closes. A terminal's SIGHUP does not reach it."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
