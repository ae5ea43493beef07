"""The names of the model's stages in reports, and a stopwatch that times stages."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

PREPROCESS, BACKBONE_FPN, RPN, PROPOSE, POOL, HEAD, DETECT = STAGES = (
    "preprocess",
    "trunk and pyramid",
    "RPN head",
    "Propose",
    "RoIAlign",
    "box head",
    "Detect",
)
# Groups of stages that a backend runs as one.
BACKBONE_TO_RPN = "trunk to RPN head"
PREPROCESS_TO_RPN = "preprocess to RPN head"
POOLED_HEAD = "RoIAlign and box head"
STAGE_ORDER = (*STAGES[:3], BACKBONE_TO_RPN, PREPROCESS_TO_RPN, PROPOSE, POOL, HEAD, POOLED_HEAD, DETECT)

StageTimes = dict[str, float]
"""Milliseconds for each stage of one frame, in order."""


class Stopwatch:
    """Accumulates the time of each stage, from laps or from `with` blocks.

    `synchronize` is called before each reading of the clock, and returns when a device is idle.
    """

    def __init__(self, synchronize: Callable[[], object] = lambda: None) -> None:
        self._synchronize = synchronize
        self._lap_start = 0.0
        self.milliseconds: StageTimes = {}

    def _read_clock(self) -> float:
        self._synchronize()
        return time.perf_counter()

    def time_call(self, function: Callable[..., object], *arguments: Any) -> StageTimes:
        """Reset the times, call `function(*arguments)`, and return the laps that it recorded."""
        self.milliseconds = {}
        self._lap_start = self._read_clock()
        function(*arguments)
        return self.milliseconds

    def record_lap(self, stage: str) -> None:
        """Add the time since the previous lap to `stage`."""
        start, self._lap_start = self._lap_start, self._read_clock()
        self.milliseconds[stage] = self.milliseconds.get(stage, 0) + 1000 * (self._lap_start - start)

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to `stage`, unless it raises. Blocks must not be nested."""
        self._lap_start = self._read_clock()
        yield
        self.record_lap(stage)

    def wrap_stage(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper of `function` that records a lap for `stage` after each call."""

        def call_and_record(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            self.record_lap(stage)
            return result

        return call_and_record
