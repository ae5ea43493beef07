from itertools import count
from types import SimpleNamespace

from rcnn_runtime import timing


def test_blocks_and_laps_accumulate_by_stage(monkeypatch):
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=count().__next__))
    stopwatch = timing.Stopwatch()
    for stage in ("decode", "draw", "decode"):
        with stopwatch.measure_stage(stage):
            pass
    assert stopwatch.milliseconds == {"decode": 2000, "draw": 1000}
    assert stopwatch.time_call(stopwatch.wrap_stage("detect", abs), -1) == {"detect": 1000}
