import signal
import subprocess
import sys
from importlib.metadata import version

import pytest


def test_the_command_alone_lists_the_subcommands(rcnn):
    process = rcnn()
    assert process.returncode == 0
    assert "export" in process.stdout


def test_a_wrong_option_is_two_lines(rcnn):
    process = rcnn("export", "weights.pth", "--output", "model.onnx")
    cause, hint = process.stderr.splitlines()
    assert (process.returncode, hint) == (2, "See rcnn export --help")
    assert "--output" in cause


def test_an_error_holds_nothing_that_a_terminal_would_obey(rcnn, tmp_path):
    (tmp_path / "config.json").write_text('{"\\u001b[2J": 1}')
    process = rcnn("export", "weights.pth", "--out", "model.onnx", "--config", "config.json", cwd=tmp_path)
    assert process.returncode == 1
    assert r"no setting \x1b[2J" in process.stderr


def test_the_version(rcnn):
    process = rcnn("--version")
    assert (process.returncode, process.stdout) == (0, f"rcnn-edge {version('rcnn-edge')}\n")


WRITES_UNTIL_STOPPED = """
import signal, time
from pathlib import Path
from rcnn_cli.main import app, main
from rcnn_runtime.system.atomic_write import write_atomically

@app.command()
def write():
    with write_atomically(Path("model.onnx")) as temporary_path:
        temporary_path.write_text("half")
        print(flush=True)
        time.sleep(60)

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # In case the tests run under nohup.
main()
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_command_leaves_no_temporary_file(stop, tmp_path):
    command = [sys.executable, "-c", WRITES_UNTIL_STOPPED, "write"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert any(tmp_path.iterdir())
        process.send_signal(stop)
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + stop, [])
