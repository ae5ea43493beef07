import os
import subprocess
import sys

import pytest

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.system.atomic_write import write_atomically


def test_an_interrupted_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.onnx", "old")]


def test_a_directory_with_files_is_replaced_only_on_request(tmp_path):
    directory = tmp_path / "parts"
    (directory / "old").mkdir(parents=True)
    with pytest.raises(RcnnError, match="cannot write"), write_atomically(directory) as temporary_path:
        (temporary_path / "new").mkdir(parents=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["parts", "old"]
    with write_atomically(directory, replace_directory=True) as temporary_path:
        (temporary_path / "new").mkdir(parents=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["parts", "new"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")
    with write_atomically(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pipe", "a pipe"), ("file/a", "Not a directory"), ("file/a/b", "Not a directory"), (".", "current")],
)
def test_an_unwritable_path_is_refused_before_the_block(name, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    (tmp_path / "file").touch()
    with pytest.raises(RcnnError, match=cause), write_atomically(tmp_path / name, replace_directory=True):
        pytest.fail("the work began")


def test_an_error_on_another_file_propagates_unchanged(tmp_path):
    with pytest.raises(FileNotFoundError, match="input"), write_atomically(tmp_path / "output"):
        (tmp_path / "input").read_text()


def test_modes_are_kept_and_a_private_file_is_private_while_it_is_written(tmp_path):
    directory, path = tmp_path / "parts", tmp_path / "parts" / "rpn.onnx"
    directory.mkdir(0o750)
    path.touch(0o400)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.stat().st_mode & 0o077 == 0
    with write_atomically(directory, replace_directory=True) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / path.name).write_text("newer")
    assert (directory.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o750, 0o400)


def test_partial_files_are_removed_once_their_writer_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from rcnn_runtime.system.atomic_write import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1], 'a.mp4')) as file, "
        "write_atomically(file.with_name('b')) as directory:\n"
        "    file.write_text('half'); (directory / 'part').mkdir(parents=True); print(flush=True); input()"
    )

    def write_and_list_directory():
        with write_atomically(tmp_path / "other") as temporary_path:
            temporary_path.touch()
        return {path.name for path in tmp_path.iterdir()} - {"other"}

    (tmp_path / ".notes.partial.txt").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as writer:
        writer.stdout.readline()
        names = {path.name for path in tmp_path.iterdir()}
        assert write_and_list_directory() == names and len(names) > 2
        writer.kill()
    assert write_and_list_directory() == {".notes.partial.txt"}
