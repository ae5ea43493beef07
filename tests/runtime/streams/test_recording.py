"""Recordings on a disk that fills or fails, and their retention."""

import errno
import json
import logging
import math
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.log import log
from rcnn_runtime.streams import Result, VideoWriter, resolve_sources
from rcnn_runtime.streams.sinks import disk_space
from rcnn_runtime.streams.sinks.disk_space import GIGABYTE, SpaceFloor
from rcnn_runtime.streams.sinks.result_sinks import ResultSinks
from tests.runtime.streams.fixtures import (
    FakeDetector,
    make_numbered_frame,
    read_frame_number,
    read_with_opencv,
    wait_until,
    write_clip,
)

DAY_SECONDS = 86_400


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    """A 100 GB disk on which `capacity` bytes are left for the files in `out`."""

    def measure_usage(_):
        used_bytes = sum(path.stat().st_size for path in Path().glob("out/*"))
        return SimpleNamespace(total=state.total, free=state.capacity - used_bytes)

    state = SimpleNamespace(total=100 * GIGABYTE, capacity=50 * GIGABYTE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", measure_usage)
    return state


@pytest.fixture
def messages(monkeypatch):
    handler, lines = logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    return lines


@pytest.fixture
def write_frame(monkeypatch):
    """Writes one camera frame, and waits until each output has taken it or left it out."""

    def count_attempt(guard, write):
        attempt_write(guard, write)
        attempts.append(guard)

    def write(sinks, number, output_count=1, name="door"):
        attempts.clear()
        frame = make_numbered_frame(number)
        sinks.write(Result(name, frame, FakeDetector()([frame])[0], number, 1.8e9 + number, live=True))
        wait_until(lambda: len(attempts) == output_count)

    attempts, attempt_write = [], disk_space.WriteGuard.attempt_write
    monkeypatch.setattr(disk_space.WriteGuard, "attempt_write", count_attempt)
    return write


def read_recordings():
    return [
        [read_frame_number(frame) for frame in read_with_opencv(path)]
        for path in sorted(Path("out").iterdir())
    ]


def create_recording(name, age_days, *, live=True):
    """Return the path of a video that is padded to 1 MB."""
    with VideoWriter(path := Path("out", name), live=live) as writer:
        writer.write(make_numbered_frame(0), 0)
    os.truncate(path, 10**6)
    os.utime(path, (time.time() - age_days * DAY_SECONDS,) * 2)
    return path


def test_outputs_pause_at_their_floors_and_resume(disk, messages, write_frame):
    with ResultSinks(resolve_sources("door=0"), save="out", json_path="boxes.jsonl") as sinks:
        for number, free_gb in enumerate([1.1, 0.9, 0.4, 1.1, 1.3, 1.1]):
            disk.capacity = free_gb * GIGABYTE
            write_frame(sinks, number, output_count=2)
    assert read_recordings() == [[0], [4, 5]]
    records = map(json.loads, Path("boxes.jsonl").read_text().splitlines())
    assert [record["frame"] for record in records] == [0, 1, 3, 4, 5]
    assert sinks.unwritten_count == 4
    paused, resumed = (line for line in messages if "door" in line)
    assert "900.0 MB is free in out, below the floor of 1.0 GB" in paused and "resumed" in resumed


def test_the_floor_suits_a_small_disk_and_can_be_set(disk):
    disk.total = 400_000
    assert SpaceFloor(Path("out")).measure_space().floor == 100_000
    assert SpaceFloor(Path("out"), min_free_gb=20).measure_space().floor == 20 * GIGABYTE


def test_a_failing_disk_pauses_the_outputs_and_leaves_no_empty_files(monkeypatch, messages, write_frame):
    def fail_to_write(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(disk_space, "RETRY_SECONDS", 0)
    with ResultSinks(resolve_sources("door=0"), save="out", json_path="log/boxes.jsonl") as sinks:
        with monkeypatch.context() as patch:
            patch.setattr("av.open", fail_to_write)
            Path("log").touch()
            for number in range(3):
                write_frame(sinks, number, output_count=2)
        Path("log").unlink()
        write_frame(sinks, 3, output_count=2)
    assert read_recordings() == [[3]] and sinks.saved_count == 1
    assert json.loads(Path("log/boxes.jsonl").read_text())["frame"] == 3
    assert len(messages) == 4 and any("Input/output error" in line for line in messages)


@pytest.mark.parametrize(
    ("options", "free_megabytes", "kept_ages"),
    [
        ({}, 0, [9, 5, 3, 1]),
        ({"keep_days": 4}, 100, [3, 1]),
        ({"keep_gb": 0.0035}, 100, [5, 3, 1]),
        ({"keep_days": 30}, 1.5, [3, 1]),
        ({"keep_days": 30, "min_free_gb": 1}, 1.5, [9, 5, 3, 1]),
    ],
    ids=["no retention", "age", "size", "floor", "floor out of reach"],
)
def test_retention_deletes_only_the_oldest_recordings_of_its_cameras(
    disk, options, free_megabytes, kept_ages
):
    names = {9: "yard-20270105-000000.mp4", 5: "door-20270104-000000-2.mp4"}
    paths = {
        age: create_recording(names.get(age, f"door-2027010{age}-000000.mp4"), age) for age in (9, 5, 3, 1)
    }
    other_paths = [
        create_recording("shed-20270101-000000.mp4", 99),
        create_recording("door-20270101-000000 burglar.mp4", 99),
        create_recording("door-20260101-000000.mp4", 99, live=False),
        write_clip(Path("out/door-20260102-000000.mp4"), 1),
        Path("out/door-20260103-000000.mp4"),
    ]
    os.utime(other_paths[-2], (0, 0))
    other_paths[-1].symlink_to(other_paths[0].name)
    disk.capacity = sum(path.stat().st_size for path in Path("out").iterdir()) + free_megabytes * 10**6
    with ResultSinks(resolve_sources(["door=0", "yard=1"]), save="out", **{"min_free_gb": 0.002} | options):
        pass
    assert set(Path("out").iterdir()) == {*other_paths, *(paths[age] for age in kept_ages)}


def test_retention_runs_while_recording_and_keeps_the_unfinished_file(write_frame, monkeypatch):
    monkeypatch.setattr("rcnn_runtime.streams.sinks.retention._MIN_INTERVAL_SECONDS", 0.05)
    with ResultSinks(resolve_sources("door=0"), save="out", segment=1e-6, keep_gb=1e-9) as sinks:
        for number in range(3):
            write_frame(sinks, number)
        wait_until(lambda: len(list(Path("out").iterdir())) == 1)
        assert sinks.last_saved_path.exists()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("0", {"save": "out", "keep_days": 0}, "keep_days must be a finite number above 0, got 0"),
        ("0", {"save": "out", "keep_gb": math.nan}, "keep_gb must be"),
        ("0", {"save": "out", "min_free_gb": -1}, "min_free_gb must be"),
        ("0", {"json_path": "a.jsonl", "keep_days": 1}, "need a camera and a path to save to"),
    ],
)
def test_bad_limits_are_refused(source, options, message):
    with pytest.raises(RcnnError, match=message):
        ResultSinks(resolve_sources(source), **options)


@pytest.mark.parametrize(
    ("name", "stem"), [("ประตูหน้า", "ประตูหน้า"), ("门" * 90, "门" * 66), ("../", "camera")]
)
def test_a_recording_is_named_after_its_camera_in_any_script(write_frame, name, stem):
    with ResultSinks(resolve_sources({name: 0}), save="out") as sinks:
        write_frame(sinks, 0, name=name)
    [path] = Path("out").iterdir()
    assert path.name.startswith(f"{stem}-2027")
