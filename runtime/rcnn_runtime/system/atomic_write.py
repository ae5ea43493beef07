"""Atomic writes: a file or directory appears complete or not at all."""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rcnn_runtime.errors import RcnnError

_PARTIAL_NAME = re.compile(r"(?P<prefix>\.[0-9a-f]{12}\.partial)(\..*)?")
_LOCK_SUFFIX = ".writer.lock"


@contextmanager
def write_atomically(
    path: Path, *, replace_directory: bool = False, remove_stale: bool = True
) -> Iterator[Path]:
    """Yield a temporary path beside `path`, with the same suffix, and rename it if the block succeeds.

    The block creates a file or a directory there. The result takes the mode and, where permitted, the owner
    of what it replaces. A symbolic link is followed. An unwritable `path` is refused before the block.

    Args:
        path: The destination. A file replaces a file, and a directory replaces an empty directory.
        replace_directory: Let a directory replace one that is not empty.
        remove_stale: First remove the temporary files that killed processes left beside `path`. That lists
            the directory, so a caller that writes many files there requests it once.
    """
    target = Path(os.path.realpath(path))
    prefix = target.parent / f".{secrets.token_hex(6)}.partial"
    temporary_path = Path(f"{prefix}{path.suffix}")
    lock = ExitStack()
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise RcnnError(f"cannot write {path}: it is a device or a pipe")
        if replace_directory and target.is_dir() and target.samefile("."):
            raise RcnnError(f"cannot write {path}: it is the current directory, so name a new one")
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        if remove_stale:
            _remove_stale_files(target.parent)
        with suppress(OSError):  # Where locking fails, it fails for `_remove_stale_files` too.
            lock.enter_context(_lock_partial_files(prefix, timeout=-1))
        if target.is_file():  # A private file's next version is never readable by others.
            temporary_path.touch(stat.S_IMODE(target.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        else:
            temporary_path.touch()
            temporary_path.unlink()
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        _copy_permissions(target, temporary_path)
        if replace_directory and temporary_path.is_dir() and target.is_dir():
            backup_path = target.replace(temporary_path.with_name(f"{temporary_path.name}.old"))
            temporary_path.replace(target)
            temporary_path = backup_path
        else:
            temporary_path.replace(target)
    except OSError as error:
        failed_path = Path(error.filename or target)
        if not (failed_path.is_relative_to(temporary_path) or target.is_relative_to(failed_path)):
            raise  # The block failed on some other file.
        raise RcnnError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with lock:
            _remove_path(temporary_path)


@contextmanager
def _lock_partial_files(prefix: Path, *, timeout: float) -> Iterator[None]:
    """Lock the paths that start with `prefix`. The operating system releases a killed process's lock."""
    from filelock import FileLock

    lock_path, is_owner = Path(f"{prefix}{_LOCK_SUFFIX}"), timeout < 0
    try:
        with FileLock(lock_path, timeout=timeout, thread_local=False):
            is_owner = True
            yield
    finally:
        if is_owner:
            with suppress(OSError):
                lock_path.unlink()


def _remove_stale_files(directory: Path) -> None:
    for path in directory.glob(".*.partial*"):
        if match := _PARTIAL_NAME.fullmatch(path.name):
            # filelock's `Timeout` is an `OSError`: the writer is still running.
            with suppress(OSError), _lock_partial_files(directory / match["prefix"], timeout=0):
                _remove_path(path)


def _copy_permissions(old_path: Path, new_path: Path) -> None:
    """Copy mode and owner, recursively for directories. Some file systems store neither."""
    if not old_path.exists() or old_path.is_dir() != new_path.is_dir():
        return
    for child in new_path.iterdir() if new_path.is_dir() else ():
        _copy_permissions(old_path / child.name, child)
    status = old_path.stat()
    for user_id in (-1, status.st_uid) if hasattr(os, "chown") else ():  # Only root may change the user.
        with suppress(OSError):
            os.chown(new_path, user_id, status.st_gid)
    with suppress(OSError):
        new_path.chmod(stat.S_IMODE(status.st_mode))


def _remove_path(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, these never raise)
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
