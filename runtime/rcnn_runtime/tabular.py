"""Results as tables: HTML for a notebook, and pandas for analysis."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from rcnn_runtime.errors import MissingExtraError

if TYPE_CHECKING:
    import pandas

Columns = Mapping[str, Sequence[Any] | np.ndarray]
MAX_HTML_ROWS = 100


class Tabular(ABC):
    """A result that a notebook displays as a table, and that converts to a DataFrame."""

    @abstractmethod
    def _get_columns(self) -> Columns:
        """The table's columns by name. All have the same length."""

    @abstractmethod
    def _get_caption(self) -> str:
        """A plain-text summary, shown above the table."""

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a copy of the table as a DataFrame. Raises `MissingExtraError` without pandas."""
        try:
            import pandas
        except ModuleNotFoundError as error:
            raise MissingExtraError("to_pandas() needs pandas: run pip install pandas") from error
        return pandas.DataFrame(dict(self._get_columns()), copy=True)

    def _repr_html_(self) -> str:
        columns = self._get_columns()
        header = "".join(f"<th>{escape(name)}</th>" for name in columns)
        rows = islice(zip(*columns.values(), strict=True), MAX_HTML_ROWS)
        body = "".join(f"<tr>{''.join(map(_format_cell, row))}</tr>" for row in rows)
        omitted_count = max(map(len, columns.values()), default=0) - MAX_HTML_ROWS
        footer = f"<p>{omitted_count:,} more in to_pandas()</p>" if omitted_count > 0 else ""
        # The CSS classes keep MathJax from typesetting text between dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._get_caption())}</p>'
            f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>{footer}</div>"
        )


def _format_cell(value: object) -> str:
    if isinstance(value, float | np.floating):
        value = f"{value:.1f}" if abs(float(value)) >= 100 else f"{value:.4g}"
    return f"<td>{'' if value is None else escape(str(value))}</td>"
