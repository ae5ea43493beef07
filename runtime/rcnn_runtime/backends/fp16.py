"""When a GPU backend gives up float16 for a model, and what it then says."""

import numpy as np

from rcnn_runtime.errors import BackendError
from rcnn_runtime.log import log
from rcnn_runtime.models.config import Size

TRIAL_SIZE = Size(224, 192)
"""Of the synthetic image on which fp16 is tried. It needs no padding."""
HEADROOM = 4
"""Real frames may excite a layer more than that image does, so `auto` requires this much room."""


def exceeds_fp16(peak: float, precision: str) -> bool:
    """Whether `peak`, the largest magnitude for the trial image, rules out fp16 under `precision`."""
    return not peak * (HEADROOM if precision == "auto" else 1) <= float(np.finfo(np.float16).max)


def report_overflow(subject: str, *, can_fall_back: bool) -> None:
    """Warn that fp32 runs from now on or, if fp16 was asked for by name, raise `BackendError`."""
    if not can_fall_back:
        raise BackendError(f"{subject} are too large for fp16: use --precision fp32")
    log.warning("Running fp32, which is slower, because %s are too large for fp16.", subject)
