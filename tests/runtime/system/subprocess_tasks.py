"""Tasks for `run_in_subprocess`. They import little, so that each process starts quickly."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rcnn_runtime.errors import ModelError
from rcnn_runtime.log import log


def yield_and_exit(exit_mode):
    yield {"kept": "ü", "replaced": 1}
    yield {"replaced": 2}
    log.info("not forwarded")
    log.warning("warning %d", 1)
    print("first line\nlast line", flush=True)
    if exit_mode == "rcnn_error":
        raise ModelError("two\nlines")
    if exit_mode == "bug":
        raise KeyError("x")
    if exit_mode == "signal":
        os.kill(os.getpid(), 15)
    if isinstance(exit_mode, int):
        os._exit(exit_mode)


def hang_with_child(pid_path):
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(100)"])
    temporary_path = Path(f"{pid_path}.tmp")
    temporary_path.write_text(f"{os.getpid()} {child.pid} {tempfile.mkdtemp()}")
    temporary_path.replace(pid_path)
    yield {"started": True}
    time.sleep(100)


def measure_peak_memory(mebibytes):
    from rcnn_runtime.diagnostics.benchmark.memory import get_peak_rss

    before = get_peak_rss()
    b"x" * (mebibytes << 20)
    yield {"before": before, "after": get_peak_rss()}
