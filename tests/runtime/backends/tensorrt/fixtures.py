"""Fixtures that replace TensorRT with the fake, in this process and its children."""

import os
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pytest

from rcnn_export.engine import build_job, subprocess_tasks
from rcnn_export.engine.build_job import build_engine_file
from rcnn_runtime.backends.tensorrt import library
from rcnn_runtime.graph import partition
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.models import operators
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from tests.support.emulator import emulate_gpu

FAKE_DIRECTORY = Path(__file__).with_name("fake")
SIZE = Size(150, 110)
AT_THE_LIMITS = {
    "rpn_pre_nms_top_n_test": operators.MAX_CANDIDATES,
    "rpn_post_nms_top_n_test": operators.MAX_PROPOSALS,
    "box_detections_per_img": operators.MAX_DETECTIONS,
}


def make_frames(count, size=SIZE):
    random = np.random.default_rng(1)
    return [cv2.resize(random.integers(0, 256, (9, 12, 3), np.uint8), size) for _ in range(count)]


def run_build_only(task, *arguments):
    return next(task(*arguments)) if task is subprocess_tasks.build_plans else {"report": "skipped"}


def build_unchecked(model, out, **options):
    """Build in this process without the self-check, for tests of what follows a build."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build_job, "run_task", run_build_only)
        build_engine_file(model, out, **options)
    return out


@contextmanager
def use_fake_tensorrt(*, emulate, **options):
    """Yields the emulator or, on a real GPU, None."""
    with (
        pytest.MonkeyPatch.context() as patch,
        emulate_gpu(**options) if emulate else nullcontext() as emulator,
    ):
        patch.syspath_prepend(FAKE_DIRECTORY)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("FAKE_TENSORRT_EMULATED", "1" if emulate else "")
        patch.delitem(sys.modules, "tensorrt", raising=False)
        import_module("tensorrt").emulator = emulator
        library._import_library.cache_clear()
        try:
            yield emulator
        finally:
            del sys.modules["tensorrt"]
            library._import_library.cache_clear()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def fake_tensorrt(request):
    with use_fake_tensorrt(emulate=request.param == "emulated") as emulator:
        yield emulator


@pytest.fixture
def emulator():
    with use_fake_tensorrt(emulate=True) as emulator:
        yield emulator


@pytest.fixture(scope="session")
def tiny_split(tiny_onnx, tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")
    for name, part in partition.split_graph(load_graph(Model.find(tiny_onnx))).items():
        (directory / f"{name}.onnx").write_bytes(part.SerializeToString())
    return directory


@pytest.fixture(scope="session")
def engines(tiny_onnx, tiny_split, tmp_path_factory):
    """`engines(name)` builds the tiny model once for the GPU in use: `fp32` (batch 2), `fp16` or `split`."""

    @cache
    def build_once(name, _emulated):
        out = tmp_path_factory.mktemp("engines") / f"{name}.engine"
        precision, batch = ("fp16", 1) if name == "fp16" else ("fp32", 2)
        model = Model.find(tiny_split if name == "split" else tiny_onnx)
        return build_unchecked(model, out, size=SIZE, batch=batch, precision=precision)

    return lambda name: build_once(name, os.environ["FAKE_TENSORRT_EMULATED"])


@pytest.fixture
def read_stderr(capsys):
    """A function that returns the standard error output since its last call."""
    return lambda: capsys.readouterr().err
