"""Times the methods of each convolution for one input shape, and keeps the fastest in the cache."""

import json
from functools import partial

import torch
from torch import Tensor

from rcnn_runtime.cuda import driver
from rcnn_runtime.system.cache import hash_file, read_entry, store_entry
from rcnn_train.backend.cuda import hopper
from rcnn_train.backend.cuda.convolution import FusedConvolution
from rcnn_train.backend.cuda.layers import Queue
from rcnn_train.backend.cuda.network import Methods, Network, Step
from rcnn_train.backend.cuda.operators import Buffers
from rcnn_train.backend.cuda.session import Session


def load_methods(network: Network, buffers: Buffers) -> Methods | None:
    """What `tune_methods` found for this shape on this kind of GPU, in any process; else None."""
    return json.loads(read_entry(_make_key(network, buffers), ".tuning") or "null")


def tune_methods(network: Network, buffers: Buffers, session: Session) -> Methods:
    """The fastest method of each convolution. It runs the network on `buffers`."""
    methods: dict[str, str] = {}
    fastest: dict[object, str | None] = {}
    queue = Queue(session.stream, overlap=True)

    def time_step(step: Step, inputs: list[Tensor], output: Tensor) -> None:
        if not isinstance(convolution := step.function, FusedConvolution):
            return
        key = convolution.signature, *(tensor.shape for tensor in (*inputs, output))
        if key not in fastest:
            runs = {
                name: partial(convolution, inputs, name, queue)
                for name in convolution.list_methods(inputs, queue)
            }
            for run in runs.values():
                run()  # cuDNN and cuBLAS set up for each shape on first use.
            fastest[key] = min(runs, key=lambda name: session.measure_milliseconds(runs[name]), default=None)
        if method := fastest[key]:
            methods[step.output] = method

    network.run(buffers, {}, time_step)
    store_entry(_make_key(network, buffers), ".tuning", json.dumps(methods).encode())
    return methods


def _make_key(network: Network, buffers: Buffers) -> list[object]:
    gpu, images = driver.get_current_gpu(), buffers["images"]
    software = [
        torch.__version__,
        torch.backends.cudnn.version(),
        hash_file(hopper.SOURCE),
        list(hopper.TILINGS),
    ]
    return [
        gpu.name,
        gpu.multiprocessor_count,
        software,
        network.signature,
        str(images.dtype),
        list(images.shape),
    ]
