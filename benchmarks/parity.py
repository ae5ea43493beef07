"""Parity of exported files with torchvision, on more images than the tests have time for.

python benchmarks/parity.py [--photos N] [--backend B]
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from rcnn_export.onnx_export.export import export_checkpoint
from rcnn_runtime import Detector
from rcnn_runtime.models.source import BUILDERS, Model
from rcnn_runtime.verification.parity import compare_detections
from tests.conftest import DATA, PEOPLE_ARCH
from tests.support import oracle


def read_frames():
    capture = cv2.VideoCapture(str(DATA / "video" / "vtest.avi"))
    while (frame := capture.read()[1]) is not None:
        yield frame


def compare_exports(name, torchvision_model, arch, frame_sets, directory, backend):
    """Print each set's match rate, for the whole file and for the split one; return whether all pass."""
    torch.save(torchvision_model.state_dict(), directory / "weights.pth")
    model = Model.find(directory / "weights.pth", arch=arch)
    export_checkpoint(model, directory / "whole.onnx")
    export_checkpoint(model, directory / "split", split=True)
    parts = Model.find(directory / "split").list_files()
    results = []
    options = {"backend": backend, "score": None, "device": "cpu", "precision": "fp32"}
    with Detector(directory / "whole.onnx", **options) as detector:
        for title, frames in frame_sets.items():
            expected = oracle.run_torchvision(torchvision_model, frames)
            whole = compare_detections(expected, detector(frames))
            split = compare_detections(expected, oracle.run_parts(parts, frames))
            print(f"{name}, {len(frames)} {title}: whole {whole}; split {split}", flush=True)
            results += [whole, split]
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=8, help="for each seeded architecture")
    parser.add_argument("--backend", default="auto", help="for the whole file")
    options = parser.parse_args()
    photos = [cv2.imread(str(path)) for path in sorted(DATA.glob("*coco*/**/*.jpg"))]
    photos.sort(key=lambda photo: photo.shape[1] / photo.shape[0])
    frames = list(read_frames())
    sampled_sets = {
        "photos": [photos[index] for index in np.linspace(0, len(photos) - 1, options.photos).astype(int)],
        "video frames": frames[::400],
    }
    full_sets = {"video frames": frames, "photos": photos}
    with tempfile.TemporaryDirectory() as directory:
        compare = partial(compare_exports, directory=Path(directory), backend=options.backend)
        results = [compare("people checkpoint", oracle.load_people_model(DATA), PEOPLE_ARCH, full_sets)]
        results += [compare(name, oracle.build_seeded_model(name), name, sampled_sets) for name in BUILDERS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
