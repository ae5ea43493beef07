"""Summary statistics of timings."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

MIN_RUNS_FOR_P99 = 300
"""With this many runs, one is among the slowest 1% with probability 1 - 0.99 ** 300 = 0.95."""


def summarize_latency(milliseconds: Sequence[float]) -> dict[str, Any]:
    """Return the run count, median, p99, minimum and maximum, as the report's `latency` entry.

    The p99 is the nearest-rank percentile, or None with fewer than `MIN_RUNS_FOR_P99` runs.
    """
    ordered, run_count = sorted(milliseconds), len(milliseconds)
    p99 = ordered[math.ceil(99 * run_count / 100) - 1]
    return {
        "runs": run_count,
        "median_ms": round(statistics.median(ordered), 3),
        "p99_ms": round(p99, 3) if run_count >= MIN_RUNS_FOR_P99 else None,
        "min_ms": round(ordered[0], 3),
        "max_ms": round(ordered[-1], 3),
    }


def compute_stage_medians(profiles: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each stage's median over the per-frame `profiles`. A stage that a frame skipped counts as 0."""
    # The longest profile determines the order of the stages.
    stages = dict.fromkeys(stage for times in sorted(profiles, key=len, reverse=True) for stage in times)
    return {stage: round(statistics.median(times.get(stage, 0) for times in profiles), 3) for stage in stages}
