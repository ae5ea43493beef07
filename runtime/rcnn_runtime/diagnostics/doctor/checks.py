"""Checks one backend against the reference detections, in a subprocess."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rcnn_runtime import sample
from rcnn_runtime.backends.registry import Candidate
from rcnn_runtime.diagnostics.candidates import UnusableError, open_candidate
from rcnn_runtime.errors import MissingExtraError
from rcnn_runtime.log import log
from rcnn_runtime.system.subprocess_runner import PartialResults, run_in_subprocess

BUILD_TIMEOUT_FACTOR = 10
"""Multiplies the timeout of a backend that first builds an engine."""


def check_backend(candidate: Candidate, gpu_count: int, timeout: float) -> dict[str, Any]:
    """Run the bundled sample on `candidate`, for at most `timeout` seconds.

    Returns:
        An entry of the report's `backends`. Its `status` is `ok`, `wrong`, `failed` or `unusable`, and its
        `detail` gives the match rate or the reason.
    """
    entry: dict[str, Any] = candidate._asdict() | {"precision": None, "warnings": []}
    if reason := candidate.explain_missing_requirement(gpu_count):
        return entry | {"status": "unusable", "detail": reason}
    builds_engine = candidate.builds_engine
    log.info("Checking %s%s", candidate, ": the first engine build takes minutes" if builds_engine else "")
    timeout *= BUILD_TIMEOUT_FACTOR if builds_engine else 1
    results, failure, warnings = run_in_subprocess(_run_check, *candidate, timeout=timeout)
    entry |= results | {"warnings": warnings}
    return entry | {"status": "failed", "detail": failure} if failure else entry


def _run_check(backend: str, device: str) -> PartialResults:
    from rcnn_runtime.diagnostics.doctor import reference

    candidate, frames = Candidate(backend, device), reference.read_frames()
    with TemporaryDirectory() as directory:
        try:
            model_path = sample.MODEL
            if candidate.builds_engine:
                model_path = _write_fixed_size_sample(frames[0].shape, Path(directory, "sample.onnx"))
            detector = open_candidate(candidate, str(model_path), score=None)
        except (UnusableError, MissingExtraError) as error:
            yield {"status": "unusable", "detail": " ".join(str(error).splitlines())}
            return
        with detector:
            detections, compute_dtype = detector(frames), detector.backend.compute_dtype
    passed, detail = reference.check_detections(detections, compute_dtype)
    yield {"status": "ok" if passed else "wrong", "precision": compute_dtype, "detail": detail}


def _write_fixed_size_sample(frame_shape: tuple[int, ...], path: Path) -> Path:
    """Write the sample for frames of one shape. At another size, letterboxing would change the detections."""
    from rcnn_runtime.graph import loader, transforms
    from rcnn_runtime.models.config import Size

    graph = loader.read_graph([sample.MODEL])
    transforms.fix_input_shape(graph, Size(frame_shape[1], frame_shape[0]))
    path.write_bytes(graph.SerializeToString())
    return path
