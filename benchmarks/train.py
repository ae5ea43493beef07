"""`rcnn train` beside stock torchvision on the blood-cell set, from the same ImageNet weights.

    python benchmarks/train.py --json train.json
    python benchmarks/train.py --pictures 12 --epochs 2 --shares 1      # only checks that it all runs

`--shares` are the fractions of the baseline's time that `rcnn train` gets.
The baseline's time is its training loop alone. Ours is the whole command: start-up, validation and plots.
"""

import argparse
import contextlib
import io
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
import torchvision
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models import MobileNet_V3_Large_Weights, mobilenet_v3_large
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.command import run_rcnn
from benchmarks.timing import time_call
from rcnn_runtime import Detector
from rcnn_train.data import open_data

BACKBONE = "mobilenetv3_large_100.ra_in1k"
BATCH_SIZE, LEARNING_RATE = 4, 0.01


def build_torchvision_model(classes):
    """Build torchvision's detector with timm's ImageNet weights, in place of those it would download."""
    source = timm.create_model(BACKBONE, pretrained=True).eval()
    # Both libraries list the same layers in the same order.
    pairs = zip(mobilenet_v3_large().state_dict().items(), source.state_dict().values(), strict=True)
    state = {key: tensor.reshape(template.shape) for (key, template), tensor in pairs}
    with mock.patch.object(MobileNet_V3_Large_Weights, "get_state_dict", return_value=state):
        model = fasterrcnn_mobilenet_v3_large_320_fpn(num_classes=classes + 1)
    with torch.no_grad():
        images = torch.randn(1, 3, 160, 224)
        features = model.backbone.body(images)["1"]
        torch.testing.assert_close(features, source.forward_features(images), atol=1e-3, rtol=1e-3)
    return model


def to_tensor(image):
    return torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1).float() / 255


def load_example(dataset, index, flip):
    sample, image = dataset[index], to_tensor(dataset.read_image(index))
    boxes = torch.tensor(sample.boxes)
    if flip:
        image, boxes[:, [0, 2]] = image.flip(2), sample.size.width - boxes[:, [2, 0]]
    return image, {"boxes": boxes, "labels": torch.tensor(sample.labels) + 1}


def train_baseline(model, dataset, epochs, seed):
    """SGD at 0.01 with one cosine cycle, batches of 4 and flips. Returns the seconds that it took."""
    random = np.random.default_rng(seed)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    steps = epochs * math.ceil(len(dataset) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, cycle_momentum=False)
    model.train()
    start_time = time.perf_counter()
    for epoch in range(epochs):
        order, losses = random.permutation(len(dataset)).tolist(), []
        for start in range(0, len(order), BATCH_SIZE):
            indices = order[start : start + BATCH_SIZE]
            batch = [load_example(dataset, index, random.random() < 0.5) for index in indices]
            loss = sum(model(*map(list, zip(*batch, strict=True))).values())
            if not loss.isfinite():
                sys.exit(f"the baseline diverged in epoch {epoch + 1}: try another --seed")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        seconds = time.perf_counter() - start_time
        print(f"baseline epoch {epoch + 1}: loss {np.mean(losses):.3f}, {seconds:.0f} s", file=sys.stderr)
    return seconds


@torch.inference_mode()
def run_baseline(model, dataset):
    model.eval()
    for index in range(len(dataset)):
        (detections,) = model([to_tensor(dataset.read_image(index))])
        yield detections["boxes"].numpy(), detections["scores"].numpy(), detections["labels"].numpy() - 1


def run_detector(model, backend, dataset):
    with Detector(model, backend=backend, precision="fp32", score=None) as detector:
        for sample in dataset:
            detections = detector(sample.path)
            labels = [dataset.class_names.index(name) for name in detections.class_name]
            yield detections.xyxy, detections.confidence, labels


def compute_coco_ap(dataset, detections):
    """Return pycocotools' AP and AP50 of each image's (boxes, scores, labels)."""

    def make_annotation(image_index, box, label):
        x1, y1, x2, y2 = map(float, box)
        fields = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
        return fields | {"image_id": image_index + 1, "category_id": int(label) + 1}

    annotations = map(make_annotation, dataset.image_indices.tolist(), dataset.boxes, dataset.labels)
    results = [
        make_annotation(image_index, box, label) | {"score": float(confidence)}
        for image_index, image_detections in enumerate(detections)
        for box, confidence, label in zip(*image_detections, strict=True)
    ]
    if not results:
        return {"ap": 0.0, "ap50": 0.0}
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = {
            "info": {},
            "images": [{"id": image_index + 1} for image_index in range(len(dataset))],
            "categories": [{"id": label + 1} for label in range(len(dataset.class_names))],
            "annotations": [
                fields | {"id": annotation_id} for annotation_id, fields in enumerate(annotations, 1)
            ],
        }
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"ap": float(evaluation.stats[0]), "ap50": float(evaluation.stats[1])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data/bccd")
    parser.add_argument("--epochs", type=int, default=10, help="of the baseline")
    parser.add_argument("--seed", type=int, default=0, help="of the baseline")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.25, 1], help="time fractions")
    parser.add_argument("--pictures", type=int, help="the image count for the baseline and for scoring")
    parser.add_argument("--out", type=Path, help="a new directory for the runs; by default temporary")
    parser.add_argument("--json", type=Path, help="by default train.json in --out")
    options = parser.parse_args()

    out = options.out or Path(tempfile.mkdtemp(prefix="rcnn-train-"))
    out.mkdir(parents=True, exist_ok=True)
    data = open_data(options.data)
    train, test = (data.split(name).select_images(slice(options.pictures)) for name in ("train", "test"))
    json_path = options.json or out / "train.json"
    document = {
        "version": 1,
        "torchvision": torchvision.__version__,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "baseline_epochs": options.epochs,
        "train_pictures": len(train),
        "test_pictures": len(test),
        "results": [],
    }

    def record_result(name, seconds, detections, **extra_fields):
        scores = compute_coco_ap(test, detections)
        document["results"].append({"name": name, "seconds": seconds, **scores, **extra_fields})
        json_path.write_text(json.dumps(document, indent=2) + "\n")
        print(f"{name:<40} {seconds:6.0f} s   AP {scores['ap']:.4f}   AP50 {scores['ap50']:.4f}", flush=True)

    torch.manual_seed(options.seed)
    model = build_torchvision_model(len(train.class_names))
    budget = train_baseline(model, train, options.epochs, options.seed)
    record_result("torchvision", budget, run_baseline(model, test))

    for fraction in options.shares:
        name, limit = f"rcnn train, {fraction:g} of its time", fraction * budget
        best = out / f"run-{fraction:g}" / "best.safetensors"
        seconds, _ = time_call(run_rcnn, "train", options.data, "--out", best.parent, "--minutes", limit / 60)
        record_result(name, seconds, run_detector(best, "torch", test), limit=limit)
        exported = best.with_suffix(".onnx")
        run_rcnn("export", best, "--out", exported)
        record_result(f"{name}, as ONNX", seconds, run_detector(exported, "onnxruntime", test))
    print(f"Wrote {json_path}; the runs are in {out}")


if __name__ == "__main__":
    main()
