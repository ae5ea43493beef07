from functools import partial

import pytest
import torch

from rcnn_train.training import optimizer_step, runners
from rcnn_train.training.distributed import DTYPES
from rcnn_train.training.gpu.operators import KernelOperators
from tests.support.emulator import emulate_gpu
from tests.train.training.gpu.fake_graph import capture_fake_graph


@pytest.fixture
def emulator(monkeypatch):
    """Makes an `OptimizerStep` on the CPU use the emulated kernels and a fake CUDA graph."""
    with emulate_gpu() as instance:
        monkeypatch.setattr(
            optimizer_step, "select_operators", lambda context: KernelOperators(DTYPES[context.precision])
        )
        monkeypatch.setattr(runners, "capture_graph", partial(capture_fake_graph, instance))
        yield instance


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "gpu":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return torch.device("cuda", 0)
    request.getfixturevalue("emulator")
    return torch.device("cpu")
