import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_runtime.system.cache import (
    GRACE_SECONDS,
    find_entry,
    get_or_create_entry,
    hash_file,
    read_entry,
    store_entry,
)

# Reports when it has written half of the file, and completes it when it reads a line.
WRITER_SCRIPT = """
from rcnn_runtime.system.cache import get_or_create_entry
def write(path):
    path.write_text("half")
    print("writing", flush=True)
    path.write_text(input())
print("asking", flush=True)
print(get_or_create_entry("shared", ".txt", write).read_text())
"""


@pytest.fixture(autouse=True)
def _limit_cache_to_three_files(tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path))
    monkeypatch.setenv("RCNN_CACHE_GB", "0.00000035")


@pytest.fixture
def start_writer():
    processes = []

    def start_process():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT], text=True, **pipes))
        assert processes[-1].stdout.readline() == "asking\n"
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def create_entry(key, age_seconds=0):
    path = get_or_create_entry(key, ".bin", lambda temporary_path: temporary_path.write_bytes(bytes(100)))
    if age_seconds:
        os.utime(path, (0, time.time() - age_seconds))
    return path


def test_only_the_least_recently_used_entries_are_evicted(tmp_path):
    others = {tmp_path / name for name in (f"{'a' * 32}.bin", "rcnn-sample.mp4", "my.lock", ".a.partial.bin")}
    for other in others:
        other.write_bytes(bytes(1000))
        os.utime(other, (0, 0))
    oldest, _, newer = (create_entry(key, age * GRACE_SECONDS) for key, age in (("a", 9), ("b", 8), ("c", 7)))
    assert get_or_create_entry("a", ".bin", lambda _: pytest.fail("it was there")) == oldest
    newest = create_entry("d")
    assert set(tmp_path.iterdir()) == {oldest, newer, newest} | others


def test_a_recently_returned_entry_is_kept_even_over_the_limit(tmp_path):
    paths = {create_entry(key) for key in range(5)}
    assert set(tmp_path.iterdir()) == paths
    for path in paths:
        os.utime(path, (0, time.time() - 2 * GRACE_SECONDS))
    assert create_entry("one more").exists() and len(list(tmp_path.iterdir())) == 3


def test_two_processes_create_one_entry_once_while_a_third_prunes(start_writer, tmp_path):
    first = start_writer()
    assert first.stdout.readline() == "writing\n"
    second = start_writer()
    create_entry("other")
    assert [path.read_text() for path in tmp_path.glob("*.drafts/.*") if path.suffix != ".lock"] == ["half"]
    assert first.communicate("whole\n")[0] == second.communicate("again\n")[0] == "whole\n"
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".bin", ".txt"]


def test_the_lock_and_temporary_file_of_a_killed_process_are_removed(start_writer, tmp_path):
    process = start_writer()
    assert process.stdout.readline() == "writing\n"
    process.kill()
    process.wait()
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".drafts", ".lock"]
    assert [create_entry("other")] == list(tmp_path.iterdir())


def test_entries_can_be_nested_and_a_failure_leaves_no_file(tmp_path):
    outer = get_or_create_entry(
        "outer", ".txt", lambda temporary_path: (temporary_path.write_text("kept"), create_entry("inner"))
    )
    with pytest.raises(ZeroDivisionError):
        get_or_create_entry("broken", ".txt", lambda temporary_path: temporary_path.write_text("half") / 0)
    assert outer.read_text() == "kept" and set(tmp_path.iterdir()) == {outer, create_entry("inner")}


@pytest.mark.parametrize("text", ["4GB", "-1", "nan"])
def test_an_invalid_size_limit_is_refused(text, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE_GB", text)
    with pytest.raises(RcnnError, match="number of gigabytes"):
        create_entry("a")


def test_concurrent_callers_create_an_entry_once(tmp_path):
    written_paths = []

    def write(path):
        written_paths.append(path)
        time.sleep(0.1)
        path.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        texts = list(
            pool.map(lambda _: get_or_create_entry(str(tmp_path), ".txt", write).read_text(), range(4))
        )
    assert (texts, len(written_paths)) == (["whole"] * 4, 1)


def test_the_file_hash_follows_the_content(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"abd")
    before = hash_file(path)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"abc")
    assert before != hash_file(path) == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_the_error_for_an_unwritable_cache_names_the_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(RcnnError, match="RCNN_CACHE"):
        get_or_create_entry("key", ".txt", print)


@pytest.mark.parametrize("suffix", [".blob", ".cubin", ".engine", ".onnx", ".checked"])
@pytest.mark.parametrize("damaged", [b"", b"cont", b"cOntent", b"content\0"])
def test_a_damaged_entry_is_rebuilt(tmp_path, capsys, suffix, damaged):
    get_or_create_entry("key", suffix, lambda path: path.write_bytes(b"content")).write_bytes(damaged)
    assert find_entry("key", suffix) is None
    entry = get_or_create_entry("key", suffix, lambda path: path.write_bytes(b"rebuilt"))
    assert (entry.read_bytes(), entry.suffix, list(tmp_path.iterdir())) == (b"rebuilt", suffix, [entry])
    assert "is damaged, so it is rebuilt" in capsys.readouterr().err
    assert get_or_create_entry("key", suffix, lambda _: pytest.fail("it is intact")) == entry


def test_a_stored_entry_is_replaced_and_reads_as_empty_when_damaged(tmp_path):
    assert read_entry("key", ".timings") == b""
    for content in (b"first", b"second"):
        store_entry("key", ".timings", content)
        assert read_entry("key", ".timings") == content
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(b"secund")
    assert read_entry("key", ".timings") == b""


def test_storing_in_an_unwritable_cache_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "file" / "cache"))
    store_entry("key", ".timings", b"content")
    assert read_entry("key", ".timings") == b""


def test_an_entry_without_a_checksum_from_an_earlier_release_is_pruned(tmp_path):
    (earlier := tmp_path / f"rcnn-{'0' * 32}.blob").write_bytes(bytes(1000))
    os.utime(earlier, (0, 0))
    assert [create_entry("a")] == list(tmp_path.iterdir())
