"""Trains the models of `cpu.py`. All are architectures that torchvision also runs.

python benchmarks/trained.py DIRECTORY [NAME ...]
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import timm
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import public_data
from benchmarks.command import run_rcnn
from rcnn_runtime.models.source import Model
from rcnn_train.checkpoint import load_faster_rcnn
from rcnn_train.checkpoint.importers import torchvision
from tests.conftest import DATA, PEOPLE_ARCH
from tests.support import oracle

RESNET_SIZE = {"min_size": 320, "max_size": 640}


class Task(NamedTuple):
    """A model to train. One with `imagenet_weights`, a name in timm, starts from those at `RESNET_SIZE`."""

    data: str
    epochs: int
    architecture: str = PEOPLE_ARCH
    imagenet_weights: str | None = None

    @property
    def settings(self):
        return RESNET_SIZE if self.imagenet_weights else {}


TASKS = {
    "cells": Task("bccd", 6),
    "raccoons": Task("raccoons", 8),
    "cards": Task("cards", 8),
    "cells_resnet18": Task("bccd", 2, "resnet18", "resnet18.tv_in1k"),
    "cells_resnet50": Task("bccd", 2, "fasterrcnn_resnet50_fpn", "resnet50.a1_in1k"),
}


def get_data(directory, name):
    """Return the path of the data set of the task `name`."""
    data = TASKS[name].data
    return public_data.get_dataset(directory, data) if data in public_data.REPOSITORIES else DATA / data


def get_checkpoint(directory, name):
    """Return the path of the model `name`, which is trained on first use."""
    task, best = TASKS[name], directory / name / "best.safetensors"
    if (directory / name / "evaluation.json").exists():
        return best
    directory.mkdir(parents=True, exist_ok=True)
    options = ["--from", DATA / "people_torchvision.pth", "--from-arch", PEOPLE_ARCH]
    if task.imagenet_weights:
        torch.manual_seed(0)
        model = oracle.build_torchvision_model(task.architecture, **RESNET_SIZE)
        imagenet = timm.create_model(task.imagenet_weights, pretrained=True, num_classes=0)
        model.backbone.body.load_state_dict(imagenet.state_dict())
        torch.save(model.state_dict(), directory / "imagenet.pth")
        (directory / "size.json").write_text(json.dumps(RESNET_SIZE))
        options = ["--from", directory / "imagenet.pth", "--config", directory / "size.json"]
    options += ["--epochs", task.epochs, "--batch", 2, "--lr", 3e-4]
    run_rcnn("train", get_data(directory, name), "--out", best.parent, "--resume", *options)
    return best


@torch.no_grad()
def convert_to_torchvision(path, name):
    """Return torchvision's detector with the weights and thresholds of the checkpoint at `path`."""
    network, metadata = load_faster_rcnn(Model.find(path))
    limits = {key: value for key, value in metadata.config if key.startswith(("rpn_p", "box_"))}
    task, class_count = TASKS[name], len(metadata.config.class_names) + 1
    model = oracle.build_torchvision_model(task.architecture, class_count, **task.settings | limits)
    state = network.state_dict()
    # The converted dict shares its tensors with `model`, except the RPN's two predictors, which it joins.
    for key, tensor in torchvision.convert_state_dict(model.state_dict()).items():
        tensor.copy_(state[key])
    head = model.rpn.head
    for kind in ("weight", "bias"):
        logits, deltas = state[f"rpn.predict.{kind}"].tensor_split([head.cls_logits.out_channels])
        getattr(head.cls_logits, kind).copy_(logits)
        getattr(head.bbox_pred, kind).copy_(deltas)
    return model


if __name__ == "__main__":
    for name in sys.argv[2:] or TASKS:
        print(get_checkpoint(Path(sys.argv[1]), name))
