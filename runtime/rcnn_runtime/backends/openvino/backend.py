"""The `openvino` backend: the same ONNX file on a CPU, as the chain of stages in `stages`."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from rcnn_runtime import timing
from rcnn_runtime.backends.base import Backend, Profile
from rcnn_runtime.backends.openvino import roi_fc_reorder, stages
from rcnn_runtime.backends.openvino.compiler import Compiler, drop_pages, get_error_cause, import_openvino
from rcnn_runtime.errors import BackendError
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.int8_weights import narrow_int8_weights
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.media import preprocessing
from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS, PROPOSAL_OUTPUTS, Outputs, concatenate_outputs
from rcnn_runtime.models.source import Model

Values = dict[str, np.ndarray]

SLOW_SECONDS = 0.2
MAX_ROIS_PER_RUN = 352
"""The features of 1,000 are 50 MB, and exist three times over between RoIAlign and the box head."""
_REPORTED_STAGES = {
    "preprocess": timing.PREPROCESS,
    "backbone": timing.BACKBONE_TO_RPN,
    "propose": timing.PROPOSE,
    "roi_align": timing.POOL,
    "head": timing.HEAD,
    "detect": timing.DETECT,
}
# Where RoIAlign and the first layer may be reordered, neither has a time of its own.
_REORDERED_STAGES = dict.fromkeys(("sampling", "cell_head", "roi_align", "head"), timing.POOLED_HEAD)


class OpenVinoBackend(Backend):
    name, device, mixes_sizes = "openvino", "CPU", True

    def __init__(
        self, model: Model, *, device: str = "cpu", precision: str = "auto", mode: str = "latency"
    ) -> None:
        if device not in ("auto", "cpu"):
            raise BackendError(f"the openvino backend runs on the CPU, not on {device}")
        narrow_int8_weights(graph := load_graph(model))
        self.metadata = transforms.get_metadata(graph)
        # An image's tiles finish soonest when they run in parallel.
        compiler = Compiler(model, precision, "throughput" if self.metadata.config.tile_size else mode)
        config = self.metadata.config
        fp32_stages = self.metadata.fp32_stages if precision == "auto" else ()
        backbone_precision, head_precision = (
            "fp32" if name in fp32_stages else compiler.precision for name in ("backbone", "head")
        )
        self._compute_dtype = "fp32" if backbone_precision == head_precision == "fp32" else compiler.precision
        layers: dict[str, tuple[str, Callable[..., Any]]] = {
            "backbone": (
                backbone_precision,
                partial(stages.build_backbone_stage, precision=backbone_precision),
            ),
            "head": (head_precision, partial(stages.build_head_stage, precision=head_precision)),
        }
        operators = {
            "propose": stages.build_propose_stage,
            "roi_align": stages.build_roi_align_stage,
            "detect": stages.build_detect_stage,
        }
        if roi_fc_reorder.is_applicable(graph, config):
            layers["cell_head"] = head_precision, roi_fc_reorder.build_head_stage
            operators["sampling"] = roi_fc_reorder.build_sampling_stage
        self.stages = {
            name: compiler.compile_layers(name, config, stage_precision, partial(build, graph, config))
            for name, (stage_precision, build) in layers.items()
        }
        self.stages |= {
            name: compiler.compile_operator(name, build(config)) for name, build in operators.items()
        }
        self._idle_chains: SimpleQueue[_StageChain] = SimpleQueue()
        for _ in range(compiler.streams):
            self._idle_chains.put(_StageChain(config, self.stages))
        self._pool, self._process = ThreadPoolExecutor(compiler.streams, "rcnn-openvino"), os.getpid()
        # Frames differ in cost, so with only one for each stream the quicker would wait for the slower.
        self.max_batch = 1 if compiler.streams == 1 else 4 * compiler.streams

    @property
    def compute_dtype(self) -> str:
        return self._compute_dtype

    @classmethod
    def check_available(cls, gpu_index: int | None) -> None:
        """Require that OpenVINO loads."""
        import_openvino()

    def _run_frame(self, frame: np.ndarray) -> tuple[Outputs, dict[str, float]]:
        """Return the frame's outputs, and the seconds of each stage that it went through."""
        chain = self._idle_chains.get()
        try:
            return chain.run_frame(frame), chain.seconds
        finally:
            self._idle_chains.put(chain)

    def infer(self, frames: Sequence[np.ndarray], output_names: Sequence[str] = DETECTION_OUTPUTS) -> Outputs:
        """Return the outputs `output_names` for `frames`, which run in parallel."""
        if self.max_batch > 1 and os.getpid() != self._process:  # It would wait for its parent's threads.
            raise BackendError("a Detector in throughput mode does not survive a fork: open one in the child")
        results = (
            map(self._run_frame, frames) if len(frames) == 1 else self._pool.map(self._run_frame, frames)
        )
        return concatenate_outputs([{name: outputs[name] for name in output_names} for outputs, _ in results])

    def profile(self, frames: Iterable[np.ndarray]) -> Profile:
        """Time each compiled model of the chain."""
        frame_times = []
        for _, seconds in map(self._run_frame, frames):
            stage_names = _REPORTED_STAGES | (_REORDERED_STAGES if "sampling" in seconds else {})
            frame_times.append(times := timing.StageTimes())
            for name, duration in seconds.items():
                times[stage_names[name]] = times.get(stage_names[name], 0) + 1000 * duration
        return Profile("a clock around each of the compiled models that it chains", frame_times)

    def close(self) -> None:
        """Stop the threads and free the compiled models."""
        self._pool.shutdown()
        del self._idle_chains, self.stages


