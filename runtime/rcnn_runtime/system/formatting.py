"""Numbers and lists in messages."""

from collections.abc import Iterable

from rcnn_runtime.system.redaction import escape_unprintable


def format_count(number: int, noun: str, plural: str = "") -> str:
    """Return text such as "1 box" or "1,200 boxes". Pass `plural` if it is not `noun` with s or es."""
    plural = plural or noun + ("es" if noun.endswith(("s", "x")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items, escaped and shortened, and append the number of the others."""
    items = list(items)
    remainder = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    texts = map(escape_unprintable, items[:max_items])
    shortened = (text if len(text) < 300 else f"{text[:140]}...{text[-140:]}" for text in texts)
    return ", ".join(shortened) + remainder
