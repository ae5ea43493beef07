"""Plain-text tables, which stay aligned when they are pasted or piped."""

from collections.abc import Sequence

from rich.cells import cell_len

from rcnn_runtime.system.redaction import escape_unprintable


def format_table(rows: Sequence[Sequence[str]], *, align_right: bool = False) -> list[str]:
    """Return one line for each of `rows`, with the cells padded to their column's width in a terminal.

    `align_right` applies to every column but the first, which holds the rows' labels.
    """
    rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (widths[column_index] - cell_len(cell))
        return padding + cell if align_right and column_index else cell + padding

    return ["  ".join(pad_cell(index, cell) for index, cell in enumerate(row)).rstrip() for row in rows]
