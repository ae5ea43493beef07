"""The detectors that the page offers, and one client's settings."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rcnn_runtime import Detector, RcnnError, sample
from rcnn_runtime.models.source import KINDS, Model
from rcnn_runtime.streams import Result
from rcnn_runtime.streams.processors import filter_classes

MIN_SCORE = 0.05
"""The detectors' threshold. Clients share them, and each client's settings filter their results."""
SAMPLE_LABEL = "Sample: people only"


@contextmanager
def open_detectors(
    models: Sequence[str], backends: Sequence[str], **options: Any
) -> Iterator[dict[str, Detector]]:
    """Yield a detector for each model and backend, by its label. Without `models`, use the sample."""
    models = list(dict.fromkeys(models))
    names = [Path(model).name for model in models]
    if len(set(names)) < len(names):  # Every training run writes a best.safetensors.
        names = [f"{number}. {Path(*Path(model).parts[-2:])}" for number, model in enumerate(models, 1)]
    names = [SAMPLE_LABEL if _is_sample(model) else name for name, model in zip(names, models, strict=True)]
    models_by_name = dict(zip(names, models, strict=True)) or {SAMPLE_LABEL: str(sample.MODEL)}
    backends = list(dict.fromkeys(backends)) or ["auto"]
    with ExitStack() as stack:
        detectors = {}
        for name, model in models_by_name.items():
            only_tensorrt = KINDS.get(Path(model).suffix.lower()) == "engine" and "tensorrt" in backends
            for backend in ["tensorrt"] if only_tensorrt else backends:
                detector = stack.enter_context(Detector(model, backend=backend, score=MIN_SCORE, **options))
                detector(np.zeros((480, 640, 3), np.uint8))  # The first call is slow, and would be timed.
                detectors[f"{name} · {detector.backend.name}"] = detector
        yield detectors


def get_proposal_limit(detector: Detector) -> int:
    """Return the largest number of proposals that `detector` makes for one image."""
    config = detector.config
    return config.search_proposals if config.uses_selective_search else config.rpn_post_nms_top_n_test


def _is_sample(model: str) -> bool:
    return model == "sample" and Model.find(model).source == sample.MODEL


@dataclass(frozen=True)
class DetectionSettings:
    """The state of one client's controls."""

    detector: Detector
    score: float
    classes: tuple[str, ...]
    """Empty means all."""

    @classmethod
    def from_controls(
        cls, detectors: Mapping[str, Detector], model: Any, classes: Any, score: Any
    ) -> "DetectionSettings":
        """Validate the values that the browser sent. Raises `RcnnError` for an invalid model or score."""
        if not isinstance(model, str) or model not in detectors:
            raise RcnnError("Choose a model from the list.")
        if not isinstance(score, int | float) or not MIN_SCORE <= score <= 1:
            raise RcnnError(f"The minimum score must be from {MIN_SCORE} to 1.")
        # Just after a change of model, the filter may still hold the other model's classes.
        selected_names = classes if isinstance(classes, list) else []
        detector = detectors[model]
        return cls(detector, score, tuple(name for name in detector.class_names if name in selected_names))

    def filter_result(self, result: Result) -> Result:
        """Apply the minimum score and the class filter. It is a stream `Processor`."""
        keep_mask = result.detections.confidence >= self.score
        # The limit removes the lowest scores, which matters only if those would be kept.
        limit_reached = result.detections.capped and bool(keep_mask.all())
        result = result.with_detections(replace(result.detections, capped=limit_reached)[keep_mask])
        return filter_classes(result, self.classes) if self.classes else result
