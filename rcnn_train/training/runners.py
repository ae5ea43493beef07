"""Run a forward and backward pass on tensors from the host: operator by operator, or as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rcnn_runtime.errors import BackendError, get_first_line
from rcnn_runtime.log import log


class EagerRunner:
    """`backward_pass` takes tensors on `device`, sets the gradients of `parameters` and returns losses."""

    def __init__(
        self, backward_pass: Callable[..., Tensor], parameters: Sequence[Tensor], device: torch.device
    ) -> None:
        self._backward_pass, self._parameters, self._device = backward_pass, parameters, device

    def run_pass(self, *inputs: Tensor) -> Tensor:
        """Run the pass on host `inputs`. The parameters' gradients must be None."""
        uploads = [self._pin_tensor(tensor).to(self._device, non_blocking=True) for tensor in inputs]
        return self._backward_pass(*uploads)

    def _pin_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in pinned memory, from which an upload does not block the host."""
        return tensor.pin_memory() if self._device.type == "cuda" else tensor


class _CapturedPass(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    losses: Tensor
    gradients: list[Tensor | None]


class GraphRunner(EagerRunner):
    """For a pass with static shapes and no host synchronisation. It has one graph for each set of shapes.

    The first pass at new shapes runs eagerly, which loads kernels, uploads constants and lets cuDNN time its
    algorithms. The second is captured. If a capture fails, that pass and all later ones run eagerly.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._known_shapes: set[tuple[torch.Size, ...]] = set()
        self._passes: dict[tuple[torch.Size, ...], _CapturedPass] = {}
        self._can_capture = True

    def run_pass(self, *inputs: Tensor) -> Tensor:
        """See `EagerRunner.run_pass`. The losses and gradients are valid until the next pass."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if self._can_capture and shapes in self._known_shapes and shapes not in self._passes:
            self._capture_pass(shapes, inputs)
        if shapes not in self._passes:
            self._known_shapes.add(shapes)
            # An eager pass cannot use the graphs' memory pool, so keeping it would double the peak.
            self._passes.clear()
            with tune_cudnn():
                return super().run_pass(*inputs)
        captured = self._passes[shapes]
        for buffer, tensor in zip(captured.inputs, inputs, strict=True):
            buffer.copy_(self._pin_tensor(tensor), non_blocking=True)
        captured.graph.replay()
        for parameter, gradient in zip(self._parameters, captured.gradients, strict=True):
            parameter.grad = gradient
        return captured.losses

    def _capture_pass(self, shapes: tuple[torch.Size, ...], inputs: Sequence[Tensor]) -> None:
        buffers = [tensor.to(self._device, copy=True) for tensor in inputs]
        sibling = next((captured.graph for captured in self._passes.values()), None)
        try:
            with tune_cudnn(), capture_graph(sibling) as graph:
                losses = self._backward_pass(*buffers)
        except (RuntimeError, BackendError) as error:
            log.warning("Training without CUDA graphs, which is slower: %s", get_first_line(error))
            self._can_capture = False
            for parameter in self._parameters:
                parameter.grad = None  # A capture allocates gradients, but does not compute them.
        else:
            gradients = [parameter.grad for parameter in self._parameters]
            self._passes[shapes] = _CapturedPass(graph, buffers, losses, gradients)


@contextmanager
def capture_graph(sibling: Any) -> Iterator[Any]:
    """Capture the block in the graph that is yielded. It shares the memory pool of the graph `sibling`."""
    gc.collect()  # Destroying an unreachable graph during the capture would invalidate it.
    graph, previous_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
    # The allocator reuses memory only within a stream. Loader threads may allocate during the capture.
    stream = vars(graph)["capture_stream"] = sibling.capture_stream if sibling else torch.cuda.Stream()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield graph
    except BaseException:
        # After an invalidated capture, PyTorch may leave the stream current, and the allocator and the random
        # number generator in capture mode, in which eager operators fail.
        torch.cuda.set_stream(previous_stream)
        with suppress(RuntimeError):  # It raises if PyTorch has done this already.
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        generator = torch.cuda.default_generators[stream.device_index]
        generator.graphsafe_set_state(generator.clone_state())
        raise


@contextmanager
def tune_cudnn() -> Iterator[None]:
    """Let cuDNN time its algorithms in the block. Validation would pay for that at each image size."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
