import json
import logging
import os

import pytest

from rcnn_runtime.log import log
from tests.train.training.command import run_train_command
from tests.train.training.shapes import SMALL_INPUT, write_shapes

# The same number of threads gives the same sums, and one is the fastest for images this small.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@pytest.fixture
def one_thread():
    return os.environ | ONE_THREAD


@pytest.fixture
def logged():
    """The lines that the product logs."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)


@pytest.fixture(scope="session")
def arguments(tmp_path_factory, data):
    """The arguments of a short run from ImageNet weights, which are available wherever `data` is."""
    root = tmp_path_factory.mktemp("shapes")
    (root / "config.json").write_text(json.dumps(SMALL_INPUT))
    train, val = write_shapes(root / "train", 48), write_shapes(root / "val", 12, seed=1)
    settings = ["--arch", "tiny", "--config", root / "config.json", "--epochs", "5", "--device", "cpu"]
    return [str(train), "--val", str(val), *map(str, settings)]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, arguments):
    """That run's directory, and the command's result."""
    run_directory = tmp_path_factory.mktemp("runs") / "my run"
    result = run_train_command(*arguments, "--out", run_directory)
    assert result.exit_code == 0, result.stderr
    return run_directory, result
