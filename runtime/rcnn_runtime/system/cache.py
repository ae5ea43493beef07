"""A size-limited LRU cache of converted models, keyed by a hash of their inputs.

An entry's name also holds the CRC-32 of its content, so one rename publishes both, and each use verifies it.
"""

import hashlib
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.log import log
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_runtime.system.installation import get_version

DEFAULT_LIMIT_GB = 4
GRACE_SECONDS = 60.0
"""The time after its last use during which a file is never evicted."""

# RCNN_CACHE may name a directory that holds other files too.
_ENTRY_NAME = re.compile(
    r"(?P<stem>rcnn-[0-9a-f]{32})(-[0-9a-f]{8})?(?P<suffix>.*?)(?P<leftover>\.lock|\.drafts)?"
)


def get_cache_directory() -> Path:
    """Return `RCNN_CACHE` or, if it is not set, the platform's cache directory for rcnn-edge."""
    return Path(os.environ.get("RCNN_CACHE") or user_cache_path("rcnn-edge")).expanduser()


def hash_file(path: Path) -> str:
    """Return the file's SHA-256 in hexadecimal. It is recomputed only if the file has changed."""
    status = path.stat()
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _hash_file_version(path.resolve(), version)


@lru_cache(maxsize=64)
def _hash_file_version(path: Path, _version: tuple[int, ...]) -> str:
    file_hash = hashlib.sha256()
    for block in _read_blocks(path):
        file_hash.update(block)
    return file_hash.hexdigest()


def _read_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            yield block


def get_or_create_entry(key: object, suffix: str, write: Callable[[Path], object]) -> Path:
    """Return the cached file for the JSON-serializable `key`. `write(path)` creates a missing or damaged one.

    Concurrent callers wait for the first to finish the file. Open it within `GRACE_SECONDS`, or call again:
    creating an entry evicts the least recently used ones over the size limit. The file must not be modified.
    """
    base_path = _get_base_path(key, suffix)
    entry = _find_intact_entry(base_path)
    # In this order, an evicting process either sees the use, or still holds the lock, or has finished.
    if entry and not os.path.exists(f"{base_path}.lock") and os.path.exists(entry):  # noqa: PTH110 (Path's may raise)
        return entry
    limit = _get_size_limit()
    with ExitStack() as stack:
        try:
            staging_path = stack.enter_context(_lock_entry(base_path, wait=True))
        except OSError as error:
            if entry:
                return entry  # A read-only cache that was copied with a lock in it.
            raise RcnnError(
                f"cannot use the cache {base_path.parent}: {error.strerror}. "
                "Set RCNN_CACHE to another directory"
            ) from error
        if not (entry := _find_intact_entry(base_path)):
            for damaged in _list_entries(base_path):
                log.warning("The cache entry %s is damaged, so it is rebuilt.", damaged)
            entry = _publish_entry(base_path, staging_path, write)
    _prune_cache(base_path.parent, limit)
    return entry


def find_entry(key: object, suffix: str) -> Path | None:
    """Return the intact file for `key`, or None. It never waits for a process that is creating the file."""
    return _find_intact_entry(_get_base_path(key, suffix))


def read_entry(key: object, suffix: str) -> bytes:
    """Return the content of the file for `key`, or empty bytes if it is missing or damaged."""
    with suppress(OSError):  # Another process has just replaced it.
        if entry := find_entry(key, suffix):
            return entry.read_bytes()
    return b""


def store_entry(key: object, suffix: str, content: bytes) -> None:
    """Create or replace the file for `key`. It only saves time later, so a failure to write is ignored."""
    base_path, limit = _get_base_path(key, suffix), _get_size_limit()
    with suppress(OSError, RcnnError):
        with _lock_entry(base_path, wait=True) as staging_path:
            _publish_entry(base_path, staging_path, lambda path: path.write_bytes(content))
        _prune_cache(base_path.parent, limit)


def _get_base_path(key: object, suffix: str) -> Path:
    """Return an entry's path without its checksum. The entry's lock is named after it."""
    name = hashlib.sha256(json.dumps([get_version(), key], sort_keys=True).encode()).hexdigest()[:32]
    return get_cache_directory() / f"rcnn-{name}{suffix}"


def _format_entry_name(base_path: Path, checksum: str) -> str:
    stem, dot, suffix = base_path.name.partition(".")
    return f"{stem}-{checksum}{dot}{suffix}"


def _compute_checksum(path: Path) -> str:
    checksum = 0
    for block in _read_blocks(path):
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _list_entries(base_path: Path) -> list[Path]:
    with suppress(OSError):
        return list(base_path.parent.glob(_format_entry_name(base_path, "?" * 8)))
    return []


def _find_intact_entry(base_path: Path) -> Path | None:
    for entry in _list_entries(base_path):
        _mark_used(entry)
        with suppress(OSError):  # It is unreadable, or another process has removed it.
            if entry.name == _format_entry_name(base_path, _compute_checksum(entry)):
                return entry
    return None


def _publish_entry(base_path: Path, staging_path: Path, write: Callable[[Path], object]) -> Path:
    """Write the entry, in place of any earlier one. The caller holds its lock."""
    with write_atomically(staged_path := staging_path / base_path.name) as temporary_path:
        write(temporary_path)
    for old_entry in _list_entries(base_path):
        with suppress(OSError):
            old_entry.unlink()
    entry_name = _format_entry_name(base_path, _compute_checksum(staged_path))
    entry = staged_path.replace(base_path.with_name(entry_name))
    _mark_used(entry)
    return entry


def _get_size_limit() -> float:
    text = os.environ.get("RCNN_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise RcnnError(f"RCNN_CACHE_GB must be a number of gigabytes, such as 0.5 or 20, not {text!r}")


def _mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


@contextmanager
def _lock_entry(path: Path, *, wait: bool) -> Iterator[Path]:
    """Lock `path` for creation or removal. Yield a staging directory that is removed with the lock."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path, staging_path = Path(f"{path}.lock"), Path(f"{path}.drafts")
    with FileLock(lock_path, timeout=-1 if wait else 0):
        try:
            yield staging_path
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)
            with suppress(OSError):
                lock_path.unlink()


def _prune_cache(directory: Path, limit: float) -> None:
    """Remove what killed processes left, then evict the least recently used files down to `limit` bytes."""
    statuses, base_paths = {}, {}
    for entry in directory.glob("rcnn-*"):
        with suppress(OSError):  # Another process holds its lock, or has removed it.
            if not (match := _ENTRY_NAME.fullmatch(entry.name)):
                continue
            base_paths[entry] = directory / (match["stem"] + match["suffix"])
            if match["leftover"]:
                with _lock_entry(base_paths[entry], wait=False):
                    continue
            statuses[entry] = entry.stat()
    excess_bytes = sum(status.st_size for status in statuses.values()) - limit
    for file in sorted(statuses, key=lambda file: statuses[file].st_mtime):
        if excess_bytes <= 0:
            return
        try:
            with _lock_entry(base_paths[file], wait=False):
                # The age may be negative: a board without a clock battery boots with a date in the past.
                if abs(time.time() - file.stat().st_mtime) < GRACE_SECONDS:
                    continue
                file.unlink()
        except FileNotFoundError:
            pass
        except OSError:
            continue
        excess_bytes -= statuses[file].st_size
