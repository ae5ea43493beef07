"""Benchmarks the backends sequentially, each in new subprocesses, and builds the report."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rcnn_runtime.backends.registry import PRECISIONS, Candidate
from rcnn_runtime.cuda import device_info
from rcnn_runtime.diagnostics import system_info
from rcnn_runtime.diagnostics.benchmark import tasks
from rcnn_runtime.diagnostics.benchmark.frames import FrameRecorder
from rcnn_runtime.diagnostics.benchmark.statistics import MIN_RUNS_FOR_P99
from rcnn_runtime.errors import BackendError
from rcnn_runtime.log import log
from rcnn_runtime.models.source import Model
from rcnn_runtime.system.subprocess_runner import PartialResults, SubprocessResult, run_in_subprocess

FORMAT_VERSION = 1
SYSTEM_INFO_TIMEOUT = 60
_METRIC_KEYS = ("runs_on", "precision", "frame_size", "latency", "throughput", "stages", "scene")


class BenchmarkOptions(NamedTuple):
    """How each backend is measured."""

    detector_options: dict[str, Any]
    """Keyword arguments of `Detector`."""
    seconds: float
    """The minimum duration of the latency measurement."""
    min_runs: int
    cold_start: bool
    """Whether to start with an empty cache, and report that start-up too."""
    timeout: float
    """The seconds that a subprocess may take in addition to twice `seconds`."""


def run_benchmark(
    model: Model, recorder: FrameRecorder, candidates: Sequence[Candidate], options: BenchmarkOptions
) -> dict[str, Any]:
    """Measure `model` on each of `candidates` with the frames of `recorder`, and return the JSON report.

    Raises:
        BackendError: No candidate could be measured.
    """
    if (precision := options.detector_options["precision"]) not in PRECISIONS:
        raise BackendError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    queries: dict[str, system_info.Query] = {
        "system": system_info.get_platform_info,
        "packages": system_info.get_package_versions,
    }
    if any(candidate.gpu_index is not None for candidate in candidates):
        queries |= {"gpus": device_info.describe_gpus, "driver": device_info.describe_driver}
    entries, attempted, unavailable = [], [], []
    with TemporaryDirectory(prefix="rcnn-") as directory:
        frame_paths, source = recorder.save_frames(Path(directory))
        info, failures = system_info.collect_system_info(queries, SYSTEM_INFO_TIMEOUT)
        for candidate in candidates:
            entry = candidate._asdict() | dict.fromkeys((*_METRIC_KEYS, "start_s", "memory_mib"))
            entry |= {"status": "unusable", "reason": None, "warnings": []}
            entries.append(entry)
            if reason := candidate.explain_unsupported_model(model):
                entry["reason"] = reason
            elif reason := candidate.explain_missing_requirement(len(info.get("gpus", ()))):
                entry["reason"] = reason
                unavailable.append(entry)
            else:
                attempted.append(entry)
                entry |= _measure_backend(model, candidate, frame_paths, options)
    if not (measured := [entry for entry in entries if entry["latency"]]):
        # The last candidate runs on the CPU, so its reason is more informative than a missing GPU.
        last_entry = (attempted or unavailable or entries)[-1]
        raise BackendError("{backend} on {device}: {reason}".format(**last_entry))
    warnings = [f"The query for {key} failed: {failure}" for key, failure in failures.items()]
    warnings += _list_caveats(source, measured)
    report: dict[str, Any] = {"format": FORMAT_VERSION, "source": source, "machine": info}
    return report | {"backends": entries, "warnings": warnings}


def _measure_backend(
    model: Model, candidate: Candidate, frame_paths: list[Path], options: BenchmarkOptions
) -> dict[str, Any]:
    """Run one subprocess that fills the cache, then measure a second that uses it."""
    log.info("Timing %s", candidate)
    detector_options, seconds, min_runs, cold_start, timeout = options
    paths = list(map(str, frame_paths))
    job = tasks.BenchmarkJob(*candidate, str(model.source), detector_options, paths, seconds, min_runs)
    with TemporaryDirectory(prefix="rcnn-") as empty_cache:
        # Otherwise selective search would cache each frame's proposals, and take no time on a repeated frame.
        environment = {"RCNN_SEARCH_CACHE_MIB": "0"} | ({"RCNN_CACHE": empty_cache} if cold_start else {})

        def run_task(task: Callable[..., PartialResults]) -> tuple[SubprocessResult, float | None]:
            """Return the task's result, and the seconds from launching it to its first detections."""
            start_time = time.monotonic()
            result = run_in_subprocess(task, *job, timeout=timeout + 2 * seconds, environment=environment)
            ready_time = result.results.get("ready")
            return result, ready_time and round(ready_time - start_time, 3)

        (startup, failure, _), cold_seconds = run_task(tasks.measure_startup)
        if failure or "unusable" in startup:
            return {"status": "failed" if failure else "unusable", "reason": failure or startup["unusable"]}
        (metrics, failure, warnings), cached_seconds = run_task(tasks.measure_performance)
    cold_peak = startup["peak"] if cold_start else None
    memory_bytes = {"peak": metrics.get("peak"), "cold_peak": cold_peak, "gpu": metrics.get("gpu_bytes")}
    return {key: metrics.get(key) for key in _METRIC_KEYS} | {
        "status": "failed" if failure else "ok",
        "reason": failure,
        "start_s": {"cold": cold_seconds if cold_start else None, "cached": cached_seconds},
        "memory_mib": {key: size and round(size / 2**20, 1) for key, size in memory_bytes.items()},
        "warnings": warnings,
    }


def _list_caveats(source: dict[str, Any], entries: list[dict[str, Any]]) -> list[str]:
    """Return warnings about conditions that make the measured `entries` incomplete or unrepresentative."""
    caveats = []
    if any(entry["latency"]["p99_ms"] is None for entry in entries):
        caveats.append(f"A p99 needs {MIN_RUNS_FOR_P99} runs: set runs to {MIN_RUNS_FOR_P99} or more.")
    scenes = [entry["scene"] for entry in entries if entry["scene"]]
    for key, stages in (("proposals", "RoIAlign, the box head and Detect"), ("detections", "Detect")):
        if any(not scene[key] for scene in scenes):
            hint = "use a source that shows the model's classes"
            caveats.append(f"The frames gave no {key}, so {stages} may take longer in a real scene: {hint}.")
            break
    if len(source["sizes"]) > 1:
        caveats.append(
            f"The frames have {len(source['sizes'])} sizes, so the timings include adapting to each. "
            "A camera's frames have one."
        )
    fixed_size = [entry for entry in entries if entry["frame_size"]]
    if letterboxed := [entry for entry in fixed_size if [entry["frame_size"]] != source["sizes"]]:
        names = ", ".join(dict.fromkeys(entry["backend"] for entry in letterboxed))
        sizes = " or ".join(dict.fromkeys("{}x{}".format(*entry["frame_size"]) for entry in letterboxed))
        hint = "A model exported or built for the frames' size avoids that."
        caveats.append(f"On {names} the frames are first letterboxed to {sizes}. {hint}")
    min_runs, frame_count = min(entry["latency"]["runs"] for entry in entries), source["frames"]
    if min_runs < frame_count:
        hint = f"set runs to {frame_count} to measure all of them"
        caveats.append(f"A backend ran only {min_runs} of the {frame_count} frames: {hint}.")
    return caveats
