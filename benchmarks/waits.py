"""The time of each task apart from inference, on small and large inputs, as a Markdown table.

python -m benchmarks.waits [detect frames data eval demo export build]

Commands are timed as whole processes. Inputs are made from ../shared/data beforehand.
"""

import os
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from benchmarks.command import run_rcnn
from benchmarks.data import write_dataset
from benchmarks.detect import ARCH, DATA, VIDEO, WEIGHTS
from rcnn_runtime import Detections, sample
from rcnn_runtime.media.drawing import draw_detections
from rcnn_runtime.pictures import read_image
from rcnn_runtime.streams import VideoWriter, read_video

MODEL = ("--model", sample.MODEL)
SIZES = {"768×576": (768, 576), "4K": (3840, 2160)}
FRAME_COUNT, PHOTO_COUNT = 48, 12
PARTS = ("detect", "frames", "data", "eval", "demo", "export", "build")
LARGE_ARCH = "fasterrcnn_resnet50_fpn"


def get_cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@contextmanager
def time_block(task, title, item_count=0):
    """Time the block and print its table row. With `item_count`, the row has the time per item."""
    start, cpu_start = time.perf_counter(), get_cpu_seconds()
    yield
    figures = time.perf_counter() - start, get_cpu_seconds() - cpu_start
    scale, template = (1000 / item_count, "{:.1f} ms each") if item_count else (1, "{:.2f} s")
    cells = [template.format(scale * seconds) for seconds in figures]
    print("|", " | ".join([task, title, *cells]), "|", flush=True)


def time_command(task, title, *arguments):
    with time_block(f"`rcnn {task}`", title):
        run_rcnn(*arguments, quiet=True)


@cache
def load_frames(size):
    return [cv2.resize(frame, size) for frame, _ in islice(read_video(VIDEO), FRAME_COUNT)]


def encode_clip(path, size):
    with VideoWriter(path) as writer:
        for index, frame in enumerate(load_frames(size)):
            writer.write(frame, index / 30)
    return path


@cache
def get_clip(size):
    return encode_clip(Path(f"{size[0]}.mp4"), size)


@cache
def get_photos():
    """Return the paths of 12-megapixel JPEG files, both landscape and portrait."""
    (directory := Path("photos")).mkdir()
    for path in sorted((DATA / "tiny_coco").rglob("*.jpg"))[:PHOTO_COUNT]:
        small = read_image(path)
        size = (4032, 3024) if small.shape[1] > small.shape[0] else (3024, 4032)
        cv2.imwrite(str(directory / path.name), cv2.resize(small, size, interpolation=cv2.INTER_CUBIC))
    return sorted(directory.iterdir())


@cache
def get_large_checkpoint():
    import torch

    from tests.support.oracle import build_seeded_model

    torch.save(build_seeded_model(LARGE_ARCH).state_dict(), "large.pth")
    return "large.pth"


def time_detect():
    arguments = ("detect", next((DATA / "tiny_coco").rglob("*.jpg")), *MODEL, "--json", "out.jsonl")
    time_command("detect --json", "One photo, first use of the model", *arguments)
    time_command("detect --json", "One photo", *arguments)
    run_rcnn("detect", sample.CLIP, *MODEL, "--max-frames", 2, quiet=True)  # Compiles the throughput mode.
    for title, source in {
        "256 COCO photos of mixed sizes": DATA / "coco128_yolo",
        f"{PHOTO_COUNT} photos of 12 megapixels": get_photos()[0].parent,
        **{f"{FRAME_COUNT} frames of {name} H.264": get_clip(size) for name, size in SIZES.items()},
    }.items():
        time_command("detect --json", title, "detect", source, *MODEL, "--json", "out.jsonl")
        time_command("detect --save", title, "detect", source, *MODEL, "--save", "out")


