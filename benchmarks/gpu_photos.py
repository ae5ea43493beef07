"""Times a directory of photos of mixed sizes in a new process, beside stock torchvision. gpu.py runs it."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

PHOTO_COUNT, LONGER_SIDE, DECODER_THREADS = 300, 640, 4


def write_photos(directory):
    """JPEG files whose aspect ratios are spread evenly from 1 to 2; every fourth is a portrait."""
    import cv2
    import numpy as np

    from tests.support.scenes import make_scene

    for index, ratio in enumerate(np.random.default_rng(0).uniform(1, 2, PHOTO_COUNT)):
        size = (LONGER_SIDE, round(LONGER_SIDE / ratio))[:: 1 if index % 4 else -1]
        cv2.imwrite(str(directory / f"{index:04}.jpg"), make_scene(*size, index))


def prepare_ours(directory, model, arch, device):
    import torch  # noqa: F401

    from rcnn_runtime import Detector

    def detect_photos():
        options = {"arch": arch} if model.endswith(".pth") else {}
        with Detector(model, backend="torch", device=device, score=None, **options) as detector:
            return sum(1 for _ in detector.stream(directory))

    return detect_photos


def prepare_torchvision(directory, model, arch, device):
    """With autocast, without timing cuDNN's algorithms for each new shape, and decoding in threads."""
    import torch
    from torchvision.io import decode_image
    from torchvision.models import detection

    def detect_photos():
        with torch.device("meta"):
            network = getattr(detection, arch)(weights_backbone=None).eval()
        network.load_state_dict(torch.load(model, device), assign=True)
        generator = network.rpn.anchor_generator
        shapes = zip(generator.sizes, generator.aspect_ratios, strict=True)
        generator.cell_anchors = [generator.generate_anchors(*shape) for shape in shapes]
        with ThreadPoolExecutor(DECODER_THREADS) as pool, torch.inference_mode(), torch.autocast("cuda"):
            images = pool.map(decode_image, sorted(Path(directory).iterdir()))
            results = (network([image.to(device) / 255])[0] for image in images)
            return len([{name: value.cpu() for name, value in result.items()} for result in results])

    return detect_photos


def time_process(side, cache, *arguments):
    """Seconds from the process's start to its last result, and from the end of its imports."""
    environment = os.environ | {"RCNN_CACHE": str(cache), "CUDA_CACHE_PATH": str(cache / "driver")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command, start = [sys.executable, __file__, side, *map(str, arguments)], time.time()
    imported, finished = json.loads(subprocess.check_output(command, env=environment))
    return {"seconds": finished - start, "seconds_after_imports": finished - imported}


def measure_photos(arch, weights, onnx_path, device):
    with TemporaryDirectory() as temporary_directory:
        photos, cache = Path(temporary_directory, "photos"), Path(temporary_directory, "cache")
        photos.mkdir()
        write_photos(photos)
        return {
            "torchvision": time_process("torchvision", cache, photos, weights, arch, device),
            "ours, empty cache": time_process("ours", cache, photos, onnx_path, arch, device),
            "ours, kernels cached": time_process("ours", cache, photos, onnx_path, arch, device),
        }


if __name__ == "__main__":
    detect_photos = {"ours": prepare_ours, "torchvision": prepare_torchvision}[sys.argv[1]](*sys.argv[2:])
    import_end = time.time()
    assert detect_photos() == len(os.listdir(sys.argv[2]))  # noqa: PTH208
    print(json.dumps([import_end, time.time()]))
