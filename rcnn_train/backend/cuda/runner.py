"""From frames to detections on a GPU: an upload, a resize, one graph launch and one small copy back."""

import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from onnx import ModelProto

from rcnn_runtime.backends.fp16 import TRIAL_SIZE, exceeds_fp16, report_overflow
from rcnn_runtime.cuda.frames import DeviceFrame
from rcnn_runtime.cuda.pipeline import Frame, Launch, Pipeline
from rcnn_runtime.errors import BackendError, get_first_line
from rcnn_runtime.graph.transforms import get_metadata
from rcnn_runtime.media.synthetic import make_synthetic_image
from rcnn_runtime.models.config import ModelConfig, Size
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS, Outputs, concatenate_outputs
from rcnn_train.backend.cuda.buffers import BatchBuffers
from rcnn_train.backend.cuda.layers import MAX_FRAMES
from rcnn_train.backend.cuda.lowering import lower_graph
from rcnn_train.backend.cuda.network import Methods, Network
from rcnn_train.backend.cuda.operators import Buffers
from rcnn_train.backend.cuda.session import Session, use_strict_fp32
from rcnn_train.backend.cuda.tuning import load_methods, tune_methods

MAX_PLANS = 64
# Each kind of preparation waits until a shape has come so often that it is likely to repay its cost.
CAPTURE_AFTER_RUNS = 3
BATCH_AFTER_FRAMES = 32
"""Until then a size runs frame by frame, because a group needs a graph of its own."""
TUNE_AFTER_FRAMES = 1000


@dataclass(eq=False)
class Plan:
    """How one batch size and padded size run, whatever the frames' own size."""

    tensors: Buffers
    run_count: int = 0
    methods: Methods | None = None
    """None until the shape has been tuned."""
    graph: Any = None


