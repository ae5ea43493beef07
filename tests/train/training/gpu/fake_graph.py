"""CPU models of host synchronisation and of a CUDA graph that holds a forward and backward pass."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OperatorLog(TorchDispatchMode):
    """Passes each operator call, with its results, to `callback`."""

    def __init__(self, callback):
        super().__init__()
        self._callback = callback

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        call = partial(operator, *args, **kwargs or {})
        results = call()
        self._callback(call, results)
        return results


def is_synchronizing(call):
    name = call.func.overloadpacket.__name__
    if name in INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in call.args[1])
    # `lift_fresh` makes a tensor of Python values, which on a GPU is a blocking upload.
    return name in ("lift_fresh", "nms") or bool(SYNCHRONIZING_TAGS.intersection(call.func.tags))


@contextmanager
def record_synchronizations():
    """Yield the list of the calls in the block that would make the host wait for a GPU."""
    names = []

    def record_method(name, method):
        return lambda *args, **kwargs: names.append(name) or method(*args, **kwargs)

    with ExitStack() as stack:
        for name in ("tolist", "numpy", "cpu"):  # On the CPU these do not reach the dispatcher.
            stack.enter_context(
                patch.object(torch.Tensor, name, record_method(name, getattr(torch.Tensor, name)))
            )
        stack.enter_context(
            OperatorLog(lambda call, _: is_synchronizing(call) and names.append(str(call.func)))
        )
        yield names


class FakeGraph:
    """Repeats the captured operators and kernels on the same memory. The Python between them does not run."""

    def __init__(self):
        self.nodes, self._replay_count = [], 0

    def replay(self):
        self._replay_count += 1
        if self._replay_count > 1:  # Unlike a real capture, this one has executed the work once.
            with torch.no_grad():
                for node in self.nodes:
                    node()


def repeat_call(call, results):
    for result, new_result in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        if torch.is_tensor(result) and result.data_ptr() != new_result.data_ptr():
            result.data.copy_(new_result)


@contextmanager
def capture_fake_graph(emulator, _sibling):
    graph = FakeGraph()

    def run_kernel(_stream, kernel):
        graph.nodes.append(kernel)
        kernel()

    with (
        record_synchronizations() as synchronizations,
        patch.object(emulator, "enqueue", run_kernel),
        OperatorLog(lambda call, results: graph.nodes.append(partial(repeat_call, call, results))),
    ):
        yield graph
    assert synchronizations == []
