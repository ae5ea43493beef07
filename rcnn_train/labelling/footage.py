"""Finds the images and videos that a user names, and gives each a distinct file name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from rcnn_runtime.errors import SourceError
from rcnn_runtime.media.frame_sampling import FrameSampler
from rcnn_runtime.media.media_file import MEDIA_SUFFIXES
from rcnn_train.data.file_index import walk_directory
from rcnn_train.data.paths import make_absolute


def create_sampler(
    sources: Sequence[Path], *, start: int = 0, stop: int | None = None, step: int = 1
) -> FrameSampler:
    """Return a sampler of the files and directories `sources`. A named file must be readable."""
    if stop is not None and stop <= start:
        raise SourceError(f"--stop {stop} must come after --start {start}")
    paths = dict.fromkeys(make_absolute(path) for source in sources for path in _list_files(source))
    return FrameSampler(paths, slice(start, stop, step), required=map(make_absolute, sources))


def _list_files(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        # A camera's address may hold a password, so it is not repeated.
        if re.match(r"[a-zA-Z]{2,}:[/\\]|\d+$|/dev/", str(source)):
            raise SourceError("rcnn label takes files; record the camera first, for example with ffmpeg")
        raise SourceError(f"{source} does not exist")
    files = [file for file in walk_directory(source) if file.suffix.lower() in MEDIA_SUFFIXES]
    if not files:
        raise SourceError(f"{source} holds no images or videos")
    return files


def make_distinct_stems(files: Sequence[Path]) -> list[str]:
    """Return a portable stem for each file, with its directory's name if `files` are in several."""
    has_several_directories = len({file.parent for file in files}) > 1
    stems: dict[str, str] = {}
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    for file in files:
        base_stem = re.sub(
            r"[^\w.-]+", "_", f"{file.parent.name}_{file.stem}" if has_several_directories else file.stem
        )
        base_stem = base_stem[-50:].lstrip(".-") or "_"
        candidates = (
            f"{number}_{base_stem}" if number else base_stem for number in numbers[base_stem.casefold()]
        )
        stem = next(candidate for candidate in candidates if candidate.casefold() not in stems)
        stems[stem.casefold()] = stem
    return list(stems.values())