class CudaRunner:
    """Runs a whole ONNX graph. Any thread may call it.

    With the precision `auto` it runs fp16 unless that overflows; `self.precision` is the one in use.
    """

    max_batch = 2 * MAX_FRAMES

    def __init__(self, graph: ModelProto, *, device: torch.device, precision: str) -> None:
        self.config, layers = get_metadata(graph).config, lower_graph(graph)
        self.session = Session(device)
        self.pipeline = Pipeline(self.session.gpu, self.session.stream)
        self._close_pipeline = weakref.finalize(self, self.pipeline.close)
        self.plans: OrderedDict[tuple[int, Size], Plan] = OrderedDict()
        self._buffers: dict[int, BatchBuffers] = {}
        self._frame_counts: Counter[Size] = Counter()
        self._expected_sizes: set[Size] = set()
        self._lock = threading.RLock()
        self._fp32_layers = layers if precision == "auto" else None
        self.precision = "fp16" if precision == "auto" else precision
        with self.use_torch():
            self.network = Network(layers, self.config, self.session, self.precision)
            overflows = self.precision == "fp16" and exceeds_fp16(self._measure_peak(), precision)
        if overflows:
            self._fall_back_to_fp32("this model's values")

    def submit(
        self, frames: Sequence[Frame], output_names: Sequence[str] = DETECTION_OUTPUTS
    ) -> Callable[[], Outputs]:
        """Enqueue `frames` of one size, and return a function that waits for the outputs `output_names`."""
        waits = [self._submit_group(group, output_names) for group in self._split_groups(frames)]
        return lambda: concatenate_outputs([wait() for wait in waits])

    def infer(self, frames: Sequence[Frame], output_names: Sequence[str] = DETECTION_OUTPUTS) -> Outputs:
        """Return the outputs `output_names` for `frames` of one size."""
        return self.submit(frames, output_names)()

    def expect_frame_size(self, size: Size) -> None:
        """Prepare frames of `size` fully from their first run."""
        self._expected_sizes.add(self.config.compute_sizes(size).padded)

    def close(self) -> None:
        """Finish the batches in flight, and free the GPU's memory."""
        with self._lock:
            if self._close_pipeline.alive:
                self._close_pipeline()
                with self.session.current():
                    self._drop_plans()
                    del self.network, self._fp32_layers
                    self.session.close()

    @contextmanager
    def use_torch(self) -> Iterator[None]:
        """The state that PyTorch's calls need. The launch of a captured graph needs none of it."""
        # A capture makes tensors that all of PyTorch's graphs share. Made in inference mode, they would break
        # any graph that the program captures outside it.
        with self.session.current(), torch.inference_mode(False), torch.no_grad(), use_strict_fp32():
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise BackendError(
                    f"the GPU's memory is full: {get_first_line(error).split('. GPU')[0]}"
                ) from error

    def _get_padded_size(self, frame: Frame) -> Size:
        return self.config.compute_sizes(Size(frame.shape[1], frame.shape[0])).padded

    def _split_groups(self, frames: Sequence[Frame]) -> list[Sequence[Frame]]:
        """The frames of each graph launch. A group is uploaded while the one before it is computed."""
        grouped_count = len(frames) - len(frames) % MAX_FRAMES
        if grouped_count:
            padded = self._get_padded_size(frames[0])
            if padded not in self._expected_sizes and self._frame_counts[padded] < BATCH_AFTER_FRAMES:
                grouped_count = 0
        # The rest runs frame by frame, because each group size needs its own graph and tuning.
        groups = [frames[start : start + MAX_FRAMES] for start in range(0, grouped_count, MAX_FRAMES)]
        return groups + [[frame] for frame in frames[grouped_count:]]

    def _submit_group(self, frames: Sequence[Frame], output_names: Sequence[str]) -> Callable[[], Outputs]:
        padded = self._get_padded_size(frames[0])
        with self._lock, self.session.gpu.current():
            plan = self._get_plan(len(frames), padded)
            self._frame_counts[padded] += len(frames)
            plan.run_count += 1
            buffers, precision = self._buffers[len(frames)], self.precision
            is_hot = padded in self._expected_sizes or plan.run_count * len(frames) >= TUNE_AFTER_FRAMES
            if plan.graph and (plan.methods is not None or not is_hot):
                enqueue = partial(self.pipeline.launch_graph, plan.graph.raw_cuda_graph_exec())
            else:
                enqueue = partial(self._run_and_prepare, plan, is_hot)
            launch = Launch(enqueue, buffers.results.data_ptr(), buffers.results.nbytes)
            batch = self.pipeline.submit(
                frames, partial(self._preprocess_frames, self.config, plan.tensors, launch)
            )
            # The pipeline downloads only the detections. The rest is read before the next batch replaces it.
            others = {}
            for name in set(output_names).difference(DETECTION_OUTPUTS):
                batch.wait()
                others[name] = plan.tensors[name].to("cpu", copy=True).numpy()

        def wait_for_outputs() -> Outputs:
            if detections := buffers.parse_results(batch.wait()):
                outputs = detections | others
                return {name: outputs[name] for name in output_names}
            with self._lock:
                if not self._close_pipeline.alive:
                    raise BackendError(
                        "a frame overflowed fp16, and the model was closed before it could run again"
                    )
                if self.precision == precision:
                    self._fall_back_to_fp32("this model's values in a frame")
                return self.infer(frames, output_names)

        return wait_for_outputs

    def _preprocess_frames(
        self, config: ModelConfig, tensors: Buffers, launch: Launch, frames: list[DeviceFrame]
    ) -> Launch:
        self.network.kernels.preprocess(
            config, frames, tensors["images"], tensors["sizes"], self.session.stream
        )
        return launch

    def _get_plan(self, batch: int, padded: Size) -> Plan:
        if (batch, padded) not in self.plans:
            with self.use_torch():
                if batch not in self._buffers:
                    self._buffers[batch] = BatchBuffers(self.session, self.network, batch)
                self.plans[batch, padded] = Plan(self._buffers[batch].get_tensors(padded))
                if len(self.plans) > MAX_PLANS:
                    self.pipeline.synchronize()
                    self.plans.popitem(last=False)
        self.plans.move_to_end((batch, padded))
        return self.plans[batch, padded]

    def _run_and_prepare(self, plan: Plan, is_hot: bool) -> None:
        """Run the network step by step, and tune and capture it if its shape has come often enough."""
        network, captures = self.network, is_hot or plan.run_count >= CAPTURE_AFTER_RUNS
        with self.use_torch():
            methods = load_methods(network, plan.tensors) if captures else None
            if methods is None and is_hot:
                methods = tune_methods(network, plan.tensors, self.session)
            # cuDNN and cuBLAS set up for each thread and shape on first use, which a capture forbids.
            network.run(plan.tensors, methods or {})
            if captures:
                graphs = [other.graph for other in self.plans.values() if other.graph]
                graph = self.session.capture(
                    partial(network.run_in_branches, plan.tensors, methods or {}), graphs
                )
                if plan.graph:
                    self.pipeline.synchronize()
                plan.graph, plan.methods = graph, methods
        if is_hot:
            self.session.release_memory()  # The graph does not use the memory of the runs before it.

    def _measure_peak(self) -> float:
        """The largest magnitude in any layer, for a synthetic image."""
        size = Size(
            *(
                min(side, limit)
                for side, limit in zip(TRIAL_SIZE, self.config.compute_sizes(TRIAL_SIZE).padded, strict=True)
            )
        )
        config = self.config.with_changes({"min_size": min(size), "max_size": max(size)})
        buffers = self._buffers[1] = BatchBuffers(self.session, self.network, 1)
        tensors, peaks = buffers.get_tensors(size), []
        launch = Launch(
            lambda: peaks.append(self.network.measure_peak(tensors)), buffers.results.data_ptr(), 1
        )
        self.pipeline.submit(
            [make_synthetic_image(size)], partial(self._preprocess_frames, config, tensors, launch)
        ).wait()
        return peaks[0]

    def _fall_back_to_fp32(self, subject: str) -> None:
        """Go on in fp32, unless fp16 was asked for by name."""
        report_overflow(subject, can_fall_back=self._fp32_layers is not None)
        assert self._fp32_layers
        with self.use_torch():
            self.pipeline.synchronize()
            self._drop_plans()
            self.network = Network(self._fp32_layers, self.config, self.session, "fp32")
            self.precision, self._fp32_layers = "fp32", None

    def _drop_plans(self) -> None:
        self.plans.clear()
        self._buffers.clear()
