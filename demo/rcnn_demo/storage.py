"""Uploads and results, in a private directory that is removed when the server stops."""

import hashlib
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

UNCLAIMED_SECONDS, IDLE_SECONDS = 60, 3600


class Storage:
    """Gradio puts uploads in `root`, in directories named by content. A session then claims them.

    A session has one directory for each `slot`, such as the image or the video's results. Only files in
    `results` are ever served, and their directories have random names.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._claimed, self.results = self.root / "claimed", self.root / "results"

    def is_upload(self, path: object) -> bool:
        """Return whether `path`, which the client sent, names a file that Gradio stored."""
        return _is_file_in(path, self.root, depth=2)

    def is_result(self, path: object) -> bool:
        """Return whether `path`, which the client sent, names a result file."""
        return _is_file_in(path, self.results, depth=4)

    def renew_session(self, session_id: str) -> bool:
        """Keep the session's files for another `IDLE_SECONDS`. Return whether the session is new."""
        # Not the directory itself, which any event creates.
        marker = self._claimed / _hash_session_id(session_id) / "heartbeat"
        is_new = not marker.exists()
        for parent in (self._claimed, self.results):
            directory = parent / _hash_session_id(session_id)
            directory.mkdir(parents=True, exist_ok=True)
            os.utime(directory)
        marker.touch()
        return is_new

    def has_session(self, session_id: str) -> bool:
        """Return whether the session's results directory exists."""
        return (self.results / _hash_session_id(session_id)).exists()

    def claim_upload(self, session_id: str, slot: str, upload: Path) -> Path:
        """Return the session's hard link to `upload`. Another may have sent the same file, and end sooner."""
        path = _replace_slot(self._claimed / _hash_session_id(session_id) / slot) / upload.name
        os.link(upload, path)
        return path

    def create_result_directory(self, session_id: str, slot: str) -> Path:
        """Return an empty directory that replaces the earlier one of `slot`."""
        with suppress(FileNotFoundError):
            os.utime(self._claimed / _hash_session_id(session_id))
        return _replace_slot(self.results / _hash_session_id(session_id) / slot)

    def remove_session(self, session_id: str) -> None:
        """Remove the session's uploads and results."""
        for parent in (self._claimed, self.results):
            _remove_path(parent / _hash_session_id(session_id))

    def remove_expired_files(self) -> None:
        """Remove Gradio's copies of uploads, and the files of sessions whose heartbeat has stopped."""
        timeouts = dict.fromkeys(set(self.root.iterdir()) - {self._claimed, self.results}, UNCLAIMED_SECONDS)
        timeouts |= dict.fromkeys([*self._claimed.glob("*"), *self.results.glob("*")], IDLE_SECONDS)
        for path, seconds in timeouts.items():
            if max((file.st_mtime for file in _stat_files(path)), default=0) < time.time() - seconds:
                _remove_path(path)

    def measure_used_bytes(self) -> int:
        """Return the size of all files, with hard links counted once."""
        return sum({file.st_ino: file.st_size for file in _stat_files(self.root)}.values())


def _hash_session_id(session_id: str) -> str:
    # The client chooses the id, so it must not become a path as it is.
    return hashlib.sha256(ascii(session_id).encode()).hexdigest()[:16]


def _replace_slot(slot: Path) -> Path:
    _remove_path(slot)
    directory = slot / secrets.token_hex(16)
    directory.mkdir(parents=True)
    return directory


def _is_file_in(path: object, directory: Path, *, depth: int) -> bool:
    if not isinstance(path, str):
        return False
    # By its text first, so that the file system is never asked about a path elsewhere.
    candidate = Path(path)
    is_inside = candidate.is_relative_to(directory) and ".." not in candidate.parts
    return is_inside and len(candidate.parts) == len(directory.parts) + depth and os.path.isfile(path)  # noqa: PTH113


def _stat_files(path: Path) -> list[os.stat_result]:
    """Return the `stat` of `path` and of the files under it, which other threads may be removing."""
    results = []
    for file in [path, *(Path(directory, name) for directory, _, names in os.walk(path) for name in names)]:
        with suppress(FileNotFoundError):
            results.append(file.stat())
    return results


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
