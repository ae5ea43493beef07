"""Paths in label files, which may come from another machine or operating system."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

_UPLOAD_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)(?=.)")
"""Eight hexadecimal digits that are not a date."""


def make_absolute(path: Path) -> Path:
    """Return `path` as absolute and without `..`. Symlinks stay, since a label file is beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def parse_path(text: str) -> Path:
    """Parse a path that may have Windows separators."""
    return Path(text.replace("\\", "/"))


def parse_image_name(text: str) -> Path:
    """Parse an image's path or URL. Label Studio gives a local file as `/data/local-files/?d=PATH`."""
    if "?" in text:
        if match := re.search(r"/local-files/?\?d=([^&]+)", text):
            text = unquote(match[1])
        elif "://" in text:
            text = text.partition("?")[0]
    return parse_path(text)


def strip_upload_prefix(name: str) -> str:
    """Return the file name `name` without the random prefix that Label Studio gives an upload."""
    return _UPLOAD_PREFIX.sub("", name)


def relocate_path(path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the candidates for `path` in a moved data set: itself, then its last parts, under each root."""
    starts = range(len(path.parts))
    for start in (*starts[:1], *starts[1:][-8:]):
        for root in roots:
            yield make_absolute(root.joinpath(*path.parts[start:]))


def find_file(candidates: Iterable[Path]) -> Path | None:
    """Return the first of `candidates` that is a file. Unlike `Path.is_file`, this accepts overlong names."""
    return next(filter(os.path.isfile, candidates), None)


def find_existing(candidates: Iterable[Path]) -> Path | None:
    """Return the first of `candidates` that exists, as a file or as a directory."""
    return next(filter(os.path.exists, candidates), None)
