"""Runs `CudaRunner` on CPU tensors, with fakes for `torch.cuda` and for cuDNN's fused convolutions."""

import ctypes
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rcnn_runtime.cuda import driver
from rcnn_runtime.models.config import Size
from rcnn_train.backend.cuda import runner
from rcnn_train.backend.cuda.branches import MAX_BRANCHES
from tests.support.emulator import emulate_gpu

HOST_READ_OPERATORS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh"}


class _Recorder(TorchDispatchMode):
    """Records each operator with its tensors, as a CUDA graph records their addresses."""

    def __init__(self, session):
        super().__init__()
        self.session = session

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        assert operator.overloadpacket.__name__ not in HOST_READ_OPERATORS, (
            f"{operator} would break a capture"
        )
        run_operator = partial(operator, *arguments, **options or {})
        results = run_operator() if operator._schema.returns else None  # A capture changes nothing in place.

        def replay():
            for result, new_result in zip(tree_leaves(results), tree_leaves(run_operator()), strict=True):
                if torch.is_tensor(result) and result.data_ptr() != new_result.data_ptr():
                    result.copy_(new_result)

        self.session.emulator.enqueue(self.session.current_stream, replay)
        return results


class CpuSession:
    """As `rcnn_train.backend.cuda.session.Session`. Only its compute stream runs without being waited for."""

    def __init__(self, emulator, _device):
        self.emulator, self.device, self.gpu = emulator, torch.device("cpu", 0), driver.get_gpu(0)
        self.stream = self.current_stream = 0
        with self.current():
            self._branches = [0] + [int(driver.call("cuStreamCreate", 1)) for _ in range(MAX_BRANCHES - 1)]

    def current(self):
        return self.gpu.current()

    def select_branch(self, index):
        self.current_stream = self._branches[index]
        return self.current_stream

    def allocate_bytes(self, byte_count):
        pointer = int(driver.call("cuMemAlloc", byte_count))
        return torch.frombuffer((ctypes.c_char * byte_count).from_address(pointer), dtype=torch.uint8)

    def capture(self, work, siblings):
        with self.emulator.capture_stream(self.stream) as capture, _Recorder(self):
            work()
        executable = self.emulator.create_handle(int, capture)
        replay = partial(driver.call, "cuGraphLaunch", executable, self.stream)
        return SimpleNamespace(replay=replay, raw_cuda_graph_exec=lambda: executable)

    def measure_milliseconds(self, work, repeats=1):
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    def release_memory(self):
        pass

    close = release_memory


def _convolution_relu(features, weight, bias, *geometry):
    return torch.conv2d(features, weight, bias, *geometry).relu()


def _convolution_add_relu(features, weight, residual, alpha, bias, *geometry):
    return (torch.conv2d(features, weight, bias, *geometry) + alpha * residual).relu()


@contextmanager
def emulate_torch_gpu(**options):
    """In the block, `CudaRunner` takes the device that is yielded."""
    with (
        emulate_gpu(**options) as emulator,
        patch.object(runner, "Session", partial(CpuSession, emulator)),
        patch.object(runner, "TRIAL_SIZE", Size(32, 32)),  # float16 is slow on a CPU.
        torch.library._scoped_library("aten", "IMPL") as aten,
    ):
        aten.impl("cudnn_convolution_relu", _convolution_relu, "CPU")
        aten.impl("cudnn_convolution_add_relu", _convolution_add_relu, "CPU")
        yield torch.device("cpu", 0)
