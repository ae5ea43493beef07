"""The timing loop of the benchmarks.

Times are wall-clock times. A function that runs on a GPU must return only when the device has finished, for
example because it copies its results to host memory.
"""

import itertools
import time
from typing import NamedTuple

import numpy as np

from rcnn_runtime.errors import get_first_line


class Timing(NamedTuple):
    """Statistics of the timed calls. `_asdict()` gives them as JSON."""

    median_ms: float
    p99_ms: float
    calls: int


def time_call(function, *arguments, **options):
    """Call `function` once, and return (seconds, its result)."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def time_calls(function, inputs, *, warm_up_count=1, min_calls=1, seconds=0.0):
    """Time `function(input)` over `inputs`, which are repeated as needed, and return a `Timing`.

    The first `warm_up_count` calls are not timed. The loop then continues until it has made `min_calls`
    calls and `seconds` have passed.
    """
    repeated_inputs = itertools.cycle(inputs)
    for _ in range(warm_up_count):
        function(next(repeated_inputs))
    durations = []
    deadline = time.perf_counter() + seconds
    while len(durations) < min_calls or time.perf_counter() < deadline:
        durations.append(time_call(function, next(repeated_inputs))[0])
    median_ms, p99_ms = (1000 * np.percentile(durations, [50, 99])).tolist()
    return Timing(median_ms, p99_ms, len(durations))


def try_measurement(measure):
    """Return `measure()`, or its error as JSON, so that one failure does not cost the other figures."""
    try:
        return measure()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {get_first_line(error)}"}


def summarize_peers(peers):
    """Return the report's keys for `peers`, which has the timing or the error of each form of torchvision."""
    best = min(peers, key=lambda form: peers[form].get("median_ms", np.inf))
    return {"torchvision": peers, "best_peer": best, "best_peer_ms": peers[best].get("median_ms")}
