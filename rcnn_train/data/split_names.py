"""Recognises the names of splits in values, file names and directory names."""

import re
from collections.abc import Iterable

NO_SPLIT = "unsplit"
UNKNOWN_SPLIT = "unknown"
"""The split of an image whose labels name an unrecognised one. Unlike `NO_SPLIT`, nothing overrides it."""

_SPLITS = ("trainval", "train", "val", "test")
_SPLIT_WORD = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation|ate)?)?|test(?:ing)?)(?![a-z])")
_GENERIC_WORD = re.compile(
    r"(data|sub)?(sets?)?|splits?|images?|imgs?|pics|photos|frames|files|labels?|ann(o|otation)?s?|instances"
    r"|obj|coco|voc|yolo|part|batch|fold|dev|v"
)


def parse_split_name(*names: str) -> str:
    """Return train, val, trainval or test for the first of `names` with such a word, or else `NO_SPLIT`."""
    for name in names:
        if words := _SPLIT_WORD.findall(name.lower()):
            return next(filter(words[-1].startswith, _SPLITS))
    return NO_SPLIT


def parse_path_split(name: str, sibling_names: Iterable[str], is_file: bool) -> str:
    """Return the split that the directory name or file stem `name` denotes, or `NO_SPLIT`.

    A name with other words, such as `test_tube`, may be a class. It denotes a split only if one of
    `sibling_names` has the same words and another split, or if it is a file's and those words come first.
    """
    split, subject = parse_split_name(name), _list_subject_words(name)
    if not subject or (is_file and not _list_subject_words(_SPLIT_WORD.split(name.lower())[-1])):
        return split
    has_counterpart = any(
        parse_split_name(sibling) not in (split, NO_SPLIT) and _list_subject_words(sibling) == subject
        for sibling in sibling_names
    )
    return split if has_counterpart else NO_SPLIT


def _list_subject_words(name: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+", _SPLIT_WORD.sub(" ", name.lower()))
    return [word for word in words if not _GENERIC_WORD.fullmatch(word)]
