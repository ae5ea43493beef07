"""The result of a search, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rcnn_export.optimize.evaluation.scoring import AccuracyResult
from rcnn_export.optimize.search.greedy import ACCEPTED, SOURCE, Step

JSON_VERSION = 1
TABLE_HEADER = f"{'Step':<44}{'ms':>9}{'Gain':>8}{'AP':>8}{'Lost':>14}{'At most':>9}"


def format_step(step: Step) -> str:
    """Return the row of `step` in the table under `TABLE_HEADER`."""
    scores = ""
    if step.accuracy:
        ap, points, error = step.accuracy.reported
        scores = f"{ap:8.2f}{points:+8.2f} ±{error:4.2f}{step.accuracy.search_bound:9.2f}"
    outcome = "" if step.outcome == SOURCE else step.outcome
    return f"{step.title:<44}{1000 * step.seconds:9.2f}{step.speedup:7.2f}×{scores:<31}  {outcome}".rstrip()


@dataclass(frozen=True)
class OptimizationReport:
    """What the search tried, and how the written model compares with the source.

    Attributes:
        steps: The source, then every step that was tried.
        accuracy: The written model's AP drop.
        source_seconds, seconds: The time per frame of the source, and of the written model.
        is_measured: Whether the times were measured, and not estimated.
        latency_description: Where the times were measured, or for which GPU they were estimated.
        max_drop: The budget in AP points.
        calibration_count, validation_count: The number of images in each set.
        caveats: Warnings about the reliability of `accuracy`.
    """

    steps: list[Step]
    accuracy: AccuracyResult
    source_seconds: float
    seconds: float
    is_measured: bool
    latency_description: str
    max_drop: float
    calibration_count: int
    validation_count: int
    caveats: Sequence[str]

    @property
    def accepted_steps(self) -> list[Step]:
        """The steps that the written model includes."""
        return [step for step in self.steps if step.outcome == ACCEPTED]

    def __str__(self) -> str:
        if not self.accepted_steps:
            return f"No step was faster within {self.max_drop:g} AP points: the file holds the source model."
        ap, points, error = self.accuracy.reported
        reference = "their labels" if self.accuracy.labelled else "the source's detections"
        return (
            f"{self.source_seconds / self.seconds:.2f}× as fast: {1000 * self.seconds:.2f} ms a frame, "
            f"from {1000 * self.source_seconds:.2f} ({self.latency_description}).\n"
            f"AP is {ap:.2f}, from {ap + points:.2f} ({-points:+.2f} ±{error:.2f}), "
            f"on {self.validation_count} validation images, against {reference}."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the JSON report. AP and its drops are in points, from 0 to 100."""
        return {
            "version": JSON_VERSION,
            "measured": self.is_measured,
            "speeds": self.latency_description,
            "max_drop": self.max_drop,
            "fitted_on": self.calibration_count,
            "judged_on": self.validation_count,
            "labelled": self.accuracy.labelled is not None,
            "caveats": self.caveats,
            "source_ms": 1000 * self.source_seconds,
            **_serialize_metrics(self.seconds, self.accuracy),
            "plan": asdict([self.steps[0], *self.accepted_steps][-1].plan),
            "steps": [
                {
                    "title": step.title,
                    "outcome": step.outcome,
                    **_serialize_metrics(step.seconds, step.accuracy),
                }
                for step in self.steps
            ],
        }


def _serialize_metrics(seconds: float, accuracy: AccuracyResult | None) -> dict[str, float | None]:
    keys = ("ap", "lost", "error", "at_most", "drawn_ap", "drawn_lost", "drawn_error")
    values = (*accuracy.reported, accuracy.search_bound, *accuracy.pseudo) if accuracy else [None] * len(keys)
    return {"ms": 1000 * seconds, **dict(zip(keys, values, strict=True))}
