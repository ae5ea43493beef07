"""The models that `cpu.py` compares. Each runs in its own process, which imports only what it needs.

Each `load_*` function returns a function from a BGR frame to (boxes, scores, labels).
"""

import multiprocessing
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.timing import time_call


def preprocess_frame(frame):
    """Return torchvision's input: (3, H, W) RGB from 0 to 1."""
    return cv2.dnn.blobFromImage(frame, 1 / 255, swapRB=True)[0]


def load_torchvision(path):
    import torch

    model = torch.load(path, weights_only=False)  # Written by this benchmark.
    torch.set_grad_enabled(False)

    def detect_objects(frame):
        (detections,) = model([torch.from_numpy(preprocess_frame(frame))])
        return [detections[key].numpy() for key in ("boxes", "scores", "labels")]

    return detect_objects


def _open_session(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def load_baseline_onnxruntime(path):
    session = _open_session(path)
    return lambda frame: session.run(["boxes", "scores", "labels"], {"picture": preprocess_frame(frame)})


def load_export_onnxruntime(path):
    """Our exported file on plain ONNX Runtime, without `rcnn_runtime`."""
    session = _open_session(path)

    def detect_objects(frame):
        *rows, count = session.run(None, {"frames": frame[None]})
        return [values[0, : count[0]] for values in rows]

    return detect_objects


def load_baseline_openvino(path, precision):
    from rcnn_runtime.backends.openvino.compiler import import_openvino

    options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = import_openvino().Core().compile_model(path, "CPU", options).create_infer_request()

    def detect_objects(frame):
        detections = request.infer([preprocess_frame(frame)], share_inputs=True)
        return [detections[key] for key in ("boxes", "scores", "labels")]

    return detect_objects


def load_detector(path):
    from rcnn_runtime import Detector

    detector = Detector(path, score=None)
    labels = {name: label for label, name in enumerate(detector.class_names, 1)}

    def detect_objects(frame):
        detections = detector(frame)
        return detections.xyxy, detections.confidence, [labels[name] for name in detections.class_name]

    return detect_objects


def _serve_frames(pipe, load_model, arguments):
    detect_objects = load_model(*arguments)
    while (frames := pipe.recv()) is not None:
        pipe.send([time_call(detect_objects, frame) for frame in frames])
    # Not `ru_maxrss`, which starts from the parent's.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    pipe.send(int(status["VmHWM"].split()[0]) * 1024)


class ModelProcess:
    """A process that runs `load_model(*arguments)` on the frames that it is sent."""

    def __init__(self, load_model, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        arguments = (child_pipe, load_model, arguments)
        self._process = context.Process(target=_serve_frames, args=arguments, daemon=True)
        self._process.start()
        child_pipe.close()
        self._seconds = []

    def run_frames(self, frames):
        self._pipe.send(frames)
        seconds, detections = zip(*self._pipe.recv(), strict=True)
        time.sleep(0.2)  # Its threads spin for a while, which would slow the next model.
        return seconds, detections

    def time_frames(self, frames):
        """Time `frames`. If there are several, an untimed run of the first warms the CPU's caches."""
        seconds, _ = self.run_frames(frames[:1] * (len(frames) > 1) + frames)
        self._seconds += seconds[-len(frames) :]

    def stop_process(self):
        """Return the median time of the timed frames, and the peak memory."""
        self._pipe.send(None)
        peak_bytes = self._pipe.recv()
        self._process.join()
        return {"ms": 1000 * float(np.median(self._seconds or np.nan)), "peak_mb": peak_bytes / 1e6}
