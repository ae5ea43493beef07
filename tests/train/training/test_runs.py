"""Whole runs. Those that need no process of their own fine-tune the tiny model in this one."""

import csv
import itertools
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file

from rcnn_cli.console.deferred_signals import defer_stop_signals
from rcnn_edge import train_model
from rcnn_export.engine.build_job import build_engine_file
from rcnn_export.onnx_export.export import export_checkpoint
from rcnn_runtime import Detector
from rcnn_runtime.backends.tensorrt.engine_file import EngineFile
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_train.checkpoint import load_network
from rcnn_train.data import open_data
from rcnn_train.data.image_record import find_recorded_images
from rcnn_train.evaluation import evaluate_detector
from rcnn_train.training import plots, session, validation
from rcnn_train.training.datasets import open_datasets, reopen_datasets
from rcnn_train.training.distributed import DistributedContext
from rcnn_train.training.optimizer_step import OptimizerStep
from rcnn_train.training.options import TrainOptions
from rcnn_train.training.run_directory import RunDirectory
from rcnn_train.training.session import run_training
from rcnn_train.training.validation import Validator
from tests.train.training.command import run_train_command
from tests.train.training.shapes import CLASSES, write_shapes


@pytest.fixture
def fine_tune(tmp_path, tiny_checkpoint, monkeypatch):
    """Train on `tmp_path / "data"` into `tmp_path / out`, without the plots, which take longer."""
    for name in ("history", "precision_recall", "confusion", "predictions"):
        monkeypatch.setattr(plots, f"plot_{name}", lambda *_: None)
    root = write_shapes(tmp_path / "data", 15)

    def run_fine_tuning(out="run", resume=False, precision="auto", **fields):
        fields = {"data": [root], "source": str(tiny_checkpoint), "epochs": 1} | fields
        return run_training(
            TrainOptions(**fields),
            tmp_path / out,
            resume=resume,
            device="cpu",
            precision=precision,
            stop_context=defer_stop_signals(),
        )

    return run_fine_tuning


def call_before_step(monkeypatch, number, action):
    original = OptimizerStep.run_step

    def run_step(self, batch, step, progress):
        if step == number:
            action()
        return original(self, batch, step, progress)

    monkeypatch.setattr(OptimizerStep, "run_step", run_step)


