"""The `score` option: one minimum score, or one for each class."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rcnn_runtime.errors import ModelError
from rcnn_runtime.models.class_names import select_class_names

DEFAULT_SCORE = 0.5
OTHER_CLASSES = "*"
ScoreLike = float | str | Mapping[str, float]

# A name ends only where `=NUMBER` does, so it may contain commas and equals signs.
_NUMBER = r"\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*(?:,|\Z)"
_LEADING_NUMBER, _CLASS_SCORE = re.compile(_NUMBER), re.compile(f"(.+?)={_NUMBER}", re.DOTALL)


class ScoreThresholds(NamedTuple):
    """The minimum scores of the classes in `by_class`, and `default` for the others."""

    default: float
    by_class: Mapping[str, float]

    @classmethod
    def parse(cls, score: ScoreLike) -> "ScoreThresholds":
        """Read a number, a mapping from class names and "*", or text such as "0.4,person=0.7"."""
        values = _parse_text(score) if isinstance(score, str) else score
        by_class = {}
        for name, value in values.items() if isinstance(values, Mapping) else [(OTHER_CLASSES, values)]:
            try:
                by_class[name] = float(value)
            except (TypeError, ValueError):
                raise ModelError(f"score must be a number from 0 to 1, not {value!r}") from None
            if not 0 <= by_class[name] <= 1:
                raise ModelError(f"score must be from 0 to 1, not {value}")
        return cls(by_class.pop(OTHER_CLASSES, DEFAULT_SCORE), by_class)

    @property
    def minimum(self) -> float:
        """The lowest threshold."""
        return min([self.default, *self.by_class.values()])

    def to_array(self, class_names: Sequence[str]) -> np.ndarray:
        """Return the (K,) float32 thresholds of `class_names`. An unknown name raises `RcnnError`."""
        scores = {
            known_name: score
            for name, score in self.by_class.items()
            for known_name in select_class_names([str(name)], class_names)
        }
        return np.array([scores.get(name, self.default) for name in class_names], np.float32)


def format_thresholds(default: float, by_class: Mapping[str, float]) -> str:
    """Return the text that `ScoreThresholds.parse` reads as these thresholds."""
    return ",".join([f"{default:g}", *(f"{name}={score:g}" for name, score in by_class.items())])


def _parse_text(text: str) -> dict[str, str]:
    leading_number = _LEADING_NUMBER.match(text)
    scores = {OTHER_CLASSES: leading_number[1]} if leading_number else {}
    position = leading_number.end() if leading_number else 0
    while position < len(text) or not scores:
        if not (match := _CLASS_SCORE.match(text, position)):
            raise ModelError(f"score must be a number, or have the form 0.5,person=0.7,car=0.3, not {text!r}")
        if (name := match[1].strip()) in scores:
            raise ModelError(f"score has two values for {name!r}")
        scores[name], position = match[2], match.end()
    return scores
