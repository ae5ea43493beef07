"""`rcnn detect --json` on a 1080p H.264 file, against decoding alone and the model alone.

python benchmarks/gpu_video.py MODEL [--device cuda] [--frames 3000]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import closing
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av

from rcnn_runtime import Detector, sample
from rcnn_runtime.media import video_reader
from rcnn_runtime.media.conversion import FrameConverter
from rcnn_runtime.models.config import Size

WIDTH, HEIGHT, FRAME_RATE, GOP_LENGTH = 1920, 1080, 30, 60
MEASUREMENT_SECONDS = 1.5
WARM_UP_FRACTION = 0.25
"""Of the command's frames. The steady state is measured on the rest."""


def encode_video(path, frame_count):
    """Encode one closed GOP of the sample clip at 8 Mbit/s with B-frames, and repeat its packets."""
    options = {"preset": "veryfast", "b": "8M", "g": str(GOP_LENGTH)}
    gop_length, time_base = min(GOP_LENGTH, frame_count), Fraction(1, FRAME_RATE)
    with av.open(str(sample.CLIP)) as clip, av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", rate=FRAME_RATE, options=options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.thread_type = WIDTH, HEIGHT, "yuv420p", "AUTO"
        packets = []
        for index, frame in enumerate(islice(cycle(clip.decode(video=0)), gop_length)):
            scaled = frame.reformat(WIDTH, HEIGHT)
            scaled.pts, scaled.time_base, scaled.pict_type = index, time_base, 0
            packets += stream.encode(scaled)
        packets += stream.encode()
        for start in range(0, frame_count, gop_length):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base, copy.is_keyframe = stream, time_base, packet.is_keyframe
                copy.pts, copy.dts = packet.pts + start, packet.dts + start
                output.mux(copy)


def measure_rate(frame_counts):
    """Frames a second of an iterator of frame counts, after its first item, for `MEASUREMENT_SECONDS`."""
    next(frame_counts)
    start, total = time.perf_counter(), 0
    for count in frame_counts:
        total += count
        if time.perf_counter() - start > MEASUREMENT_SECONDS:
            break
    return total / (time.perf_counter() - start)


def measure_decoding(path, *, gpu):
    """Frames a second into host memory without conversion, or None if NVDEC was requested and is not used."""
    with closing(video_reader.decode_frames(path, gpu=gpu)) as frames:
        if gpu and "NVDEC" not in next(frames).decoder:
            return None
        return measure_rate(1 for _ in frames)


def measure_model(detector, path):
    """Frames a second with full batches and a full pipeline, on frames as the stream passes them."""
    backend = detector.backend
    allocate = backend.allocate_host_buffer if backend.takes_yuv_frames else None
    batch = []
    for frame, *_ in islice(video_reader.decode_frames(path), detector.max_batch):
        convert = FrameConverter(frame)
        batch.append(convert.copy_as_yuv(frame, allocate) or convert(frame))

    def run_batches():
        in_flight = deque()
        while True:
            in_flight.append(detector.submit(batch))
            if len(in_flight) == backend.pipeline_depth:
                yield len(in_flight.popleft()())

    backend.expect_frame_size(Size(WIDTH, HEIGHT))
    detector(batch[0])  # A stream runs single frames too, which are tuned separately.
    batches = run_batches()
    measure_rate(batches)  # Tuning and graph capture.
    return measure_rate(batches)


def measure_command(path, model_path, device):
    """The command's frames a second. The JSON goes to a FIFO, so that its lines are timed as they appear."""
    os.mkfifo(fifo := path.with_suffix(".jsonl"))
    command = [sys.executable, "-m", "rcnn_cli", "detect", path, "--model", model_path]
    command += ["--device", device, "--json", fifo]
    # As standard output, the FIFO stays open until the command exits, even if it fails before any line.
    lines = os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb")
    with lines, tempfile.TemporaryFile("w+") as messages:
        with fifo.open("wb") as writer:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=writer, stderr=messages)
        os.set_blocking(lines.fileno(), True)
        times = [time.perf_counter() for _ in lines]
        status, seconds = process.wait(), time.perf_counter() - start
        messages.seek(0)
        log = messages.read()
    if status:
        raise RuntimeError(f"rcnn detect exited with status {status}: {log}")
    steady = times[int(WARM_UP_FRACTION * len(times)) :]
    return {
        "frames": len(times),
        "decoder": re.search(r"decoded by ([^:]+)", log)[1],
        "first_result_seconds": times[0] - start,
        "steady_fps": (len(steady) - 1) / (steady[-1] - steady[0]),
        "overall_fps": len(times) / seconds,
    }


def measure_video(model_path, device, frame_count=3000):
    """Frames a second. `ratio` is the steady rate over the slower of decoding and the model."""
    with tempfile.TemporaryDirectory() as directory:
        encode_video(path := Path(directory, "1080p.mp4"), frame_count)
        with Detector(model_path, device=str(device), mode="throughput") as detector:
            on_gpu, backend = detector.backend.on_gpu, detector.description
            model_fps = measure_model(detector, path)
        cpu_fps = measure_decoding(path, gpu=False)
        nvdec_fps = measure_decoding(path, gpu=True) if on_gpu else None
        command = measure_command(path, model_path, str(device))
    decode_fps = max(cpu_fps, nvdec_fps or 0)
    return command | {
        "backend": backend,
        "cpu_decode_fps": cpu_fps,
        "nvdec_decode_fps": nvdec_fps,
        "decode_fps": decode_fps,
        "model_fps": model_fps,
        "ratio": command["steady_fps"] / min(decode_fps, model_fps),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--frames", type=int, default=3000)
    arguments = parser.parse_args()
    print(json.dumps(measure_video(arguments.model, arguments.device, arguments.frames), indent=2))
