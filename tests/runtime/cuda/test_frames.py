import gc
import platform
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from rcnn_runtime.cuda import driver
from rcnn_runtime.cuda.frames import DeviceFrame, to_device_frame
from rcnn_runtime.errors import SourceError
from rcnn_runtime.media.yuv import BT601, BT709, BT2020, YuvFrame
from tests.support.emulator import emulate_gpu
from tests.support.emulator.device import CudaArrayView

PIXELS = np.random.default_rng(0).integers(0, 256, (21, 34, 3), np.uint8)
VIEWS = {
    "whole": lambda array: array,
    "cropped": lambda array: array[3:17, 5:30],
    "from RGB": lambda array: array[..., ::-1],
    "planar": lambda array: array.reshape(3, 21, 34).transpose(1, 2, 0),
}


class FakeGpuArray:
    """NumPy's own DLPack capsule, from an object that says it is on a GPU."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, *, stream):
        assert stream == 1
        return self.array.__dlpack__()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_array_interface_with_any_strides(device, view):
    frame = to_device_frame(CudaArrayView(device.upload(PIXELS), PIXELS, view))
    assert frame.shape == view(PIXELS).shape and to_device_frame(frame) is frame
    copy = device.allocate_poisoned(frame.shape)
    frame.copy_to(copy, device.stream)
    np.testing.assert_array_equal(device.download(copy), view(PIXELS))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_dlpack_gives_the_same_memory(view):
    array = view(PIXELS)
    frame = to_device_frame(FakeGpuArray(array))
    assert (frame.pointer, frame.shape, frame.strides) == (array.ctypes.data, array.shape, array.strides)


def test_dlpack_memory_lives_as_long_as_the_frame():
    array = PIXELS.copy()
    reference, frame = weakref.ref(array), to_device_frame(FakeGpuArray(array))
    del array
    gc.collect()
    assert reference() is not None
    del frame
    assert reference() is None


def test_a_copy_waits_for_the_producer(device):
    pointer, copy = device.allocate_poisoned(PIXELS.shape), device.allocate_poisoned(PIXELS.shape)
    producer = int(driver.call("cuStreamCreate", 1))
    driver.call("cuMemcpyDtoDAsync", pointer, device.upload(PIXELS), PIXELS.nbytes, producer)
    frame = to_device_frame(CudaArrayView(pointer, PIXELS, stream=producer))
    frame.wait_for_producer(device.stream)
    frame.copy_to(copy, device.stream)
    np.testing.assert_array_equal(device.download(copy), PIXELS)
    driver.call("cuStreamDestroy", producer)


@pytest.mark.parametrize("image", [PIXELS, torch.tensor(PIXELS), Image.fromarray(PIXELS), "a.jpg", None])
def test_host_images_are_not_device_frames(image):
    assert to_device_frame(image) is None


@pytest.mark.parametrize("wrap", [FakeGpuArray, lambda array: CudaArrayView(16, array)])
@pytest.mark.parametrize(
    ("array", "message"),
    [
        (PIXELS.astype(np.float16), r"not \(21, 34, 3\) float16"),
        (PIXELS.astype(np.int8), r"not \(21, 34, 3\) int8"),
        (PIXELS.transpose(2, 0, 1), r"not \(3, 21, 34\) uint8"),
        (PIXELS[None], r"not \(1, 21, 34, 3\)"),
        (PIXELS[:0], "not 34x0"),
    ],
)
def test_the_wrong_type_or_shape_is_named(wrap, array, message):
    with pytest.raises(SourceError, match=message):
        to_device_frame(wrap(array))


def test_memory_of_another_context_or_gpu_is_rejected(monkeypatch):
    with emulate_gpu() as emulator, driver.get_gpu(0).current():
        view = CudaArrayView(int(driver.call("cuMemAlloc", PIXELS.nbytes)), PIXELS)
        frame = to_device_frame(view)
        with pytest.raises(SourceError, match="is on cuda:1, but the model runs on cuda:0"):
            type(frame)(**vars(frame) | {"gpu": 1}).wait_for_producer(0)
        monkeypatch.setattr(emulator, "cuPointerGetAttribute", lambda name, _: 7 * ("CONTEXT" in name.name))
        with pytest.raises(SourceError, match="autoprimaryctx"):
            to_device_frame(view)


def test_it_imports_without_cuda_bindings_and_says_what_is_missing():
    program = """
import sys
sys.modules["cuda"] = None
from rcnn_runtime.cuda import detect, driver, frames, propose, roi_align
reason = driver.get_unavailable_reason()
print(frames.to_device_frame(b""), reason, "torch" in sys.modules)
"""
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}\n{program}"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.startswith("None the CUDA kernels need cuda-bindings") and output.endswith("False\n")


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("colorspace", "weights"), [(5, BT601), (1, BT709), (9, BT2020)])
def test_yuv_is_converted_as_ffmpeg_converts_it(device, colorspace, weights, full_range, interleaved):
    av = pytest.importorskip("av")
    planes = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
    decoded = av.VideoFrame.from_ndarray(planes, format="yuv420p")
    decoded.colorspace, decoded.color_range = colorspace, 1 + full_range
    expected = decoded.reformat(format="bgr24").to_ndarray()

    luma, chroma = planes[:32].ravel(), planes[32:].reshape(2, -1)
    data = np.append(luma, chroma.T if interleaved else chroma)
    yuv = YuvFrame(data, expected.shape, interleaved, weights, full_range, None)
    copy = device.allocate_poisoned(expected.shape)
    DeviceFrame(device.upload(data), yuv.shape, (192, 3, 1), 0, None, yuv).copy_to(copy, device.stream)
    difference = np.abs(device.download(copy).astype(int) - expected)
    assert difference.max() <= (0 if platform.machine() == "x86_64" else 3)