def time_frames():
    corners = np.random.default_rng(0).random((100, 2), np.float32) * 0.8
    for name, size in SIZES.items():
        path = get_clip(size)
        with time_block("Decoding video to BGR", name, FRAME_COUNT):
            assert sum(1 for _ in read_video(path)) == FRAME_COUNT
        boxes = np.hstack([corners, corners + 0.15]) * np.float32(size * 2)
        crowd = Detections(boxes, corners[:, 0], np.ones(100, np.int64), np.array(["person"] * 100))
        for detections in (crowd[:10], crowd):
            with time_block("Drawing", f"{name}, {len(detections)} boxes", FRAME_COUNT):
                for frame in load_frames(size):
                    draw_detections(frame, detections)
        with time_block("Encoding H.264", name, FRAME_COUNT):
            encode_clip(Path("encoded.mp4"), size)
    paths = get_photos()
    with time_block("Decoding JPEG", "12 megapixels", PHOTO_COUNT):
        for path in paths:
            read_image(path)


def time_data():
    time_command("data", "BCCD: 364 images in Pascal VOC, all decoded", "data", DATA / "bccd")
    write_dataset("coco", Path("many"), 10_000, 10)
    time_command("data --quick", "10,000 images and 100,000 boxes in COCO", "data", "many", "--quick")


def time_eval():
    from rcnn_train.data import open_data
    from rcnn_train.evaluation import evaluate

    time_command("eval", "100 COCO photos", "eval", sample.MODEL, DATA / "tiny_coco", "--split", "all")
    dataset = open_data(DATA / "tiny_coco", warn=False).all
    dataset, generator = dataset.select_images(np.arange(5000) % len(dataset)), np.random.default_rng(0)
    names, ids, detections = np.array(dataset.class_names), np.array(dataset.class_ids), []
    for _ in dataset:
        indices = generator.integers(len(dataset.boxes), size=100)
        scores, labels = np.sort(generator.random(100, np.float32))[::-1], dataset.labels[indices]
        detections.append(Detections(dataset.boxes[indices], scores, ids[labels], names[labels]))
    with time_block("Scoring", "5,000 images with 100 detections each"):
        evaluate(dataset, detections)


def time_demo():
    from rcnn_demo import analysis, models
    from tests.demo.fixtures import DemoProcess

    with models.open_detectors([], []) as detectors:
        settings = models.DetectionSettings(*detectors.values(), 0.5, ())
        (directory := Path("demo").absolute()).mkdir()
        with time_block("`rcnn demo`", "Start, first page and stop"), DemoProcess(directory) as demo:
            demo.http.get("/").raise_for_status()
        for title, paths in {"768×576": [None] * 5, "12 megapixels": get_photos()[:5]}.items():
            with time_block("The demo's Image tab, on the server", title, len(paths)):
                for path in paths:
                    analysis.save_image_results(analysis.analyse_image(path, settings), directory)
        path = get_clip(SIZES["768×576"])
        with time_block("The demo's Video tab, on the server", "768×576 frames", FRAME_COUNT):
            assert sum(1 for _ in analysis.analyse_video(path, settings, directory)) == FRAME_COUNT


def time_export():
    models = ("MobileNetV3 320", WEIGHTS, ARCH), ("ResNet-50", get_large_checkpoint(), LARGE_ARCH)
    for title, weights, arch in models:
        time_command("export", title, "export", weights, "--arch", arch, "--out", f"{arch}.onnx")


def time_build():
    """The large model is the output of `time_export`."""
    for title, model in {"The sample model": sample.MODEL, "ResNet-50": Path(f"{LARGE_ARCH}.onnx")}.items():
        if find_spec("tensorrt_rtx") and model.exists():
            options = ["--target", "sm86", "--out", "out.engine"]
            time_command("build --target sm86", title, "build", model, *options)


def main():
    parts = {name: globals()[f"time_{name}"] for name in PARTS}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no part {min(unknown)}: choose from {', '.join(parts)}")
    print("| Wait | Input | Time | CPU time |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["RCNN_CACHE"] = str(Path(directory, "cache"))
        for name in sys.argv[1:] or parts:
            parts[name]()
        os.chdir(DATA)


if __name__ == "__main__":
    main()
