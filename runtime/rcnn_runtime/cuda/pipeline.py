"""Moves batches through a GPU on three streams, so that an upload, a graph and a copy back overlap."""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rcnn_runtime.cuda import driver
from rcnn_runtime.cuda.frames import DeviceFrame, get_packed_strides
from rcnn_runtime.cuda.pinned import PinnedPool
from rcnn_runtime.errors import BackendError
from rcnn_runtime.media.yuv import YuvFrame
from rcnn_runtime.system.garbage_collection import pause_garbage_collection

Frame = np.ndarray | YuvFrame | DeviceFrame

UPLOAD_BYTES = 1 << 19
"""One chunk of a frame crosses the bus while the host copies the next into pinned memory."""
COPY_THREADS = min((os.cpu_count() or 1) // 2, 3)
"""Extra threads that copy a large frame into pinned memory, since one core is slower than the bus."""
PIPELINE_DEPTH = 3
"""The batches that keep the GPU busy: one is uploaded, one computed and one copied back."""
MAX_BATCHES_IN_FLIGHT = 8


class Launch(NamedTuple):
    """The computation of one batch, and the location of its results."""

    enqueue: Callable[[], object]
    """Queues the work on the compute stream; usually one graph launch."""
    result_pointer: int
    result_bytes: int
    """The results are one range of device memory, which the next batch may use too."""


class _Slot:
    """The device memory and the event of one batch in flight."""

    def __init__(self) -> None:
        self.finished, self.pointer, self._capacity = driver.create_event(), 0, 0

    def reserve_memory(self, byte_count: int) -> None:
        if byte_count > self._capacity:
            self._free_memory()
            capacity = byte_count + byte_count // 4  # Freeing waits for the whole GPU, so it must be rare.
            self.pointer, self._capacity = int(driver.call("cuMemAlloc", capacity)), capacity

    def close(self) -> None:
        self._free_memory()
        driver.call("cuEventDestroy", self.finished)

    def _free_memory(self) -> None:
        if self._capacity:
            self._capacity = 0
            driver.call("cuMemFree", self.pointer)


class PendingBatch:
    """A batch in flight. It keeps alive the buffers that the GPU still reads or writes."""

    def __init__(self, finish_batch: Callable[[], np.ndarray]) -> None:
        self._finish: Callable[[], np.ndarray] | None = finish_batch
        self._lock = threading.Lock()

    @property
    def is_finished(self) -> bool:
        """Whether `wait` has returned the results."""
        return self._finish is None

    def wait(self) -> np.ndarray:
        """Wait for the batch and return its result bytes, which the caller owns. It is thread-safe."""
        with self._lock:
            if self._finish:
                self._results, self._finish = self._finish(), None
        return self._results


class Pipeline:
    """Owns the streams, the pinned memory and the frames' device memory. `stream` is the compute stream.

    `submit` and `close` take one thread at a time, and `submit` needs the GPU to be current.
    """

    def __init__(self, gpu: driver.Gpu, stream: int | None = None) -> None:
        self.gpu, self.pinned = gpu, PinnedPool(gpu)
        self._idle_slots: deque[_Slot] = deque()
        self._in_flight: deque[PendingBatch] = deque()
        self._resources = ExitStack()
        self._copy_threads = ThreadPoolExecutor(
            max(COPY_THREADS, 1), "upload", partial(driver.call, "cuCtxSetCurrent", gpu.context)
        )
        self._resources.callback(self._copy_threads.shutdown, wait=False)
        with gpu.current():
            self.stream = self._create_stream() if stream is None else stream
            self._upload_stream, self._download_stream = self._create_stream(), self._create_stream()
            self._event = driver.create_event()
            self._resources.callback(driver.call, "cuEventDestroy", self._event)

    def submit(
        self, frames: Sequence[Frame], read_frames: Callable[[list[DeviceFrame]], Launch]
    ) -> PendingBatch:
        """Enqueue the upload of `frames`, the computation and the download of its results.

        Args:
            frames: The batch. Pinned and device frames must not change until it has finished.
            read_frames: Takes the frames on the device, enqueues the work that reads them on the
                compute stream, and returns the rest of the computation.
        """
        in_flight = self._in_flight
        while in_flight and (in_flight[0].is_finished or len(in_flight) >= MAX_BATCHES_IN_FLIGHT):
            in_flight.popleft().wait()
        slot = self._idle_slots.pop() if self._idle_slots else self._create_slot()
        sources: list[object] = list(frames)
        try:
            launch = read_frames(self._upload_frames(frames, slot, sources))
            self._order_streams(self._download_stream, self.stream)  # The last results are still being read.
            launch.enqueue()
            self._order_streams(self.stream, self._download_stream)
            host_results = self.pinned.allocate(launch.result_bytes)
            pointers = host_results.ctypes.data, launch.result_pointer
            driver.call("cuMemcpyDtoHAsync", *pointers, launch.result_bytes, self._download_stream)
            driver.call("cuEventRecord", slot.finished, self._download_stream)
        except BaseException:
            self.synchronize()
            self._idle_slots.append(slot)
            raise

        def finish_batch() -> np.ndarray:
            with self.gpu.current():
                driver.call("cuEventSynchronize", slot.finished)
            sources.clear()
            self._idle_slots.append(slot)
            return host_results.copy()

        in_flight.append(batch := PendingBatch(finish_batch))
        return batch

    def synchronize(self) -> None:
        """Wait for all three streams."""
        for stream in (self._upload_stream, self.stream, self._download_stream):
            driver.call("cuStreamSynchronize", stream)

    def capture_graph(self, enqueue: Callable[[], object]) -> Any:
        """Return a CUDA graph of what `enqueue` queues on the compute stream, valid until `close`."""
        # In this mode, CUDA calls of other threads neither fail nor invalidate the capture.
        mode = driver.import_bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with pause_garbage_collection(), ExitStack() as captured:
            driver.call("cuStreamBeginCapture", self.stream, mode)
            try:
                enqueue()
            finally:
                graph = driver.call("cuStreamEndCapture", self.stream)
                captured.callback(driver.call, "cuGraphDestroy", graph)
            executable = driver.call("cuGraphInstantiate", graph, 0)
        self._resources.callback(driver.call, "cuGraphExecDestroy", executable)
        return executable

    def launch_graph(self, executable: Any) -> None:
        """Enqueue a captured graph on the compute stream."""
        driver.call("cuGraphLaunch", executable, self.stream)

    def close(self) -> None:
        """Finish the batches in flight, whose results stay available, and free everything."""
        # After a GPU fault every driver call fails; the fault itself has been reported.
        with suppress(BackendError), self.gpu.current(), self._resources:
            while self._in_flight:
                self._in_flight.popleft().wait()
        self.pinned.close()

    def _create_stream(self) -> int:
        stream = driver.create_stream()
        self._resources.callback(driver.call, "cuStreamDestroy", stream)
        return stream

    def _create_slot(self) -> _Slot:
        slot = _Slot()
        self._resources.callback(slot.close)
        return slot

    def _order_streams(self, earlier: int, later: int) -> None:
        driver.call("cuEventRecord", self._event, earlier)
        driver.call("cuStreamWaitEvent", later, self._event, 0)

    def _upload_frames(
        self, frames: Sequence[Frame], slot: _Slot, sources: list[object]
    ) -> list[DeviceFrame]:
        """Return device frames that the compute stream may read. Append the pinned arrays to `sources`."""
        arrays = [frame.data if isinstance(frame, YuvFrame) else frame for frame in frames]
        slot.reserve_memory(sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)))
        device_frames, pointer = [], slot.pointer
        for frame, array in zip(frames, arrays, strict=True):
            if isinstance(array, DeviceFrame):
                array.wait_for_producer(self.stream)
                device_frames.append(array)
                continue
            sources.append(self._upload_array(array, pointer))
            yuv = frame if isinstance(frame, YuvFrame) else None
            strides = get_packed_strides(frame.shape)
            device_frames.append(DeviceFrame(pointer, frame.shape, strides, self.gpu.index, None, yuv))
            pointer += array.nbytes
        self._order_streams(self._upload_stream, self.stream)
        return device_frames

    def _upload_array(self, array: np.ndarray, destination: int) -> np.ndarray:
        """Queue the copy of a C-contiguous `array`; returns the pinned array that the GPU will read."""
        source, byte_count = array.ctypes.data, array.nbytes
        if self.pinned.owns_address(source):
            driver.call("cuMemcpyHtoDAsync", destination, source, byte_count, self._upload_stream)
            return array
        staging = self.pinned.allocate(byte_count)
        address, starts = staging.ctypes.data, iter(range(0, byte_count, UPLOAD_BYTES))

        def upload_chunks() -> None:
            """Each thread takes the next chunk, so one that wakes late delays nothing."""
            for start in starts:
                length = min(UPLOAD_BYTES, byte_count - start)
                ctypes.memmove(address + start, source + start, length)
                pointers = destination + start, address + start
                driver.call("cuMemcpyHtoDAsync", *pointers, length, self._upload_stream)

        futures = []
        with suppress(RuntimeError):  # An executor takes no work once the main thread has returned.
            for _ in range(min(COPY_THREADS, byte_count // (2 * UPLOAD_BYTES))):
                futures.append(self._copy_threads.submit(upload_chunks))
        try:
            upload_chunks()
        finally:
            for future in futures:
                if not future.cancel():
                    future.result()
        return staging
