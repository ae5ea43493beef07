"""Optimizes a model: loads it, reads the images, runs the search, checks the result and writes it."""

import math
from collections import Counter
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path

import numpy as np

from rcnn_export.destination import check_destination, write_model
from rcnn_export.optimize.evaluation.accuracy import AccuracyEvaluator, letterbox_frames, shift_frame
from rcnn_export.optimize.evaluation.latency import LatencyEstimator, LatencyMeter, compute_layer_costs
from rcnn_export.optimize.evaluation.samples import MIN_IMAGES, ImageSets, ImageSource, select_evenly
from rcnn_export.optimize.graph import Graph
from rcnn_export.optimize.report import TABLE_HEADER, OptimizationReport, format_step
from rcnn_export.optimize.search.candidate_builder import CandidateBuilder
from rcnn_export.optimize.search.greedy import GreedySearch, Step
from rcnn_runtime.errors import ModelError, RcnnError
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.loader import load_graph
from rcnn_runtime.log import log
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.installation import require_extra

MACS_PER_SET, IMAGE_COUNT_RANGE = 1e12, (48, 128)
"""A set's default size is the image count that costs the source this many MACs, within the range."""
MAX_VIEW_COUNT = 300
"""The same cost limits the validation images with their shifted copies, and so does this."""
TIMING_FRAME_COUNT = 3
MAX_CALIBRATION_SHIFT = 16
DISTILL_MINUTES = 10.0


def run_optimization(
    model: Model,
    data: ImageSource,
    out: Path,
    *,
    max_drop: float = 1.0,
    target: str | None = None,
    size: Size | None = None,
    distill: bool = False,
    distill_minutes: float | None = None,
    pictures: int | None = None,
    include_trained: bool = False,
    backend: str = "auto",
    device: str = "auto",
) -> OptimizationReport:
    """Write to `out` the fastest model found that loses at most `max_drop` points of COCO AP on `data`.

    The options are those of `rcnn_edge.optimize_model`.
    """
    if not 0 <= max_drop <= 100:
        raise RcnnError(f"max_drop must be from 0 to 100 AP points, not {max_drop}")
    if distill_minutes is not None and not 0 < distill_minutes < math.inf:
        raise RcnnError(f"distill_minutes must be above 0, not {distill_minutes}")
    if pictures is not None and pictures < MIN_IMAGES:
        raise RcnnError(f"pictures must be at least {MIN_IMAGES}, not {pictures}")
    if target is not None and (backend, device) != ("auto", "auto"):
        raise RcnnError("the target option estimates speeds, so backend and device must be auto")
    if backend == "torch":
        raise RcnnError("the result is an ONNX file, which the torch backend does not run")
    model.check_exportable()
    check_destination(out, ".onnx", split=False, inputs=model.list_files())
    latency = LatencyMeter(backend, device) if target is None else LatencyEstimator(target)
    minutes = distill_minutes or DISTILL_MINUTES
    if distill := distill or distill_minutes is not None:
        with require_extra("export", "Distillation"):
            distillation = import_module("rcnn_export.optimize.passes.distillation")
        training_device = distillation.select_training_device(device)

    with write_model(out, ".onnx", split=False) as temporary_path, closing(latency):
        source = _load_source(model, size)
        size = source.metadata.frame_size
        if not include_trained:
            data.exclude_training_images(source.metadata.training_images)
        if source.config.tile_size:
            log.info(
                "The model detects in %s tiles, so each tile counts as an image.", source.config.tile_size
            )
            data.use_tiles(source.config)
        image_limit = _compute_image_limit(source, data)
        images = data.read_images(pictures or int(np.clip(image_limit, *IMAGE_COUNT_RANGE)), size)
        counts = len(images.calibration), len(images.validation)
        reference = "the source's detections (no labels)" if images.labels is None else "their labels"
        log.info("Calibrating on %d images and validating on %d others, against %s.", *counts, reference)
        max_view_count = pictures or max(min(image_limit, MAX_VIEW_COUNT), images.max_count)
        evaluator = AccuracyEvaluator(source, images.validation, images.labels, max_view_count)
        builder = CandidateBuilder(source, _prepare_calibration_frames(source, images))
        timing_frames = _select_timing_frames(letterbox_frames(images.validation, source, size))
        search = GreedySearch(builder, evaluator, latency, timing_frames, max_drop, _log_step)
        log.info("Speeds are %s.\n%s", latency.description, TABLE_HEADER)
        search.run_search()
        if distill:
            log.info("Distilling on %s for about %g minutes.", training_device, minutes)
            search.run_distillation(60 * minutes, training_device)
        (step, graph), accuracy = search.accepted[-1], search.final_accuracy
        source_seconds, seconds = search.steps[0].seconds, step.seconds
        if isinstance(latency, LatencyMeter) and graph is not source:
            with suppress(RcnnError):  # It ran in the final check, and the search's own times remain.
                source_seconds, seconds = latency.compare_with_source(latency.open_candidate(graph))
        temporary_path.write_bytes(graph.to_model().SerializeToString())
    caveats = evaluator.list_caveats(accuracy, max_drop)
    timing = source_seconds, seconds, latency.is_measured, latency.description
    return OptimizationReport(search.steps, accuracy, *timing, max_drop, *counts, caveats)


def _log_step(step: Step) -> None:
    log.info("%s", format_step(step))


def _load_source(model: Model, size: Size | None) -> Graph:
    graph = load_graph(model)
    metadata = transforms.get_metadata(graph)
    if metadata.quantized:
        raise ModelError(f"{model.source} is int8 already: give the model that it was made from")
    if transforms.is_inlined(graph) or metadata.precision != "fp32":
        raise ModelError(f"{model.source} must be exported in fp32, and not inlined, to be optimized")
    metadata.report_assumptions()
    size = metadata.config.select_frame_size(size or metadata.frame_size)
    metadata = metadata.model_copy(update={"assumed": (), "fp32_stages": (), "frame_size": size})
    transforms.rebuild_from_metadata(graph, metadata)
    return Graph.from_model(graph)


def _compute_image_limit(source: Graph, data: ImageSource) -> int:
    (frame,) = letterbox_frames([data.read_first_image()], source, source.metadata.frame_size)
    macs = sum(cost.macs for cost in compute_layer_costs(source, frame).values())
    return int(MACS_PER_SET / macs)


def _prepare_calibration_frames(source: Graph, images: ImageSets) -> list[np.ndarray]:
    """Return the calibration images, shuffled, with up to one shifted copy of each to reach `max_count`."""
    random = np.random.default_rng(0)
    frames = letterbox_frames(images.calibration, source, source.metadata.frame_size)
    for frame in select_evenly(frames, max(images.max_count - len(frames), 0)):
        shift = random.uniform(-MAX_CALIBRATION_SHIFT, MAX_CALIBRATION_SHIFT, 2)
        frames.append(shift_frame(frame, source, shift.tolist())[0])
    return [frames[index] for index in random.permutation(len(frames))]


def _select_timing_frames(frames: list[np.ndarray]) -> list[np.ndarray]:
    """Return up to `TIMING_FRAME_COUNT` frames of the most common size."""
    ((shape, _),) = Counter(frame.shape for frame in frames).most_common(1)
    return select_evenly([frame for frame in frames if frame.shape == shape], TIMING_FRAME_COUNT)
