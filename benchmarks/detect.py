"""`rcnn detect` on a whole video beside the same job done with stock torchvision, as whole processes.

python benchmarks/detect.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.timing import time_call

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
VIDEO, WEIGHTS = DATA / "video" / "vtest.avi", DATA / "people_torchvision.pth"
ARCH = "fasterrcnn_mobilenet_v3_large_320_fpn"


def run_torchvision():
    """Decode and detect only: torchvision does no drawing, encoding or JSON output."""
    import cv2
    import torch
    from torchvision.models import get_model

    model = get_model(ARCH, weights_backbone=None, num_classes=2).eval()
    model.load_state_dict(torch.load(WEIGHTS))
    video = cv2.VideoCapture(str(VIDEO))
    with torch.inference_mode():
        while (frame := video.read()[1]) is not None:
            model([torch.from_numpy(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)).permute(2, 0, 1) / 255])


def main():
    with tempfile.TemporaryDirectory() as directory:
        detect = [
            "-m",
            "rcnn_cli",
            "detect",
            VIDEO,
            "--model",
            WEIGHTS,
            "--arch",
            ARCH,
            "--json",
            "out.jsonl",
        ]
        runs = {
            "stock torchvision, no outputs": [Path(__file__).resolve(), "torchvision"],
            "rcnn detect --save --json, first run (exports the model)": [*detect, "--save", "first.mp4"],
            "rcnn detect --save --json": [*detect, "--save", "second.mp4"],
            "rcnn detect --json": detect,
        }
        options = {"cwd": directory, "env": os.environ | {"RCNN_CACHE": directory}, "capture_output": True}
        baseline_seconds = None
        for name, arguments in runs.items():
            seconds, _ = time_call(subprocess.run, [sys.executable, *arguments], check=True, **options)
            baseline_seconds = baseline_seconds or seconds
            print(f"{name}: {seconds:.1f} s, {baseline_seconds / seconds:.2f}x", flush=True)
        print(len(Path(directory, "out.jsonl").read_text().splitlines()), "frames")


if __name__ == "__main__":
    run_torchvision() if sys.argv[1:] == ["torchvision"] else main()
