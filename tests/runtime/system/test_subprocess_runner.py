import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rcnn_runtime.system.subprocess_runner import run_in_subprocess
from tests.runtime.system import subprocess_tasks


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("exit_mode", "failure"),
    [
        ("normal", None),
        ("rcnn_error", "two lines"),
        ("bug", "KeyError: 'x'"),
        ("signal", "it crashed (Terminated): last line"),
        (3, "it crashed (status 3): last line"),
        (0, "it crashed (status 0): last line"),
    ],
)
def test_partial_results_survive_any_exit(exit_mode, failure, capfd, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('the current directory was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    result = run_in_subprocess(subprocess_tasks.yield_and_exit, exit_mode, timeout=60)
    assert result == ({"kept": "ü", "replaced": 2}, failure, ["warning 1"])
    assert capfd.readouterr() == ("", "")


def test_a_timeout_kills_the_task_and_its_children_and_removes_its_files(tmp_path, monkeypatch):
    pid_path, wait = tmp_path / "note", subprocess.Popen.wait
    # However slowly it starts, the timeout runs from when it hangs.
    monkeypatch.setattr(
        subprocess.Popen, "wait", lambda *arguments: wait_until(pid_path.exists) or wait(*arguments)
    )
    result = run_in_subprocess(subprocess_tasks.hang_with_child, pid_path, timeout=0.1)
    assert result.failure == "it did not finish in 0.1 s, and was stopped"
    task_pid, child_pid, directory = pid_path.read_text().split(maxsplit=2)
    wait_until(lambda: has_exited(task_pid) and has_exited(child_pid))
    assert not Path(directory).exists()


def test_a_task_ends_when_its_parent_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pid_path = tmp_path / "note"
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        "from rcnn_runtime.system.subprocess_runner import run_in_subprocess; "
        "from tests.runtime.system.subprocess_tasks import hang_with_child as task; "
        f"run_in_subprocess(task, {str(pid_path)!r}, timeout=100)"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        wait_until(pid_path.exists)
        parent.kill()
    wait_until(lambda: all(map(has_exited, pid_path.read_text().split()[:2])))