def read_metrics(out):
    with (out / "metrics.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]


def assert_same_results(first, second):
    for name in ("best.safetensors", "last.safetensors"):
        torch.testing.assert_close(load_file(first / name), load_file(second / name), atol=0, rtol=0)
    assert read_metrics(first) == read_metrics(second)


def test_a_run_learns_and_reports(trained):
    out, done = trained
    report = json.loads((out / "evaluation.json").read_text())
    assert report["ap50"] > 0.9 and report["ap"] > 0.4
    assert [row["epoch"] for row in read_metrics(out)] == [1, 2, 3, 4, 5]
    assert done.stderr.count(", AP50 ") == 5
    for name in ("losses.png", "precision_recall.png", "confusion.png", "predictions.jpg"):
        assert len(Image.open(out / name).convert("L").getcolors()) > 50
    assert ["rcnn", "export", str(out / "best.safetensors")] == shlex.split(done.stdout.splitlines()[-1])[2:5]
    assert not (out / "resume.state").exists()
    assert len(json.loads((out / "report/predictions.json").read_text())) == report["detections"]
    assert f'"ap":{report["ap"]},' in (out / "report/index.html").read_text()


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    export_checkpoint(Model.find(trained[0] / "best.safetensors"), path)
    return path


def test_export_keeps_the_ap_and_the_users_ids(trained, exported, arguments):
    val = open_data(arguments[2]).all
    with Detector(exported, backend="onnxruntime", device="cpu", score=None) as detector:
        ap = evaluate_detector(detector, val).ap
        actual = detector(val.get_path(0))
    assert ap == pytest.approx(json.loads((trained[0] / "evaluation.json").read_text())["ap"], abs=0.001)
    assert dict(zip(actual.class_name.tolist(), actual.class_id.tolist(), strict=True)) == CLASSES


def test_a_trained_model_builds_as_an_engine(exported, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    build_engine_file(Model.find(exported), tmp_path / "model.engine", size=Size(128, 96), target="sm86")
    config = EngineFile.read(tmp_path / "model.engine").metadata.config
    assert dict(zip(config.class_names, config.class_ids, strict=True)) == CLASSES


def test_a_killed_run_resumes_to_the_same_weights(trained, arguments, one_thread, tmp_path):
    out = tmp_path / "run"
    command = [sys.executable, "-m", "rcnn_cli", "train", *arguments, "--out", out]
    with subprocess.Popen(command, env=one_thread, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Epoch 3") for line in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (out / "last.safetensors").exists()
    (out / ".0123.partial.state").write_text("what a kill leaves")
    done = run_train_command(arguments[0], "--out", out, "--resume", "--device", "cpu")
    assert done.exit_code == 0 and "Resuming after step" in done.stderr and "Epoch 1 " not in done.stderr
    assert_same_results(out, trained[0])
    assert not list(out.glob("*partial*"))


INSTRUMENTED_SCRIPT = """
import os, sys, torch
from rcnn_cli.main import main
from rcnn_train.training.trainer import Trainer

def finish_run(self, original=Trainer.finish_run):
    indices = [self.batches.get_image_indices(step).tolist() for step in range(self.batches.steps_per_epoch)]
    weights = {name: p.detach() for name, p in self.step_runner.model.named_parameters()}
    torch.save((sum(indices, []), weights), f"rank{os.environ['RANK']}.pt")
    return original(self)

Trainer.finish_run = finish_run
main()
"""


def test_two_processes_split_the_images_and_average_the_gradients(tmp_path, tiny_checkpoint, one_thread):
    (tmp_path / "instrumented.py").write_text(INSTRUMENTED_SCRIPT)
    root, val = write_shapes(tmp_path / "data", 16), write_shapes(tmp_path / "val", 5, seed=1)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    options = ["--val", val, "--out", "run", "--from", tiny_checkpoint, "--epochs", "2", "--device", "cpu"]
    command = [*launch, "--nproc-per-node", "2", "instrumented.py", "train", root, *options]
    done = subprocess.run(command, cwd=tmp_path, env=one_thread, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (first, weights), (second, others) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert sorted(first + second) == list(range(16))
    torch.testing.assert_close(weights, others, atol=0, rtol=0)
    assert not weights["rpn.predict.weight"].equal(load_file(tiny_checkpoint)["rpn.predict.weight"])
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [2, 4]
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["images"] == 5
    assert done.stdout.count("Wrote") == done.stderr.count("Epoch 2") == 1
    assert "UserWarning" not in done.stderr


def test_a_stop_within_an_epoch_resumes_exactly_and_only_as_it_began(fine_tune, tmp_path, monkeypatch):
    fine_tune("whole", epochs=2)
    call_before_step(monkeypatch, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(RcnnError, match=r"stopped at step 4.*--resume"):
        fine_tune(epochs=2)
    with pytest.raises(RcnnError, match="add --resume"):
        fine_tune(epochs=2)
    with pytest.raises(RcnnError, match="began with --epochs 2"):
        fine_tune(resume=True, epochs=3)
    with pytest.raises(RcnnError, match="data has changed"):
        fine_tune(resume=True, epochs=2, data=[write_shapes(tmp_path / "other", 15, seed=1)])
    with FileLock(tmp_path / "run/.lock"), pytest.raises(RcnnError, match="another process"):
        fine_tune(resume=True, epochs=2)
    fine_tune(resume=True, epochs=None, data=[(tmp_path / "data").rename(tmp_path / "moved")])
    assert_same_results(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_saves_its_state_on_a_signal(signal_number, tiny_checkpoint, tmp_path, monkeypatch):
    handler, root = signal.getsignal(signal_number), write_shapes(tmp_path / "data", 15)
    call_before_step(monkeypatch, 1, lambda: signal.raise_signal(signal_number))
    with pytest.raises(RcnnError, match="stopped at step 2"):
        run_train_command(root, "--out", tmp_path / "run", "--from", tiny_checkpoint, "--device", "cpu")
    assert RunDirectory(tmp_path / "run").load_state()["schedule"]["step"] == 2
    assert signal.getsignal(signal_number) is handler


def test_a_second_sigint_interrupts_the_step():
    with defer_stop_signals() as should_stop:
        assert not should_stop()
        signal.raise_signal(signal.SIGINT)
        assert should_stop()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("fine_tune")
def test_a_keyboard_interrupt_in_python_leaves_a_resumable_run(
    tiny_checkpoint, tmp_path, monkeypatch, capsys
):
    """The interrupt arrives in the middle of the second epoch's second step, after the weights' update."""
    train = partial(train_model, tmp_path / "data", from_model=tiny_checkpoint, epochs=2, device="cpu")
    train(tmp_path / "whole")
    handlers, update_ema = list(map(signal.getsignal, signal.valid_signals())), OptimizerStep._update_ema
    steps = itertools.count()

    def interrupt_step(*arguments):
        assert list(map(signal.getsignal, signal.valid_signals())) == handlers
        if next(steps) == 4:
            raise KeyboardInterrupt
        update_ema(*arguments)

    monkeypatch.setattr(OptimizerStep, "_update_ema", interrupt_step)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run")
    train(tmp_path / "run", resume=True)
    assert_same_results(tmp_path / "run", tmp_path / "whole")
    assert capsys.readouterr().out == ""


def test_nothing_is_overwritten(trained, fine_tune, tmp_path):
    out = trained[0]
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(RcnnError, match="already holds a run"):
        fine_tune(out)
    assert fine_tune(out, resume=True).ap == json.loads(before[out / "evaluation.json"])["ap"]
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    for existing_path in ("data", "data/labels.json"):
        with pytest.raises(RcnnError, match="holds no run"):
            fine_tune(existing_path, resume=True)


@pytest.mark.parametrize(("aps", "epoch"), [([0.5, 0.4, 0.3, 0.6], 1), ([0.5, 0.4, 0.7, 0.6], 2)])
def test_the_best_epoch_must_also_beat_the_last_on_all_the_images(
    aps, epoch, fine_tune, tmp_path, monkeypatch
):
    original, scripted = Validator.evaluate_network, iter(aps)

    def evaluate_network(*arguments):
        outcome = original(*arguments)
        vars(outcome.scores)["ap"] = next(scripted)
        return outcome

    monkeypatch.setattr(Validator, "evaluate_network", evaluate_network)
    assert fine_tune(epochs=2).ap == max(aps)
    best, last = (load_file(tmp_path / f"run/{name}.safetensors") for name in ("best", "last"))
    assert best["head.logits.bias"].equal(last["head.logits.bias"]) == (epoch == 2)
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["epoch"] == epoch


def test_minutes_end_a_run_whose_epochs_would_not(fine_tune, tmp_path, monkeypatch, logged):
    real, late = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(late))
    call_before_step(monkeypatch, 4, lambda: late.append(3600))
    fine_tune(epochs=1000, minutes=60)
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [3, 5]
    assert any("after only 5 step" in line for line in logged)


def test_the_time_limit_is_met_when_validation_is_slow(fine_tune, tmp_path, monkeypatch):
    clock, real, detect, step = [], time.monotonic, validation.detect_objects, OptimizerStep.run_step
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(clock))
    monkeypatch.setattr(
        validation, "detect_objects", lambda *arguments: clock.append(5) or detect(*arguments)
    )
    monkeypatch.setattr(OptimizerStep, "run_step", lambda *arguments: clock.append(40) or step(*arguments))
    fine_tune(val=write_shapes(tmp_path / "val", 32, seed=1), epochs=None, minutes=2.4)
    assert 120 < sum(clock) <= 144


def test_failed_steps_stay_out_of_the_losses(fine_tune, tmp_path, monkeypatch):
    original = OptimizerStep.run_step

    def run_step(self, batch, step, progress):
        with self.model.head.logits.register_forward_hook(lambda *io: None if step else io[2] * math.nan):
            return original(self, batch, step, progress)

    monkeypatch.setattr(OptimizerStep, "run_step", run_step)
    fine_tune()
    assert all(map(math.isfinite, read_metrics(tmp_path / "run")[0].values()))


def test_a_model_resumes_only_with_its_state_and_under_the_lock(fine_tune, tmp_path, monkeypatch, logged):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            RunDirectory, "write_metrics", lambda *_: sys.exit()
        )  # Just after the first model is saved.
        fine_tune(precision="fp32")
    state = (tmp_path / "run/resume.state").rename(tmp_path / "state")
    with pytest.raises(RcnnError, match=r"missing.*--from .*best"):
        fine_tune(resume=True)
    state.rename(tmp_path / "run/resume.state")
    with pytest.raises(RcnnError, match="began without --no-flip"):
        fine_tune(resume=True, flip=False)

    def open_during_second_run(*arguments):
        with pytest.raises(RcnnError, match="another process"):
            fine_tune(resume=True)
        return reopen_datasets(*arguments)

    monkeypatch.setattr(session, "reopen_datasets", open_during_second_run)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert fine_tune(resume=True, seed=0) is not None
    assert sum("the CPU in fp32" in line for line in logged) == 2


def test_the_validation_split_is_named_and_overlap_is_warned_of(tmp_path, logged):
    root = write_shapes(tmp_path / "set/train", 4).parent
    write_shapes(root / "test", 3, seed=1)
    open_datasets(TrainOptions(data=[root], val=root))
    assert f"Validating on the test split of {root}." in logged and "also trained" not in str(logged)
    flat = write_shapes(tmp_path / "flat", 4)
    open_datasets(TrainOptions(data=[flat], val=flat))
    assert "4 of the 4 validation images are also trained on" in logged[-1]


def read_record(path):
    return load_network(Model.find(path))[1].training_images


def test_a_model_records_its_training_images_and_those_of_its_source(fine_tune, tmp_path):
    fine_tune()
    first = open_data(tmp_path / "data")
    is_trained = np.isin(first.all.paths, first.train_val()[0].paths)
    for name in ("best", "last"):
        record = read_record(tmp_path / f"run/{name}.safetensors")
        assert find_recorded_images(first.all.paths, record).tolist() == is_trained.tolist()
    second = write_shapes(tmp_path / "second", 10, seed=1)
    fine_tune("run2", data=[second], source=str(tmp_path / "run/best.safetensors"))
    record = read_record(tmp_path / "run2/best.safetensors")
    counts = [find_recorded_images(open_data(path).all.paths, record).sum() for path in (first.path, second)]
    assert counts == [12, 8]


def test_a_new_run_refuses_processes_with_other_data(fine_tune, tmp_path, monkeypatch):
    monkeypatch.setattr(DistributedContext, "gather_objects", lambda _, value: [value, value, "another"])
    with pytest.raises(RcnnError, match=r"process\(es\) 2 differs"):
        fine_tune()
    assert not (tmp_path / "run").exists()


def test_bad_boxes_and_images_are_named_and_training_goes_on(fine_tune, tmp_path, logged, monkeypatch):
    def corrupt(labels):
        for row, box in zip(
            labels["annotations"], ([5, 5, 0, 9], [500, 5, 9, 9], [-9, -9, 40, 40]), strict=False
        ):
            row["bbox"] = box

    def truncate_file(name):
        (root / name).write_bytes((root / name).read_bytes()[:2000])

    root = write_shapes(tmp_path / "bad", 16, change=corrupt)
    truncate_file("2.png")
    original = OptimizerStep.__init__
    monkeypatch.setattr(
        OptimizerStep, "__init__", lambda *arguments: truncate_file("4.png") or original(*arguments)
    )
    fine_tune(data=[root], val=tmp_path / "data", epochs=2)
    text = "\n".join(logged)
    assert all(words in text for words in ("no area", "outside their image", "clipped", "2.png"))
    assert f"skipped (1): {root / '4.png'}" in text
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run/last.safetensors").values())


def test_data_sets_merge_by_class_name(fine_tune, tmp_path, logged):
    other = write_shapes(tmp_path / "other", 5, classes={"Square": 4, "moon": 0})
    scores = fine_tune(data=[tmp_path / "data", other], only=["square"])
    assert "Data: 16 images of square." in logged and list(scores.classes) == ["square"]


def test_mistakes_show_before_the_first_step(fine_tune, tmp_path, monkeypatch):
    call_before_step(monkeypatch, 0, lambda: pytest.fail("training began"))
    strange = write_shapes(tmp_path / "strange", 3, classes={"square": 1, "moon": 2})
    empty = write_shapes(tmp_path / "empty", 3, change=lambda labels: labels.update(annotations=[]))
    mistakes = {
        "training data lacks: moon": {"val": strange},
        "validation images have no labelled": {"val": empty},
        "training images have no labelled": {"data": [empty], "val": tmp_path / "data"},
        "no class moon": {"only": ["moon"]},
        "no time to train": {"minutes": 0.05},
        "--from keeps": {"arch": "tiny"},
        "--from-arch describes": {"source": None, "from_arch": "fasterrcnn_resnet50_fpn"},
        "choose from tiny": {"source": None, "arch": "huge"},
        "no ImageNet weights called nonesuch": {"source": None, "trunk": "nonesuch"},
        "called resnet18.x": {"source": None, "trunk": "resnet18.x"},
        "cannot become 64": {"config": {"pyramid_channels": 64}},
        "come from the data": {"config": {"class_names": ["a"]}},
    }
    for message, fields in mistakes.items():
        with pytest.raises(RcnnError, match=message):
            fine_tune(**fields)
        assert not (tmp_path / "run").exists()


def test_a_bare_torchvision_checkpoint_is_fine_tuned_to_new_classes(fine_tune, data, tmp_path):
    source = {"source": str(data / "people_torchvision.pth"), "config": {"min_size": 64}, "batch": 2}
    few = {"data": [write_shapes(tmp_path / "few", 3)]}
    with pytest.raises(RcnnError, match="give --from-arch fasterrcnn_mobilenet"):
        fine_tune(**source, **few)
    fine_tune(**source, **few, from_arch="fasterrcnn_mobilenet_v3_large_320_fpn")
    with Detector(tmp_path / "run/best.safetensors", backend="torch", device="cpu") as detector:
        assert dict(zip(detector.class_names, detector.config.class_ids, strict=True)) == CLASSES


def test_missing_data_is_reported_before_torch_is_imported(rcnn, tmp_path):
    listing_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = rcnn("train", tmp_path / "absent", "--out", tmp_path / "run", env=listing_imports)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode and "absent" in done.stderr and "numpy" in imported and "torch" not in imported
