"""Runs `rcnn` commands, one JSON list a line, with limits on memory and CPU time.

Each runs in a fork, so that the imports run once, outside the limits. Prints its status and errors.
"""

import gc
import json
import os
import resource
import sys
from importlib import import_module

import psutil

from rcnn_cli.main import main

MAX_MEMORY_BYTES, MAX_CPU_SECONDS = 200 << 20, 5
MODULES = """av rcnn_cli.console.stream_summary rcnn_runtime.backends.onnxruntime.backend
rcnn_runtime.detector rcnn_runtime.graph.loader rcnn_train.data.report"""


def run_with_limits(arguments):
    read_end, write_end = os.pipe()
    if not (child_pid := os.fork()):
        os.dup2(write_end, 1), os.dup2(write_end, 2)
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
        # Private memory that can be written. The address space would also count libraries that are mapped.
        resource.setrlimit(
            resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MAX_MEMORY_BYTES,) * 2
        )
        sys.argv = ["rcnn", *arguments]
        try:
            main()
        except SystemExit as stop:
            os._exit(stop.code or 0)
    os.close(write_end)
    with os.fdopen(read_end) as file:
        text = file.read()
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), text


if __name__ == "__main__":
    for module in MODULES.split():
        import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    for line in sys.stdin.readlines():
        print(json.dumps(run_with_limits(json.loads(line))), flush=True)
