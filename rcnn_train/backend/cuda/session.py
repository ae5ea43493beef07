"""Every call to `torch.cuda`: the compute stream and its branches, their memory and their graphs."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rcnn_runtime.cuda import driver
from rcnn_runtime.system.garbage_collection import pause_garbage_collection
from rcnn_train.backend.cuda.branches import MAX_BRANCHES

# PyTorch's precision settings belong to the process, and it allows one capture at a time.
_preparing = threading.Lock()
# `torch.cuda.Stream` hands out the same 32 streams in turn, so one session's launches could land in another's
# capture. Ours are never destroyed, because PyTorch's allocator keeps memory under their handles.
_idle_branches: dict[driver.Gpu, list[list[int]]] = defaultdict(list)


@contextmanager
def use_strict_fp32() -> Iterator[None]:
    """Full float32 products and sums for the block, by algorithms that cuDNN chooses without timing them."""
    settings: list[tuple[Any, str, object]] = [
        (torch.backends.cudnn, "benchmark", False),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    ]
    with _preparing, ExitStack() as restore:
        for owner, name, value in settings:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


class Session:
    """`stream` is the driver's handle of the stream that computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device = torch.device("cuda", device.index or 0)
        self.gpu = driver.get_gpu(device.index)
        with _preparing, self.gpu.current():
            idle = _idle_branches[self.gpu]
            handles = idle.pop() if idle else [driver.create_stream() for _ in range(MAX_BRANCHES)]
        self._branches = [torch.cuda.ExternalStream(handle, device) for handle in handles]
        self._stream, self.stream = self._branches[0], handles[0]
        self._return_branches = weakref.finalize(self, idle.append, handles)
        with torch.inference_mode(False):
            self._scratch = self.allocate_bytes(1)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Send the calling thread's work to this GPU and stream. The other methods need it."""
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(self._stream),
            torch.autocast("cuda", enabled=False),
            self.gpu.current(),
        ):
            yield

    def select_branch(self, index: int) -> int:
        """Send PyTorch's work to a parallel stream, or with 0 back to `stream`; returns its handle."""
        torch.cuda.set_stream(self._branches[index])
        return self._branches[index].cuda_stream

    def allocate_bytes(self, byte_count: int) -> Tensor:
        """An uninitialised (byte_count,) uint8 tensor on the GPU."""
        return torch.empty(byte_count, dtype=torch.uint8, device=self.device)

    def capture(self, work: Callable[[], object], siblings: Sequence[Any]) -> Any:
        """A `torch.cuda.CUDAGraph` of `work`. It shares scratch memory with the graphs `siblings`."""
        # Destroying any graph frees its stream's cuBLAS workspace, even if other graphs point to it. Doing so
        # now makes `work` take a new one from the graphs' own memory, which lasts as long as they do.
        self._free_cublas_workspace()
        return self._record_graph(work, siblings[0].pool() if siblings else None)

    def _free_cublas_workspace(self) -> None:
        self._record_graph(self._scratch.zero_, None).reset()

    def _record_graph(self, work: Callable[[], object], pool: Any) -> Any:
        # `torch.cuda.graph` would first wait for the whole GPU and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        with pause_garbage_collection():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def measure_milliseconds(self, work: Callable[[], object], repeats: int = 6) -> float:
        """The GPU's time for one `work`, which has run before."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Python queues the launches while the GPU spins, so they run back to back, as in a graph.
        torch.cuda._sleep(2_000_000)
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / repeats

    def release_memory(self) -> None:
        """Give memory that no tensor uses back to the device."""
        with _preparing:
            torch.cuda.empty_cache()

    def close(self) -> None:
        """Free the session's memory, and let a later session use its streams."""
        with _preparing:
            for index in reversed(range(MAX_BRANCHES)):
                self.select_branch(index)
                self._free_cublas_workspace()
        self.release_memory()
        self._return_branches()
