"""A stage's progress from 0 to 1: by its steps, by the clock, or by whichever is further."""

import math
import time
from dataclasses import dataclass, field

from rcnn_runtime.errors import RcnnError

REPORT_SECONDS = 5.0
"""Reserved for the plots and the final files."""
MAX_THUMBNAIL_SECONDS = 1.5
"""The part of it in which the error report embeds images."""
MAX_VALIDATION_FRACTION = 0.15
"""The largest fraction of a time limit that the final validation may take."""


@dataclass
class Schedule:
    """The step count and the progress of the current stage. A limit that is None does not apply."""

    total_steps: int | None
    time_limit: float | None
    """In seconds, for the whole run from `start_time`."""
    start_time: float = field(default_factory=time.monotonic)
    step: int = 0
    progress: float = 0.0
    image_seconds: float = 0.0
    """The time to validate one image."""
    stage: int = 0
    time_fraction: float = 1.0
    """The stage's fraction of the time that was left when it started, `stage_start` seconds into the run."""
    stage_start: float = 0.0
    _last_step_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        """The seconds since the run started, including those before it was resumed."""
        return time.monotonic() - self.start_time

    def get_final_image_count(self, image_count: int) -> int:
        """Return how many of `image_count` images the final validation has time for, with two checkpoints."""
        if self.time_limit is None or not self.image_seconds:
            return image_count
        affordable_count = int(MAX_VALIDATION_FRACTION * self.time_limit / (2 * self.image_seconds))
        return min(max(affordable_count, 1), image_count)

    def get_seconds_left(self, validation_size: int) -> float:
        """Return the time left for this stage, after reserving that of the later stages and the reports."""
        if self.time_limit is None:
            return math.inf
        reserved = REPORT_SECONDS + 2 * self.image_seconds * self.get_final_image_count(validation_size)
        later_stages = (1 - self.time_fraction) * max(self.time_limit - reserved - self.stage_start, 0)
        return self.time_limit - reserved - later_stages - self.elapsed

    def start_stage(self, stage: int, total_steps: int | None, time_fraction: float) -> None:
        """Reset the step count and the progress for the stage with the index `stage`."""
        self.stage, self.total_steps, self.time_fraction = stage, total_steps, time_fraction
        self.step, self.progress, self.stage_start = 0, 0.0, self.elapsed

    def check_time(self) -> None:
        """Raise `RcnnError` if start-up has used all of the time limit."""
        if self.get_seconds_left(0) <= 0:
            raise RcnnError(
                f"--minutes leaves no time to train: starting took {self.elapsed:.0f} s, "
                f"and the last files need {REPORT_SECONDS:.0f} s"
            )

    def advance_step(self, validation_size: int) -> None:
        """Count a step. Progress is spread over the time left, so a change of speed still ends on time."""
        now = time.monotonic()
        step_seconds, self._last_step_time = now - self._last_step_time, now
        self.step += 1
        estimates = [self.step / self.total_steps] if self.total_steps else []
        if self.time_limit is not None:
            seconds_left = self.get_seconds_left(validation_size)
            if seconds_left <= 0:
                estimates.append(1.0)
            else:
                gain = (1 - self.progress) * step_seconds / (step_seconds + seconds_left)
                estimates.append(self.progress + gain)
        self.progress = max(estimates)

    def state_dict(self) -> dict[str, float]:
        """Return the state to resume from. Its keys are part of the run directory's format."""
        state = {"step": self.step, "progress": self.progress, "picture_seconds": self.image_seconds}
        return state | {"stage": self.stage, "stage_began": self.stage_start, "elapsed": self.elapsed}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Resume from `state`, after `start_stage` for its stage."""
        self.step, self.progress = int(state["step"]), state["progress"]
        self.image_seconds, self.stage_start = state["picture_seconds"], state.get("stage_began", 0.0)
        self.start_time -= state["elapsed"]
