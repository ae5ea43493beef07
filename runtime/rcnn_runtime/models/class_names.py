"""Matching of class names, which models, data sets and users spell in different ways."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from unicodedata import normalize

import numpy as np

from rcnn_runtime.errors import RcnnError


def normalize_class_name(name: str) -> str:
    """Case-fold `name`, and replace the spaces, hyphens or underscores between its words by one space."""
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", " ", normalize("NFKC", name).strip().casefold())


def match_class_names(names: Iterable[str], known_names: Sequence[str]) -> np.ndarray:
    """Return the int64 index in `known_names` of each of `names`, or -1 where there is no match.

    An exact match takes precedence over a normalized one, and the first of several is used.
    """
    reversed_entries = list(enumerate(known_names))[::-1]
    exact = {name: index for index, name in reversed_entries}
    normalized = {normalize_class_name(name): index for index, name in reversed_entries}
    indices = [exact.get(name, normalized.get(normalize_class_name(name), -1)) for name in names]
    return np.array(indices, np.int64)


def select_class_names(only: str | Iterable[str], known_names: Sequence[str]) -> list[str]:
    """Return the `known_names` that the class filter `only`, a list or "A,B", keeps.

    A name selects its exact match or, without one, every normalized match. An unknown name raises
    `RcnnError`.
    """
    if isinstance(only, str):
        if not only.strip(", "):
            raise RcnnError("no class was named to keep: expected names as A,B")
        only = [only] if only in known_names else only.split(",")
    selected = []
    for name in filter(None, map(str.strip, only)):
        key = normalize_class_name(name)
        matches = [known for known in known_names if normalize_class_name(known) == key]
        if not matches:
            nearest = ", ".join(map(repr, get_close_matches(name, known_names, n=8, cutoff=0)))
            raise RcnnError(f"the model has no class {name!r}; the nearest are {nearest}")
        selected += [name] if name in matches else matches
    return selected
