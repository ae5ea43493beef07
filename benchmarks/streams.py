"""Latency, fairness, recovery and file rate of streams, in about three minutes.

    python -m benchmarks.streams MODEL VIDEO

Needs `mediamtx` on PATH. The exit status says whether every target was met.
"""

import argparse
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import psutil

from benchmarks.command import run_rcnn
from rcnn_runtime import Detector
from rcnn_runtime.streams import read_video
from tests.runtime.streams.fixtures import (
    RtspServer,
    find_free_port,
    read_frame_number,
    wait_until,
    write_clip,
)

FRAME_INTERVAL = 1 / 30


class SlowDetector:
    """A detector that is timed, and run again on the same frames until it is slower than the camera."""

    def __init__(self, detector):
        self._detector, self.seconds = detector, []

    def __getattr__(self, name):
        return getattr(self._detector, name)

    def submit(self, frames):
        start = time.monotonic()
        detections = self._detector(frames)
        while time.monotonic() - start < 1.2 * FRAME_INTERVAL:
            self._detector(frames)
        self.seconds.append(time.monotonic() - start)
        return lambda: detections


def read_results(stream, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield next(stream)


def write_test_clip(path, video, size):
    """Ten seconds of real video under a frame counter, with a key frame every second."""
    scenes = [cv2.resize(frame, (size[0], size[1] // 2)) for frame, _ in islice(read_video(video), 60)]
    return write_clip(path, 300, size=size, gop=30, scene=lambda number: scenes[number % len(scenes)])


def disable_nagle():
    """FFmpeg's publisher leaves Nagle's algorithm on, which holds some frames in the camera for 40 ms.

    Call this before the reader connects, so that only the publisher's socket is changed.
    """
    for connection in psutil.Process().net_connections("tcp4"):
        with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as publisher:
            publisher.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def measure_latency(detector, video, directory, seconds):
    slow_detector = SlowDetector(detector)
    with RtspServer(directory) as server:
        send_times = server.publish("open/a", write_test_clip(directory / "720p.mp4", video, (1280, 720)))
        disable_nagle()
        with Detector.stream(slow_detector, {"720p": server.url("open/a")}) as stream:
            list(islice(stream, 10))
            slow_detector.seconds.clear()
            results = read_results(stream, seconds)
            latencies = [time.monotonic() - send_times[read_frame_number(result.frame)] for result in results]
    latencies, inference = np.array(latencies) * 1000, np.array(slow_detector.seconds) * 1000
    p95, limit = np.percentile(latencies, 95), inference.mean() + 2000 * FRAME_INTERVAL
    return p95 < limit, (
        f"latency: p95 {p95:.0f} ms over {len(latencies)} results, limit {limit:.0f} ms (inference: mean "
        f"{inference.mean():.0f} ms, p95 {np.percentile(inference, 95):.0f} ms; "
        f"latency less each result's own inference: p95 {np.percentile(latencies - inference, 95):.0f} ms)"
    )


def measure_fairness(detector, video, directory, seconds):
    with RtspServer(directory) as server:
        clip, names = write_test_clip(directory / "360p.mp4", video, (640, 360)), "abcdefg"
        for name in names:
            server.publish(f"open/{name}", clip)
        sources = {name: server.url(f"open/{name}") for name in names}
        with detector.stream(sources | {"dead": f"rtsp://127.0.0.1:{find_free_port()}/"}) as stream:
            wait_until(lambda: next(stream) and all(stream.statistics[name].frames for name in names))
            result_counts = Counter(result.source for result in read_results(stream, seconds))
    low, high = (extreme(result_counts[name] for name in names) / seconds for extreme in (min, max))
    return high <= 1.2 * low, f"fairness: {low:.2f} to {high:.2f} results a second, limit 20% apart"


def measure_recovery(detector, video, directory, _seconds):
    delays = []
    with RtspServer(directory) as server:
        server.publish("open/a", write_test_clip(directory / "360p.mp4", video, (640, 360)))
        with detector.stream({"camera": server.url("open/a")}) as stream:
            next(stream)
            for outage in (0.5, 2, 4, 7):
                server.kill()
                time.sleep(outage)
                restarted = time.time()
                server.start()
                next(result for result in stream if result.timestamp > restarted)
                delays.append(time.time() - restarted)
    return max(delays) < 5, f"recovery: {', '.join(f'{delay:.1f}' for delay in delays)} s, limit 5 s"


def measure_file_rate(detector, video, directory, seconds, model):
    """Alternate the two five times, because a shared machine's speed drifts by more than the margin."""
    rounds = [measure_file_round(detector, video, directory, seconds / 4, model) for _ in range(5)]
    ratios = [command_fps / loop_fps for command_fps, loop_fps in rounds]
    rates = ", ".join(f"{command_fps:.1f} against {loop_fps:.1f}" for command_fps, loop_fps in rounds)
    return np.median(ratios) >= 0.85, f"file: median {np.median(ratios):.0%}, limit 85% (fps: {rates})"


def measure_file_round(detector, video, directory, seconds, model):
    """Return the frame rates of the command, and of a plain loop that decodes a frame and detects in it."""
    frames, start = 0, time.monotonic()
    for frame, _ in read_video(video):
        detector(frame)
        frames += 1
        if time.monotonic() - start > seconds:
            break
    loop_fps = frames / (time.monotonic() - start)
    options = ["--model", model, "--max-frames", frames, "--json", directory / "out.jsonl"]
    log = run_rcnn("detect", video, *options, quiet=True)
    return float(re.findall(r"([\d.]+) fps", log)[-1]), loop_fps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement")
    parser.add_argument("--only", choices=["age", "fairness", "recovery", "file_rate"])
    arguments, missed = parser.parse_args(), 0
    with Detector(arguments.model) as detector, tempfile.TemporaryDirectory() as directory:
        detector(next(read_video(arguments.video))[0])
        measurements = {"age": measure_latency, "fairness": measure_fairness, "recovery": measure_recovery}
        measurements["file_rate"] = partial(measure_file_rate, model=arguments.model)
        for name, measure in measurements.items():
            if arguments.only in (None, name):
                is_met, figures = measure(detector, arguments.video, Path(directory), arguments.seconds)
                print("met   " if is_met else "MISSED", figures, flush=True)
                missed += not is_met
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
