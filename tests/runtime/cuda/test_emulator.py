"""The emulator must detect each kind of kernel fault that the other tests rely on it to exclude."""

from ctypes import c_int, c_void_p

import numpy as np
import pytest

from rcnn_runtime.cuda import driver
from rcnn_runtime.cuda.launch import define_struct, load_module
from rcnn_runtime.errors import BackendError
from tests.support.emulator import emulate_gpu
from tests.support.emulator.device import Device
from tests.support.emulator.kernels import KernelFault

FAULTS = ["none", "no barrier", "unwritten", "divergent", "misaligned", "index", "dynamic", "global"]
SOURCE = """
#include <elements.cuh>
struct Arguments { int* out; int fault; };
extern "C" __global__ void __launch_bounds__(64) reverse(const __grid_constant__ Arguments a) {
    __shared__ int values[64];
    const int i = threadIdx.x;
    if (a.fault != 2) values[i] = i;
    if (a.fault != 1 && (a.fault != 3 || i < 32)) __syncthreads();
    if (a.fault == 4) reinterpret_cast<uint4*>(a.out + 1)->x = 0;
    if (a.fault == 6) dynamic_shared[1].x = 0;
    a.out[a.fault == 7 ? i - 1 : i] = values[(a.fault == 5 ? 64 : 63) - i];
}
"""


@pytest.fixture(scope="module")
def run_reverse_kernel(tmp_path_factory):
    source = tmp_path_factory.mktemp("kernels") / "reverse.cu"
    source.write_text(SOURCE)

    def run_kernel(fault):
        with emulate_gpu() as emulator, driver.get_gpu(0).current():
            device = Device(emulator)
            out = device.allocate_poisoned(64, np.int32)
            arguments = define_struct(out=c_void_p, fault=c_int)(out, FAULTS.index(fault))
            load_module(source, "reverse").launch("reverse", (2,), 64, arguments, device.stream, 16)
            return device.download(out).tolist()

    return run_kernel


@pytest.mark.parametrize("fault", FAULTS[:3])
def test_only_a_correct_kernel_gives_the_expected_output(run_reverse_kernel, fault):
    assert (run_reverse_kernel(fault) == list(range(63, -1, -1))) == (fault == "none")


@pytest.mark.parametrize(
    ("fault", "message"),
    list(
        zip(
            FAULTS[3:],
            ["different barriers", "misaligned", "out of bounds", "overrun", "outside"],
            strict=True,
        )
    ),
)
def test_faults_are_reported(run_reverse_kernel, fault, message):
    with pytest.raises(KernelFault, match=message):
        run_reverse_kernel(fault)


def test_streams_defer_work_and_captures_reject_allocation():
    with emulate_gpu() as emulator:
        with pytest.raises(BackendError, match="cuMemAlloc failed: CUDA_ERROR_INVALID_CONTEXT"):
            driver.call("cuMemAlloc", 8)
        with pytest.raises(BackendError, match="no GPU cuda:1"):
            driver.get_gpu(1)
        with driver.get_gpu(0).current():
            stream, calls = driver.call("cuStreamCreate", 1), []
            mode = driver.import_bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            driver.call("cuStreamBeginCapture", stream, mode)
            emulator.enqueue(stream, lambda: calls.append(True))
            with pytest.raises(BackendError, match="CAPTURE_UNSUPPORTED"):
                driver.call("cuMemAlloc", 8)
            graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
            for _ in range(2):
                driver.call("cuGraphLaunch", graph, stream)
            assert not calls
            driver.call("cuStreamSynchronize", stream)
            assert len(calls) == 2
