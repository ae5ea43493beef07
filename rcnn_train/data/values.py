"""Parses the values in label files. An invalid one raises `MalformedError`, which names its `field`."""

import re
import reprlib
from typing import Any

from rcnn_train.data.problems import MalformedError

_NUMBER = re.compile(r"[-+]?[.,]?\d[-+.,\deE]*$")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def parse_number(value: Any, field: str) -> float:
    """Parse a finite number. In text, the decimal separator may be a point or a comma."""
    try:
        # float() would accept the underscores of Python's literals.
        number = float(value.replace(",", ".").replace("_", "?") if isinstance(value, str) else value)
        if abs(number) < 1e15 and not isinstance(value, bool):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    cause = "is missing" if value in (None, "") else f"is not a number: {reprlib.repr(value)}"
    raise MalformedError(f"{field} {cause}")


def is_number(text: str) -> bool:
    """Whether `text` has the form of a number."""
    return bool(_NUMBER.match(text))


def parse_points(points: Any) -> tuple[list[float], list[float]]:
    """Parse a list of two or more [x, y] pairs, and return the x and the y coordinates."""
    is_list = isinstance(points, list) and len(points) >= 2
    if not is_list or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise MalformedError(f"points must be two or more [x, y] pairs, not {reprlib.repr(points)}")
    return [parse_number(x, "points") for x, _ in points], [parse_number(y, "points") for _, y in points]


def parse_integer(value: Any, field: str) -> int:
    """Parse an integer that fits in 64 bits. It may be written as a float, such as `3.0`."""
    if type(value) is int and abs(value) < 2**63:
        return value
    if not (number := parse_number(value, field)).is_integer():
        raise MalformedError(f"{field} is not an integer: {reprlib.repr(value)}")
    return int(number)


def parse_flag(value: Any, field: str) -> bool:
    """Parse a boolean. A missing value is False."""
    text = str(value).strip().lower() if isinstance(value, str | int | float | None) else "?"
    if text in ("1", "1.0", "true", "yes"):
        return True
    if text in ("0", "0.0", "false", "no", "", "none", "unspecified"):
        return False
    raise MalformedError(f"{field} must be 0 or 1, not {reprlib.repr(value)}")


def parse_name(value: Any, field: str) -> str:
    """Parse a class or file name, and strip its whitespace."""
    if not isinstance(value, str | int) or not (text := str(value).strip()):
        raise MalformedError(f"{field} is missing")
    if len(text) > 4096 or _CONTROL_CHARACTER.search(text):
        raise MalformedError(f"{field} is too long or has a control character: {reprlib.repr(text)}")
    return text


def parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Parse an image's declared size. Return None if a side is missing or 0, which means unknown."""
    size = round(parse_number(width or 0, "width")), round(parse_number(height or 0, "height"))
    return size if min(size) > 0 else None
