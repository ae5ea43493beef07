"""The device and precision of a run, and data-parallel training under `torchrun`."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from rcnn_runtime.errors import BackendError, RcnnError
from rcnn_train.device import select_device

Value = TypeVar("Value")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class DistributedContext:
    """This process's device, precision and rank. Every process must make the same collective calls."""

    device: torch.device
    precision: str
    rank: int = 0
    process_count: int = 1

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "the CPU"
        return f"{name} in {self.precision}" + f", {self.process_count} processes" * (self.process_count > 1)

    @property
    def on_gpu(self) -> bool:
        """Whether the device is a GPU."""
        return self.device.type == "cuda"

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that logs and writes files."""
        return self.rank == 0

    @property
    def gpu_bytes(self) -> int:
        """The GPU's total memory, or 0 on a CPU."""
        return torch.cuda.get_device_properties(self.device).total_memory if self.on_gpu else 0

    @property
    def worker_count(self) -> int:
        """The number of loader workers. On a CPU it is 0, because they would compete with the network."""
        core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(max(core_count - 1, 0), 8) if self.on_gpu else 0

    def with_precision(self, precision: str) -> "DistributedContext":
        """Return a copy with `precision`: a key of DTYPES, or "auto" for the device's fastest."""
        precision = _select_precision(self.device) if precision == "auto" else precision
        if precision not in DTYPES or (precision == "fp16" and not self.on_gpu):
            raise BackendError(f"cannot train in {precision}: give --precision fp32, bf16 or, on a GPU, fp16")
        return replace(self, precision=precision)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for a forward pass."""
        return torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32")

    def seed_generator(self, seed: int) -> None:
        """Seed the random number generator of this device. `torch.manual_seed` visits every backend."""
        (torch.cuda.manual_seed if self.on_gpu else torch.default_generator.manual_seed)(seed)

    def average_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of the dense `tensors` with its mean over the processes, in one collective call."""
        if self.process_count > 1:
            views = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in tensors]
            flat = torch.cat(views).div_(self.process_count)
            distributed.all_reduce(flat)
            torch._foreach_copy_(views, flat.split([len(view) for view in views]))

    def gather_objects(self, value: Value) -> list[Value]:
        """Return every process's `value`, in rank order."""
        values = [value] * self.process_count
        if self.process_count > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with their values in the main process."""
        for tensor in tensors if self.process_count > 1 else ():
            distributed.broadcast(tensor, 0)

    def run_on_main(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Call `function` in the main process only. All return its result, or raise its `RcnnError`."""
        if self.process_count == 1:
            return function(*arguments)
        results: list[Any] = [None]
        if self.is_main_process:
            try:
                results = [function(*arguments)]
            except RcnnError as error:
                results = [error]
        distributed.broadcast_object_list(results)
        if isinstance(results[0], RcnnError):
            raise results[0]
        return results[0]


@contextmanager
def open_distributed_context(device: str = "auto", precision: str = "auto") -> Iterator[DistributedContext]:
    """Select the device and, under `torchrun`, join the process group for the duration of the block."""
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    context = DistributedContext(select_device(device), precision)
    if context.on_gpu:
        if process_count > 1:
            context = replace(context, device=select_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
        torch.cuda.set_device(context.device)
    else:
        _retain_freed_memory()
    context = context.with_precision(precision)
    if process_count == 1:
        yield context
        return
    distributed.init_process_group("nccl" if context.on_gpu else "gloo")
    try:
        yield replace(context, rank=distributed.get_rank(), process_count=process_count)
    finally:
        distributed.destroy_process_group()


def _select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions bf16 is emulated, and slower than float32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def _retain_freed_memory() -> None:
    """Stop glibc from returning each step's large tensors to the kernel, which costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # From malloc.h.
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
