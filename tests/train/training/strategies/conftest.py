import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from rcnn_cli.console.deferred_signals import defer_stop_signals
from rcnn_runtime.errors import RcnnError
from rcnn_train import checkpoint
from rcnn_train.training import plots
from rcnn_train.training.options import TrainOptions
from rcnn_train.training.schedule import Schedule
from rcnn_train.training.session import run_training
from tests.train.model.small_networks import make_network
from tests.train.training.shapes import write_shapes


@pytest.fixture(scope="session")
def dataset_paths(tmp_path_factory):
    """Directories to train and to validate on."""
    root = tmp_path_factory.mktemp("family")
    return write_shapes(root / "train", 8), write_shapes(root / "val", 3, seed=1)


@pytest.fixture
def train_small(tmp_path, dataset_paths, monkeypatch):
    """Train a small, seeded network of an architecture into `tmp_path / out`, without the plots."""
    for name in ("history", "precision_recall", "confusion", "predictions"):
        monkeypatch.setattr(plots, f"plot_{name}", lambda *_: None)

    def run_small(architecture_name, out="run", resume=False, model=None, **fields):
        source = tmp_path / f"{architecture_name}.safetensors"
        if not source.exists():
            checkpoint.save_checkpoint(make_network(architecture_name, **model or {}), source)
        recipe = {"rois": {"samples": 8}, "candidates": 50, "proposals": 20}
        usual = {"source": str(source), "epochs": 1, "batch": 4, "config": {"recipe": recipe}}
        options = TrainOptions(data=[dataset_paths[0]], val=dataset_paths[1], **usual | fields)
        return run_training(
            options,
            tmp_path / out,
            resume=resume,
            device="cpu",
            precision="fp32",
            stop_context=defer_stop_signals(),
        )

    return run_small


@pytest.fixture
def check_resumes(train_small, tmp_path, monkeypatch):
    """Stop a run at each (stage, step), and compare its weights with those of one that was not stopped."""

    def check_resuming(architecture_name, stops, **fields):
        train_small(architecture_name, "whole", **fields)
        advance = Schedule.advance_step

        def advance_and_stop(self, dataset_paths):
            advance(self, dataset_paths)
            if (self.stage, self.step) in stops:
                os.kill(os.getpid(), signal.SIGTERM)

        monkeypatch.setattr(Schedule, "advance_step", advance_and_stop)
        for _ in stops:
            with pytest.raises(RcnnError, match="--resume continues"):
                train_small(architecture_name, resume=True, **fields)
        train_small(architecture_name, resume=True, **fields)
        whole, resumed = (load_file(tmp_path / name / "last.safetensors") for name in ("whole", "run"))
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)

    return check_resuming
