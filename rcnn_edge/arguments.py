"""Argument types that the API's functions share, and their conversion."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import overload

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.config import Size

PathLike = str | os.PathLike[str]
SizeLike = str | tuple[int, int]


@overload
def to_path(path: PathLike) -> Path: ...
@overload
def to_path(path: None) -> None: ...
def to_path(path: PathLike | None) -> Path | None:
    """Convert `path` to a `Path`, and expand `~` as a shell does for a command."""
    return None if path is None else Path(os.path.expanduser(path))  # noqa: PTH111 (Path's can raise)


def to_paths(paths: PathLike | Sequence[PathLike], name: str) -> list[Path]:
    """Convert the argument `name`, one path or a non-empty sequence of them, to a list of distinct paths."""
    if isinstance(paths, str | os.PathLike):
        return [to_path(paths)]
    if not paths:
        raise RcnnError(f"{name} must be a path or a sequence of one or more paths, not {paths!r}")
    return list(dict.fromkeys(to_path(path) for path in paths))


def to_size(size: SizeLike | None) -> Size | None:
    """Convert "WxH" or (width, height) to a validated `Size`."""
    if size is None:
        return None
    if not isinstance(size, str | tuple | list):
        raise RcnnError(f'size must be "WxH" or (width, height), not {size!r}')
    return Size.parse(size if isinstance(size, str) else "x".join(map(str, size)))


def select_paths(*arguments: object) -> list[PathLike]:
    """Return the `arguments` that may name an input file: `classes` and `config` can also be collections."""
    return [argument for argument in arguments if isinstance(argument, str | os.PathLike)]
