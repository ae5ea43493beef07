"""The steps between the detector and the sinks."""

from collections.abc import Callable, Sequence

import numpy as np

from rcnn_runtime.streams.result import Result

Processor = Callable[[Result], Result]
"""Called with every result of a stream, in order. `Result.with_detections` makes a modified copy."""


def filter_classes(result: Result, class_names: Sequence[str]) -> Result:
    """Return `result` with only the detections of `class_names`."""
    keep_mask = np.isin(result.detections.class_name, class_names)
    return result.with_detections(result.detections[keep_mask])
