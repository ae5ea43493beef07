"""The `torch` backend: on a GPU the model's graph with the product's kernels; else the PyTorch model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from rcnn_runtime.backends.base import Backend, Profile
from rcnn_runtime.cuda.pipeline import PIPELINE_DEPTH
from rcnn_runtime.errors import BackendError, ExportError, get_first_line
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.graph.transforms import get_metadata
from rcnn_runtime.log import log
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.metadata import Metadata
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS, Outputs
from rcnn_runtime.models.source import Model
from rcnn_train.backend.module_runner import ModuleRunner
from rcnn_train.device import select_device


def _open_cuda_runner(model: Model, index: int | None, precision: str) -> tuple[Any, Metadata] | None:
    """None for a checkpoint whose backbone cannot be exported or lowered, which PyTorch's layers can run."""
    from rcnn_train.backend.cuda.onnx_operators import UnsupportedGraphError
    from rcnn_train.backend.cuda.runner import CudaRunner

    try:
        graph = load_graph(model)
        # The runner computes int8 layers in floating point.
        metadata = get_metadata(graph).model_copy(update={"quantized": False})
        if (metadata.precision, precision) == ("fp16", "fp32"):
            raise BackendError(f"{model.source} is fp16: export it again for fp32")
        return CudaRunner(graph, device=torch.device("cuda", index or 0), precision=precision), metadata
    except (UnsupportedGraphError, ExportError, torch.onnx.OnnxExporterError) as error:
        if model.kind != "checkpoint" or precision == "fp16":
            raise
        log.warning("Running PyTorch's own layers in fp32, which is slower: %s", get_first_line(error))
        return None


class TorchBackend(Backend):
    name = "torch"

    def __init__(
        self, model: Model, *, device: str = "auto", precision: str = "auto", mode: str = "latency"
    ) -> None:
        selected_device = select_device(device)
        index, self.on_gpu = selected_device.index, selected_device.type == "cuda"
        if not self.on_gpu and precision == "fp16":
            raise BackendError("the torch backend runs fp16 only on a GPU")
        if model.needs_torch and precision == "fp16":
            raise BackendError(f"{model.architecture} runs only in fp32")
        if not self.on_gpu and not model.has_checkpoint:
            raise BackendError(f"on a CPU the torch backend runs only checkpoints, not {model.source}")
        self.runner: Any
        if self.on_gpu and not model.needs_torch and (opened := _open_cuda_runner(model, index, precision)):
            self.runner, metadata = opened
            self.takes_device_frames = self.takes_yuv_frames = True
            self.pipeline_depth = PIPELINE_DEPTH
        else:
            from rcnn_train.checkpoint import load_network
            from rcnn_train.model.folding import fold_norms

            network, metadata = load_network(model)
            self.runner = ModuleRunner(fold_norms(network), str(selected_device))
        self.device = torch.cuda.get_device_name(index) if self.on_gpu else "CPU"
        self.metadata = metadata.model_copy(update={"precision": self.runner.precision})
        self.max_batch = self.runner.max_batch

    def infer(self, frames: Sequence[Any], output_names: Sequence[str] = DETECTION_OUTPUTS) -> Outputs:
        """Return the outputs `output_names` for `frames`."""
        return self.runner.infer(frames, output_names)

    def submit(
        self, frames: Sequence[Any], output_names: Sequence[str] = DETECTION_OUTPUTS
    ) -> Callable[[], Outputs]:
        """Start `infer`. Only the GPU's kernels go on after the call has returned."""
        submit = self.runner.submit if self.takes_device_frames else super().submit
        return submit(frames, output_names)

    def allocate_host_buffer(self, byte_count: int) -> np.ndarray:
        """Return pinned memory if the GPU's kernels run the model."""
        if self.takes_device_frames:
            return self.runner.pipeline.pinned.allocate(byte_count)
        return super().allocate_host_buffer(byte_count)

    def expect_frame_size(self, size: Size) -> None:
        """Let the GPU's runner tune and capture that size on its first frame."""
        if self.takes_device_frames:
            self.runner.expect_frame_size(self.metadata.frame_size or size)

    def profile(self, frames: Iterable[np.ndarray]) -> Profile:
        """Time each stage of the network."""
        from rcnn_train.backend.stage_times import install_stopwatch, time_graph_stages

        if isinstance(self.runner, ModuleRunner):
            return Profile("a clock after each module", list(map(install_stopwatch(self.runner), frames)))
        times = [time_graph_stages(self.runner, frame) for frame in frames]
        return Profile("CUDA events around each stage as a graph of its own", times)

    @property
    def compute_dtype(self) -> str:
        """An overflow can change it from one frame to the next."""
        return self.runner.precision

    def close(self) -> None:
        """Free the model."""
        self.runner.close()
