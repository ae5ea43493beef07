"""Runs the `rcnn` command in a new process."""

import subprocess
import sys


def run_rcnn(*arguments, quiet=False):
    """Run `rcnn` with `arguments`, and exit if it fails.

    Its output goes to standard error. With `quiet`, it is captured instead, and its log is returned.
    """
    command = [sys.executable, "-m", "rcnn_cli", *map(str, arguments)]
    output_options = {"capture_output": True} if quiet else {"stdout": sys.stderr}
    process = subprocess.run(command, text=True, check=False, **output_options)
    if process.returncode:
        sys.exit(process.stderr or process.returncode)
    return process.stderr
