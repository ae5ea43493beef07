"""Detects a video file that is shorter than its header states, which FFmpeg would decode without an error."""

from pathlib import Path
from typing import Any, BinaryIO

_MATROSKA_SEGMENT = bytes.fromhex("18538067")


def is_truncated(path: Path, container: Any, stream: Any) -> bool:
    """Return whether `path`, open as a PyAV `container`, is truncated. Streaming formats never are."""
    container_format = container.format.name.split(",")[0]
    with path.open("rb") as file:
        if container_format == "avi":
            declared_size = _read_avi_size(file)
        elif container_format == "matroska":
            declared_size = _parse_matroska_size(file.read(1024))
        elif (
            container_format == "mov" and stream.frames and len(stream.index_entries)
        ):  # Fragmented files count none.
            last_entry = stream.index_entries[len(stream.index_entries) - 1]
            declared_size = last_entry.pos + last_entry.size
        else:
            return False
    return declared_size > path.stat().st_size


def _read_avi_size(file: BinaryIO) -> int:
    """A long file is a chain of RIFF chunks."""
    declared_size = 0
    while (header := file.read(8))[:4] == b"RIFF" and header[4:] != b"\xff" * 4:
        declared_size += declared_size % 2 + 8 + int.from_bytes(header[4:], "little")
        file.seek(declared_size + declared_size % 2)
    return declared_size


def _parse_matroska_size(head: bytes) -> int:
    """The leading zeros of the segment's size field give its length. All ones means an unknown size."""
    _, segment_id, rest = head.partition(_MATROSKA_SEGMENT)
    if not segment_id or len(rest) < 8:
        return 0
    length = 9 - rest[0].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(rest[:length], "big") & unknown
    return 0 if size == unknown else len(head) - len(rest) + length + size
