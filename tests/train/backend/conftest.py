import pytest
import torch

from rcnn_runtime.cuda import driver
from tests.support.emulator.session import emulate_torch_gpu


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """The `torch.device` to give `CudaRunner`. The mark `hopper` asks for one of sm 90."""
    needs_hopper = request.node.get_closest_marker("hopper")
    if request.param == "gpu":
        if needs_hopper and driver.get_gpu(0).capability != 90:
            pytest.skip("needs a GPU of sm 90")
        yield torch.device("cuda", 0)
    else:
        with emulate_torch_gpu(capability=90 if needs_hopper else 86) as cpu:
            yield cpu


@pytest.fixture
def session(device):
    from rcnn_train.backend.cuda import runner

    opened = runner.Session(device)
    with opened.current(), torch.no_grad():
        yield opened
