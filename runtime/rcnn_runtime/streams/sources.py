"""Resolves paths, globs, addresses and sources files to `Source`s."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rcnn_runtime.errors import SourceError
from rcnn_runtime.media.media_file import MediaFile
from rcnn_runtime.streams.listing import list_media_files
from rcnn_runtime.streams.source_syntax import encode_login, remove_comment, split_name
from rcnn_runtime.system.redaction import escape_unprintable, redact

MAX_SOURCES = 64
"""The number that may be read concurrently. All unnamed files count as one."""
MAX_LIST_BYTES = 16 << 20
SCHEMES = ("rtsp", "rtsps", "http", "https")


@dataclass(frozen=True)
class Source:
    """One camera, or files that are read one after another."""

    name: str
    """Safe to print."""
    kind: Literal["files", "network", "device", "pipeline"]
    address: str = field(default="", repr=False)
    """Of a camera. It may hold a password."""
    files: tuple[MediaFile, ...] = field(default=(), repr=False)

    @property
    def live(self) -> bool:
        return self.kind != "files"


def select_detector_mode(
    sources: list[Source], max_frames: int | None = None
) -> Literal["latency", "throughput"]:
    """Return the `Detector` mode: "latency" for a camera or a single frame, and otherwise "throughput"."""
    if any(source.live for source in sources):
        return "latency"
    files = [file for source in sources for file in source.files]
    is_single_frame = len(files) == 1 and (max_frames == 1 or files[0].is_image)
    return "latency" if is_single_frame else "throughput"


def resolve_sources(sources: Any) -> list[Source]:
    """Resolve one source, a list, or a mapping from names. Raises `SourceError` for one that cannot work.

    A `Path` is always a file or directory. A string may also be a glob, a camera, `env:VARIABLE` or
    `NAME=SOURCE`. No camera is contacted.
    """
    if isinstance(sources, Mapping):
        named_sources: Iterator[tuple[str | None, Any]] = (
            (str(name), source) for name, source in sources.items()
        )
    else:
        entries = [sources] if isinstance(sources, str) or not hasattr(sources, "__iter__") else list(sources)
        if entries and all(isinstance(source, Source) for source in entries):
            return entries
        named_sources = map(_split_name, entries)
    parsed, named_count = [], 0
    for name, source in named_sources:
        parsed.append(_parse_source(name, source))
        named_count += bool(parsed[-1].name)
        _check_source_count(named_count)  # Before the rest, each of which may be a large directory to list.
    if not parsed:
        raise SourceError("no source was given")
    # Files without names share one reader, so that a shell's `*.mp4` does not open them all at once.
    resolved = [source for source in parsed if source.name]
    unnamed_sources = (source for source in parsed if not source.name)
    if files := tuple(dict.fromkeys(file for source in unnamed_sources for file in source.files)):
        resolved.insert(0, Source(files[0].name if len(files) == 1 else "files", "files", files=files))
    _check_source_count(len(resolved))
    name, count = Counter(source.name for source in resolved).most_common(1)[0]
    if count > 1:
        raise SourceError(f"{count} sources are called {name}: give each its own name, as NAME=SOURCE")
    for source in resolved:
        _require_readable_file(source.files)
    return resolved


def _check_source_count(source_count: int) -> None:
    if source_count > MAX_SOURCES:
        raise SourceError(f"too many sources were given: at most {MAX_SOURCES} can be read at once")


def read_sources_file(path: Path) -> list[str]:
    """Return the sources in a UTF-8 text file, which has one on each line and `#` comments."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_LIST_BYTES + 1)
        if len(content) > MAX_LIST_BYTES:
            raise SourceError(f"{path} is larger than the {MAX_LIST_BYTES >> 20} MiB allowed for sources")
        if b"\0" in content:  # No name or address can hold one. UTF-16 without its mark is full of them.
            raise UnicodeError
        lines = re.split(r"\r\n?|\n", content.decode("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise SourceError(f"cannot read {redact(str(path))}: {reason}") from None
    entries: list[str] = []
    for line_number, line in enumerate(lines, 1):
        try:
            entries += filter(None, [remove_comment(line, _expand_path)])
        except SourceError as error:
            raise SourceError(f"{path}, line {line_number}: {error}") from None
    if not entries:
        raise SourceError(f"{path} lists no sources: expected one a line, as NAME=SOURCE")
    return entries


def _split_name(source: Any) -> tuple[str | None, Any]:
    if isinstance(source, str) and not _expand_path(source):
        return split_name(source)
    return None, source


def _parse_source(name: str | None, source: Any) -> Source:
    if isinstance(source, int):
        name, source = name or str(source), f"/dev/video{source}"
    if not isinstance(source, str | os.PathLike):
        raise SourceError(f"expected a path, an address or a webcam's number, got {type(source).__name__}")
    text = os.fspath(source)
    if isinstance(source, str) and text.startswith("env:"):
        if not os.environ.get(variable := text[4:]):
            raise SourceError(f"the environment variable {redact(variable)} is not set")
        name, text = name or variable, os.environ[variable].strip()
    if isinstance(source, str) and (camera := _parse_camera(text)):
        return Source(escape_unprintable(redact(name or text)), *camera)
    matches = _expand_path(text) if isinstance(source, str) or Path(text).exists() else []
    if not matches:
        raise SourceError(f"{escape_unprintable(redact(text))}: no such file or directory")
    paths = list(list_media_files(matches, explicit=matches == [text]))
    if not paths:
        raise SourceError(f"{escape_unprintable(text)} holds no images or videos")
    if name and len(paths) == 1:
        return Source(name, "files", files=(MediaFile(name, paths[0]),))
    files = tuple(MediaFile(f"{name}:{path}" if name else str(path), path) for path in paths)
    return Source(name or "", "files", files=files)


def _parse_camera(text: str) -> tuple[Literal["network", "device", "pipeline"], str] | None:
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return "device", text
    if os.path.exists(text):  # noqa: PTH110 (unlike Path's, it does not raise on a long pipeline)
        return None
    if text.isdecimal():
        return "device", f"/dev/video{text}"
    if not (url := re.fullmatch(r"(\w+)://(.*)", text)):
        return ("pipeline", text.removeprefix("gst:")) if text.startswith("gst:") or " ! " in text else None
    scheme, location = url[1].lower(), url[2]
    if scheme == "csi" and location.isdecimal():
        return "pipeline", (
            f"nvarguscamerasrc sensor-id={location} ! video/x-raw(memory:NVMM),width=1280,height=720,"
            "framerate=30/1 ! nvvidconv ! video/x-raw,format=I420"
        )
    if scheme not in SCHEMES:
        raise SourceError(f"cannot open {redact(text)}: expected {'://, '.join(SCHEMES)}:// or csi://NUMBER")
    return "network", f"{scheme}://{encode_login(location)}"


def _expand_path(text: str) -> list[str]:
    if os.path.exists(text):  # noqa: PTH110
        return [text]
    return sorted(glob.glob(os.path.expanduser(text), recursive=True))  # noqa: PTH111, PTH207


def _require_readable_file(files: tuple[MediaFile, ...]) -> None:
    errors = []
    for file in files:
        try:
            return file.check_readable()
        except SourceError as error:
            errors.append(escape_unprintable(error))
    if errors:
        summary = f"\nNone of the {len(errors)} files can be read." if len(errors) > 1 else ""
        raise SourceError(errors[0] + summary)
