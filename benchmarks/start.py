"""How long the command takes to start: `python benchmarks/start.py`. Exits with 1 if a target is missed."""

import subprocess
import sys
import time
from pathlib import Path

RCNN = Path(sys.executable).with_name("rcnn")
TARGET_SECONDS = {"--help": 0.3, "detect --json - --max-frames 1": 2.0}
RUN_COUNT = 5


def time_first_line(arguments):
    start = time.perf_counter()
    with subprocess.Popen([RCNN, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"rcnn {' '.join(arguments)} failed")
    return seconds


def main():
    missed = False
    for command, target in TARGET_SECONDS.items():
        first, *later = (time_first_line(command.split()) for _ in range(1 + RUN_COUNT))
        median = sorted(later)[RUN_COUNT // 2]
        missed |= median > target
        print(f"rcnn {command}: {first:.2f} s at first, then a median of {median:.2f} s (target {target} s)")
    return missed


if __name__ == "__main__":
    sys.exit(main())
