"""Times a training step on a GPU beside stock torchvision and, with --data, the steps of a whole run.

    python benchmarks/gpu_training.py [--data DATA] [--json PATH]

It runs from a checkout, installed or not, and docs/benchmarks.md has its figures. It fine-tunes a seeded
ResNet-50 FPN with 91 classes on batches of four 1344×800 images with eight boxes each. A step is timed from a
batch in pinned host memory to its losses on the host, with the weights updated, as the median after five
warm-up steps. torchvision has the same autocast, frozen layers, fused AdamW and cuDNN autotuning, in both
memory layouts, but no gradient clipping or EMA. With --data, the report adds the last epoch's images per
second and the time between its steps, which includes any wait for the loader.
"""

import argparse
import copy
import json
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / directory) for directory in ("", "runtime")]

# ruff: noqa: E402
from benchmarks.timing import summarize_peers, time_calls, try_measurement
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import BUILDERS, Model
from rcnn_train.checkpoint import load_faster_rcnn
from rcnn_train.training.batches import Batch
from rcnn_train.training.distributed import open_distributed_context
from rcnn_train.training.matching import GroundTruth
from rcnn_train.training.optimizer_step import OptimizerStep
from rcnn_train.training.options import TrainOptions
from rcnn_train.training.presets import get_fine_tuning_recipe
from rcnn_train.training.runners import tune_cudnn
from rcnn_train.training.session import run_training
from tests.support import oracle

FRAME_SIZE, CLASS_COUNT = Size(1333, 800), 91
BATCH_SIZE, OBJECT_COUNT = 4, 8
WARM_UP_STEPS, MIN_STEPS = 5, 20
TORCHVISION_LAYOUTS = {"autocast": torch.contiguous_format, "channels-last": torch.channels_last}


def make_batch(size, seed, class_count, pin_memory):
    torch.manual_seed(seed)
    frames = torch.from_numpy(np.stack([oracle.make_scene(*size, seed + 4 * n) for n in range(BATCH_SIZE)]))
    corners, sides = (0.45 * torch.rand(2, BATCH_SIZE, OBJECT_COUNT, 2) + 0.05) * torch.tensor(size)
    truths = [
        GroundTruth(boxes, torch.randint(class_count, (OBJECT_COUNT,)) + 1, torch.zeros(0, 4))
        for boxes in torch.cat([corners, corners + sides], 2)
    ]
    return Batch(frames.pin_memory() if pin_memory else frames, truths, [])


def time_steps(run_step, batches, seconds):
    """Wall-clock milliseconds from a batch in host memory to its losses there, with the weights updated."""

    def run_checked_step(batch):
        if not np.isfinite(losses := run_step(batch)).all():
            raise RuntimeError(f"a step's losses are {losses}")

    options = {"warm_up_count": WARM_UP_STEPS, "min_calls": MIN_STEPS, "seconds": seconds}
    return time_calls(run_checked_step, batches, **options)._asdict()


def time_optimizer_step(network, context, batches, seconds):
    optimizer_step = OptimizerStep(
        network, get_fine_tuning_recipe(network.config, on_gpu=True), context, seed=0
    )
    # Step 0 has the lowest learning rate, so the seeded weights keep their full load of proposals.
    result = time_steps(lambda batch: optimizer_step.run_step(batch, 0, 0), batches, seconds)
    if optimizer_step.failed_step_count and context.precision != "fp16":
        raise RuntimeError(
            f"the last {optimizer_step.failed_step_count} steps had gradients that were not finite"
        )
    return result


def time_torchvision(baseline, layout, context, batches, seconds):
    """With the layers frozen that torchvision freezes in a pretrained backbone, as ours are."""
    device = context.device
    model = copy.deepcopy(baseline).to(device, memory_format=layout).train()
    for name, layer in model.backbone.body.named_modules():
        if name in ("conv1", "layer1") or isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-8, fused=True)
    scaler = torch.GradScaler(device.type, enabled=context.precision == "fp16")

    def run_step(batch):
        images = [frame.to(device).permute(2, 0, 1).flip(0) / 255 for frame in batch.frames]
        targets = [
            {"boxes": truth.boxes.to(device), "labels": truth.labels.to(device)} for truth in batch.truths
        ]
        with context.autocast():
            loss = sum(model(images, targets).values())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    with tune_cudnn():
        return time_steps(run_step, batches, seconds)


def measure_training(arch, baseline, weights, device, seconds):
    """One step of fine-tuning, in the mixed precision that `rcnn train` chooses for `device`."""
    network = load_faster_rcnn(Model.find(weights, arch=arch))[0]
    size, class_count = network.config.compute_sizes(FRAME_SIZE).padded, len(network.config.class_names)
    with open_distributed_context(str(device) if device.type == "cuda" else "cpu") as context:
        batches = [make_batch(size, seed, class_count, context.on_gpu) for seed in range(4)]
        ours = time_optimizer_step(network, context, batches, seconds)
        peers = {
            form: try_measurement(partial(time_torchvision, baseline, layout, context, batches, seconds))
            for form, layout in TORCHVISION_LAYOUTS.items()
        }
    return {
        "arch": arch,
        "batch": BATCH_SIZE,
        "frame": str(size),
        "precision": context.precision,
        "ours": ours,
        **summarize_peers(peers),
    }


def measure_run(request, device):
    """Time the last epoch of `train(request)`: inside the steps, and from one step to the next."""
    records, original_step = [], OptimizerStep.run_step

    def timed_step(optimizer_step, batch, step, progress):
        start = time.perf_counter()
        losses = original_step(optimizer_step, batch, step, progress)
        records.append((start, time.perf_counter(), len(batch.frames)))
        return losses

    start = time.perf_counter()
    with TemporaryDirectory() as directory, patch.object(OptimizerStep, "run_step", timed_step):
        run_training(request, Path(directory, "run"), device=str(device))
    total_seconds = time.perf_counter() - start
    starts, ends, image_counts = np.array(records[-len(records) // request.epochs :]).T
    return {
        "steps": len(records),
        "total_seconds": total_seconds,
        "step_ms": 1000 * np.mean(ends - starts),
        "between_steps_ms": 1000 * np.mean(starts[1:] - ends[:-1]),
        "images_per_second": image_counts.sum() / (ends[-1] - starts[0]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, nargs="+", help="also fine-tune on these labelled images")
    parser.add_argument("--epochs", type=int, default=2, help="of that run; the last is timed")
    parser.add_argument("--seconds", type=float, default=3, help="spent on each timing of a step")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and PyTorch sees none.")
    arch, device = BUILDERS[0], torch.device("cuda", 0)
    baseline = oracle.build_seeded_model(arch, CLASS_COUNT)
    with TemporaryDirectory() as directory:
        weights = Path(directory, "seeded.pth")
        torch.save(baseline.state_dict(), weights)
        report = {"device": torch.cuda.get_device_name(device), "torch": torch.__version__}
        report["step"] = measure_training(arch, baseline, weights, device, options.seconds)
        if options.data:
            request = TrainOptions(
                data=options.data, source=str(weights), from_arch=arch, epochs=options.epochs
            )
            report["run"] = measure_run(request, device)
    print(text := json.dumps(report, indent=2))
    if options.json:
        options.json.write_text(text)


if __name__ == "__main__":
    main()