class _StageRequest:
    """Runs one compiled stage on arrays in place. `infer` with inputs would look up its ports every time."""

    def __init__(self, compiled: Any) -> None:
        self._request = compiled.create_infer_request()
        self._inputs = [(port.names, port.element_type.to_dtype()) for port in compiled.inputs]
        self._output_names = [port.names for port in compiled.outputs]
        self._tensors: list[Any] = []  # They own the inputs' memory, which the request only points to.

    def compute_values(self, values: Values) -> None:
        """Read the stage's inputs from `values`, and add its outputs, which the next run overwrites."""
        # A port also takes the names of the nodes beside it that were optimised away.
        arrays = (
            np.require(values[min(names & values.keys())], dtype, ("C", "W")) for names, dtype in self._inputs
        )
        self._tensors = [import_openvino().Tensor(array, shared_memory=True) for array in arrays]
        try:
            self._request.set_input_tensors(dict(enumerate(self._tensors)))
            results = self._request.infer(share_outputs=True)
        except RuntimeError as error:
            raise BackendError(f"OpenVINO failed: {get_error_cause(error)}") from error
        for names, array in zip(self._output_names, results.to_dict().values(), strict=True):
            values.update(dict.fromkeys(names, array))


class _StageChain:
    """One frame at a time through the stages. Each reads the buffers of the earlier ones in place."""

    def __init__(self, config: ModelConfig, compiled: dict[str, Any]) -> None:
        self._config, self._compiled = config, compiled
        self._requests = {name: _StageRequest(stage) for name, stage in compiled.items()}
        self._stages_not_yet_run = set(compiled)
        self.seconds: dict[str, float] = {}
        if "cell_head" not in compiled:
            # Its weights exist twice while they are copied: better now than beside a frame's buffers.
            shape = (1, config.pyramid_channels, config.roi_size, config.roi_size)
            self._run_stages({"pooled": np.zeros(shape, np.float32), "order": np.zeros(1, np.int64)}, "head")

    def run_frame(self, frame: np.ndarray) -> Outputs:
        start, sizes = time.perf_counter(), self._config.compute_sizes(Size.from_image(frame))
        values = {
            "pixels": preprocessing.preprocess_frame(frame, self._config, sizes),
            "sizes": sizes.to_array(),
        }
        self.seconds = {"preprocess": time.perf_counter() - start}
        self._run_stages(values, "backbone", "propose")
        rois = values["rois"].copy()
        proposals = {name: values[name].copy() for name in PROPOSAL_OUTPUTS}
        if not len(rois):
            scores = np.zeros((1, self._config.box_detections_per_img), np.float32)
            empty = (
                np.zeros((*scores.shape, 4), np.float32),
                scores,
                scores.astype(np.int32),
                np.zeros(1, np.int32),
            )
            return dict(zip(DETECTION_OUTPUTS, empty, strict=True)) | proposals
        plan = None
        if "sampling" in self._requests:
            values |= roi_fc_reorder.group_rois(rois)
            self._run_stages(values, "sampling")
            plan = roi_fc_reorder.plan_products(self._config, values["sampled"], len(rois))
        if plan:
            values |= plan
            self._run_stages(values, "cell_head")
        else:
            values |= self._predict_rois(values, rois)
        self._run_stages(values, "detect")
        return {name: values[name].copy() for name in DETECTION_OUTPUTS} | proposals

    def _predict_rois(self, values: Values, rois: np.ndarray) -> Values:
        parts: dict[str, list[np.ndarray]] = {"roi_logits": [], "roi_deltas": []}
        for chunk in np.array_split(rois, -(-len(rois) // MAX_ROIS_PER_RUN)):
            values["rois"] = chunk
            self._run_stages(values, "roi_align", "head")
            for name, part in parts.items():
                part.append(values[name].copy())
        return {name: np.concatenate(part) for name, part in parts.items()}

    def _run_stages(self, values: Values, *names: str) -> None:
        for name in names:
            start = time.perf_counter()
            self._requests[name].compute_values(values)
            # A first run copies the weights into the kernels' own layout. Later ones read only the biases,
            # but those bring back the pages around them, which a slow stage can afford to drop again.
            if name in self._stages_not_yet_run or time.perf_counter() - start > SLOW_SECONDS:
                self._stages_not_yet_run.discard(name)
                drop_pages(self._compiled[name])
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
