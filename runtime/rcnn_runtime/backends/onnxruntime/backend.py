"""The `onnxruntime` backend, on its CPU or CUDA provider."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from rcnn_runtime.backends.base import Backend, Profile, parse_gpu_index
from rcnn_runtime.backends.fp16 import TRIAL_SIZE, exceeds_fp16, report_overflow
from rcnn_runtime.backends.onnxruntime import profiling
from rcnn_runtime.backends.onnxruntime.session import CPU, CUDA, get_gpu_providers, open_session
from rcnn_runtime.cuda.device_info import list_gpu_names
from rcnn_runtime.cuda.install_hint import format_gpu_install_hint
from rcnn_runtime.errors import BackendError, ModelError, get_first_line
from rcnn_runtime.graph import overflow, transforms
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.media.synthetic import make_synthetic_image
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS, PROPOSAL_OUTPUTS, Outputs
from rcnn_runtime.models.source import Model


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    _session: Any

    def __init__(
        self, model: Model, *, device: str = "cpu", precision: str = "auto", mode: str = "latency"
    ) -> None:
        index = parse_gpu_index(device)
        self.on_gpu = index is not None
        self.device = "CPU" if index is None else list_gpu_names()[index]
        self._model, self._providers = model, [CPU] if index is None else get_gpu_providers(index)
        graph = load_graph(model)
        can_convert = transforms.get_metadata(graph).precision == "fp32" and not transforms.is_inlined(graph)
        # It is kept until a frame overflows, because the file may have been replaced by then.
        self._fp32_graph = load_graph(model) if self.on_gpu and precision == "auto" and can_convert else None
        peak = self._run_trial(load_graph(model)) if self.on_gpu else 0
        if self._fp32_graph and exceeds_fp16(peak, "auto"):
            self._fall_back_to_fp32("this model's values")
        else:
            if precision == "fp16" or self._fp32_graph:
                transforms.convert_to_fp16(graph)
            file_precision = transforms.get_metadata(graph).precision
            if precision not in ("auto", file_precision):
                raise BackendError(f"{model.source} is {file_precision}: export it again for {precision}")
            if file_precision == "fp16" and exceeds_fp16(peak, "fp16"):
                self._fall_back_to_fp32("this model's values")
            self._load_graph(graph)
        self.device += f" ({self._session.get_providers()[0]})"
        self.max_batch = 4 if self.on_gpu else 1

    def infer(self, frames: Sequence[np.ndarray], output_names: Sequence[str] = DETECTION_OUTPUTS) -> Outputs:
        """Return the outputs `output_names` for `frames`, in fp32 from then on if they overflow fp16."""
        checksums = [overflow.CHECKSUMS] if self.metadata.precision == "fp16" else []
        feed = {"frames": frames[0][None] if len(frames) == 1 else np.stack(frames)}
        try:
            results = self._session.run([*output_names, *checksums], feed)
        except Exception as error:
            raise BackendError(f"ONNX Runtime failed on {self.device}: {get_first_line(error)}") from error
        if checksums and not np.isfinite(results.pop()).all():
            self._fall_back_to_fp32("this model's values in a frame")
            return self.infer(frames, output_names)
        return dict(zip(output_names, results, strict=True))

    def profile(self, frames: Iterable[np.ndarray]) -> Profile:
        """Time `frames` in sessions of their own, which replace this backend's."""
        self.close()
        graph = load_graph(self._model)
        if self.metadata.precision == "fp16":
            transforms.convert_to_fp16(graph)
        if self.on_gpu:
            times = profiling.profile_by_prefix(graph, frames, self._providers)
            return Profile("the graph cut after each stage, less the cut before", times)
        times = profiling.profile_by_layer(graph, frames)
        return Profile("ONNX Runtime's profiler, each layer traced to its stage", times)

    def close(self) -> None:
        """Free the session."""
        self._session = self._fp32_graph = None

    def _open_checked_session(self, graph: onnx.ModelProto) -> Any:
        try:
            session = open_session(graph, self._providers)
        except Exception as error:  # Its exceptions share no base class.
            error_type = BackendError if self.on_gpu else ModelError
            raise error_type(
                f"ONNX Runtime cannot load {self._model.source}: {get_first_line(error)}"
            ) from error
        if self.on_gpu and CUDA not in session.get_providers():
            raise BackendError(f"ONNX Runtime cannot load CUDA's libraries: {format_gpu_install_hint()}")
        return session

    def _run_trial(self, graph: onnx.ModelProto) -> float:
        """Run a synthetic frame, and return the largest magnitude in any layer.

        From 1.28 the CUDA provider starts without cuDNN, and fails only at its first convolution.
        """
        frame = make_synthetic_image(transforms.get_metadata(graph).frame_size or TRIAL_SIZE)
        overflow.add_peak_output(graph)
        session = self._open_checked_session(graph)
        try:
            return float(session.run([overflow.PEAKS], {"frames": frame[None]})[0].max())
        except Exception as error:
            raise BackendError(
                f"ONNX Runtime fails on its first frame ({get_first_line(error)}). "
                f"If it lacks cuDNN, {format_gpu_install_hint()}"
            ) from error

    def _load_graph(self, graph: onnx.ModelProto) -> None:
        self.metadata = transforms.get_metadata(graph)
        transforms.add_outputs(graph, PROPOSAL_OUTPUTS)
        if self.metadata.precision == "fp16":
            overflow.add_checksum_output(graph)
        self._session = self._open_checked_session(graph)

    def _fall_back_to_fp32(self, subject: str) -> None:
        report_overflow(subject, can_fall_back=self._fp32_graph is not None)
        assert self._fp32_graph
        self._load_graph(self._fp32_graph)
        self._fp32_graph = None
