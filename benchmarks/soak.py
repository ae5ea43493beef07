"""Check `rcnn detect` for resource leaks while its cameras keep failing: python -m benchmarks.soak MODEL

Three cameras (H.264 and H.265 over RTSP, and MJPEG), a dead one and a GStreamer pipeline are recorded in
segments. Every 20 s the RTSP server and the pipeline are killed, and the MJPEG camera stops sending.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil

from tests.runtime.streams.fixtures import MjpegServer, RtspServer, find_free_port, write_clip

CYCLE_SECONDS, FRAME_RATE = 20, 5
PIPELINE = "videotestsrc is-live=true ! video/x-raw,width=160,height=96,framerate=2/1"


def sample_resources(process):
    """Return the medians of five readings, as a reconnection briefly holds a thread and a socket."""
    readings = []
    for _ in range(5):
        memory = process.memory_info().rss / 1e6
        readings.append((memory, process.num_threads(), process.num_fds(), len(process.children())))
        time.sleep(0.2)
    return [median(column) for column in zip(*readings, strict=True)]


def run_soak_test(model, minutes, directory):
    with RtspServer(directory) as rtsp, MjpegServer(FRAME_RATE) as mjpeg:
        for codec in ("libx264", "libx265"):
            clip = write_clip(directory / f"{codec}.mp4", 300, codec=codec, gop=FRAME_RATE)
            rtsp.publish(f"open/{codec}", clip, FRAME_RATE)
        sources = {
            "h264": rtsp.url("open/libx264"),
            "h265": rtsp.url("open/libx265"),
            "mjpeg": mjpeg.url(),
            "pipeline": PIPELINE,
            "dead": f"rtsp://127.0.0.1:{find_free_port()}/",
        }
        command = [sys.executable, "-m", "rcnn_cli", "detect", *map("=".join, sources.items())]
        command += ["--model", model, "--timeout", "2", "--segment", "30"]
        command += ["--save", directory / "recordings", "--json", directory / "out.jsonl"]
        with (directory / "log.txt").open("w") as log:
            process = psutil.Popen(command, stderr=log, stdin=subprocess.DEVNULL)
        samples, start = [], time.monotonic()
        try:
            for cycle in range(1, round(minutes * 60 / CYCLE_SECONDS) + 1):
                time.sleep(max(start + cycle * CYCLE_SECONDS - time.monotonic(), 0))
                if process.poll() is not None:
                    sys.exit((directory / "log.txt").read_text())
                samples.append(sample_resources(process))
                cells = (f"{value:7.1f}" for value in samples[-1])
                print(f"{cycle * CYCLE_SECONDS:4d} s:", *cells, flush=True)
                rtsp.kill()
                mjpeg.frozen.set()
                for child in process.children():
                    child.kill()
                time.sleep(3)
                rtsp.start()
                mjpeg.frozen.clear()
        finally:
            process.terminate()
            status = process.wait()
    return samples, status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print("             MB threads   files children")
        samples, status = run_soak_test(arguments.model, arguments.minutes, directory)
        with (directory / "out.jsonl").open() as lines:
            print("results:", dict(Counter(json.loads(line)["source"] for line in lines)))
        print(f"recordings: {len(list((directory / 'recordings').iterdir()))}, exit status: {status}")
        log_lines = (directory / "log.txt").read_text().splitlines()
        print(*[line for line in log_lines if "reconnections" in line][-5:], sep="\n")
    # The first fifth is warm-up.
    fifth = max(len(samples) // 5, 1)
    early, late = samples[fifth : 2 * fifth], samples[-fifth:]
    is_stable = status == 0
    max_growths = {"MB": 1.05, "threads": 1, "files": 1, "children": 1}
    for column, (label, max_growth) in enumerate(max_growths.items()):
        before, after = (median(row[column] for row in rows) for rows in (early, late))
        is_stable &= after <= before * max_growth
        print(f"{label}: {before:g} in the second fifth, {after:g} in the last")
    sys.exit(0 if is_stable else "resource use grew, or the command failed")


if __name__ == "__main__":
    main()
