"""Whole runs on a GPU: augmented batches on two canvases, from loader threads."""

import csv
import math
import os
import signal

import pytest
import torch

from rcnn_cli.console.deferred_signals import defer_stop_signals
from rcnn_runtime.errors import RcnnError
from rcnn_train import checkpoint
from rcnn_train.training import plots
from rcnn_train.training.options import TrainOptions
from rcnn_train.training.schedule import Schedule
from rcnn_train.training.session import run_training
from tests.train.training.gpu.inputs import make_network
from tests.train.training.shapes import SMALL_INPUT, write_shapes

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("error:.*fork")
@pytest.mark.parametrize(
    ("schedule", "precision", "epochs"),
    [("joint", "bf16", 15), ("joint", "fp16", 15), ("alternating", "bf16", 10), ("exact", "fp32", 10)],
)
def test_a_run_stops_resumes_and_learns(schedule, precision, epochs, tmp_path, monkeypatch):
    for name in ("history", "precision_recall", "confusion", "predictions"):
        monkeypatch.setattr(plots, f"plot_{name}", lambda *_: None)
    model_path = tmp_path / "initial.safetensors"
    checkpoint.save_checkpoint(
        make_network(**SMALL_INPUT, pyramid_norm=True, head_fcs=[64], rpn_post_nms_top_n_test=50), model_path
    )
    options = TrainOptions(
        data=[write_shapes(tmp_path / "train", 48)],
        val=write_shapes(tmp_path / "val", 4, seed=1),
        source=str(model_path),
        schedule=schedule,
        epochs=epochs,
        lr=4e-3,
        config={"recipe": {"frozen_norms": False, "rois": {"samples": 32}}},
    )
    advance = Schedule.advance_step

    def advance_and_stop(self, image_count):
        advance(self, image_count)
        if (self.stage, self.step) == (0, 20):
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Schedule, "advance_step", advance_and_stop)
    with pytest.raises(RcnnError, match="stopped at step 20"):
        run_training(
            options, tmp_path / "run", device="cuda", precision=precision, stop_context=defer_stop_signals()
        )
    scores = run_training(options, tmp_path / "run", resume=True, device="cuda")
    with (tmp_path / "run/metrics.csv").open() as file:
        losses = [float(row["class_loss"]) for row in csv.DictReader(file)]
    assert all(map(math.isfinite, losses)) and scores.ap50 > 0.6
    assert torch.backends.cudnn.benchmark is False
