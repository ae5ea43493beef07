"""The one check of output paths: an output replaces only an earlier one of its kind, and never an input."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_runtime.system.output_kinds import OutputKind

Output = tuple[Path | None, OutputKind | None]
"""A path and what is written to it. The path None or `-` is no file, and the kind None replaces none."""


def check_outputs(outputs: Iterable[Output], inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    """Raise `RcnnError` unless every output can be written without losing a file. Nothing is written.

    `inputs` are the files that the command reads. They are iterated only if an output already exists.
    """
    files = [(path, kind) for path, kind in outputs if path and str(path) != "-"]
    paths = [path for path, _ in files]
    _check_not_inputs(paths, inputs)
    _check_distinct_and_writable(paths)
    for path, kind in files:
        if kind and not is_special_file(path):
            check_replaceable(path, kind)


def check_replaceable(path: Path, kind: OutputKind) -> None:
    """Raise `RcnnError` if `path` is a file with content that is not an earlier output of this `kind`."""
    if os.path.isfile(path) and path.stat().st_size and not kind.matches(path):  # noqa: PTH113 (never raises)
        raise RcnnError(
            f"will not overwrite {path}: it is not {kind.description}. Choose another path, or remove it"
        )


@contextmanager
def write_output(path: Path, kind: OutputKind, *, remove_stale: bool = True) -> Iterator[Path]:
    """Yield a temporary path as `write_atomically` does, but replace only a file of this `kind`."""
    check_replaceable(path, kind)
    with write_atomically(path, remove_stale=remove_stale) as temporary_path:
        yield temporary_path
        check_replaceable(path, kind)  # Another program may have created it meanwhile.


def find_earlier_outputs(outputs: Iterable[Output]) -> list[Path]:
    """Return the paths that hold the result of an earlier run, which must not be taken for inputs."""
    return [path for path, kind in outputs if path and kind and kind.matches(path)]


def is_special_file(path: Path) -> bool:
    """Return whether `path` is a pipe or device, which is written to and never replaced."""
    is_device_path = path.is_relative_to("/dev/fd") or path.parent == Path("/dev")
    return is_device_path or (path.exists() and not path.is_file())


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest parent that does."""
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def _check_not_inputs(paths: list[Path], inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    existing = {file_id: path for path in paths if (file_id := _get_file_id(path))}
    for path in filter(None, inputs) if existing else ():
        if (file_id := _get_file_id(os.path.expanduser(path))) in existing:  # noqa: PTH111 (Path's can raise)
            raise RcnnError(f"writing {existing[file_id]} would overwrite the input {path}: name another")


def _check_distinct_and_writable(paths: list[Path]) -> None:
    resolve_link = cache(os.path.realpath)
    real_paths = set()
    for path in paths:
        if path.is_dir():
            raise RcnnError(f"cannot write {path}: it is a directory")
        real_path = Path(
            resolve_link(path) if path.is_symlink() else resolve_link(path.parent) / Path(path.name)
        )
        if real_path in real_paths:
            raise RcnnError(f"two outputs would both be written to {path}")
        real_paths.add(real_path)
    for directory in {path.parent for path in paths if not is_special_file(path)}:
        if Path(resolve_link(directory)) in real_paths:
            raise RcnnError(f"{directory} cannot be both a file and a directory")
        try:
            tempfile.TemporaryFile(dir=find_existing_ancestor(directory)).close()
        except OSError as error:
            # A full disk only pauses a recording, so it must not keep the command from starting.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise RcnnError(f"cannot write {directory}: {error.strerror or error}") from error


def _get_file_id(path: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
