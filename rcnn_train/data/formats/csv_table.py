"""CSV with one box in each row, as TensorFlow's tools, Roboflow and spreadsheets write it."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from rcnn_train.data.collector import MAX_FRACTION, Box, Collector, LabelledImage, are_fractions
from rcnn_train.data.parsing import read_text
from rcnn_train.data.problems import DataError, MalformedError, Problem
from rcnn_train.data.values import parse_flag, parse_image_size, parse_name, parse_number

MAX_HEADER_ROW = 30
"""The header is searched in this many non-empty rows."""
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED_COLUMNS = ("filename", "class", *_CORNERS)
# In lower case, without spaces or punctuation. If a file has two aliases of a column, the earlier is used.
_COLUMN_ALIASES = {
    "filename": ("filename", "file", "imagepath", "imagename", "image", "path", "filepath", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "split": ("split", "subset", "set", "partition"),
    "crowd": ("iscrowd", "crowd", "isgroupof"),
    "difficult": ("difficult",),
}
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d?([.,])\d{3}")


def read_csv(files: list[Path], collector: Collector) -> None:
    """Add the images that the CSV or TSV `files` list to `collector`."""
    for file in files:
        table = _CsvTable(file)
        file_split = collector.file_index.infer_file_split(file)
        images: dict[tuple[str, str], LabelledImage] = {}
        declared_splits: dict[str, str] = {}
        for line_number, row in table.iterate_rows():
            try:
                if row.get("split"):  # It is often given only in an image's first row.
                    declared_splits[row["filename"]] = collector.parse_declared_split(row["split"], file)
                split = declared_splits.get(row["filename"], file_split)
                key = parse_name(row["filename"], "filename"), split
                box = table.parse_box(row, collector)
                if key not in images:
                    images[key] = LabelledImage(file, [], table.parse_image_size(row, box))
            except MalformedError as error:
                raise error.with_location(file, line_number) from None
            if box:
                images[key].boxes.append(box)
        if is_normalized := _has_fractions([box for image in images.values() for box in image.boxes]):
            collector.problems.add(Problem.FRACTIONS, file)
        for (file_name, split), image in images.items():
            collector.add_image_by_name(file_name, split, image._replace(is_normalized=is_normalized))
    collector.report_unlabelled_images()


def _has_fractions(boxes: list[Box]) -> bool:
    return all(box.x2 <= MAX_FRACTION for box in boxes) and are_fractions(
        np.array([box[:4] for box in boxes])
    )


class _CsvTable:
    """A file whose delimiter and header row are those that give the most required columns."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_text(path)
        candidates = (
            (_find_columns(cells), delimiter, line_number, cells)
            for delimiter in ",;\t|"
            for line_number, cells in islice(self._split_rows(delimiter, self.text[: 2**16]), MAX_HEADER_ROW)
        )
        self.column_indices, self.delimiter, self.header_line, self.header = max(
            candidates, key=lambda header: len(header[0].keys() & _REQUIRED_COLUMNS), default=({}, ",", 1, [])
        )
        if missing := [column for column in _REQUIRED_COLUMNS if column not in self.column_indices]:
            raise DataError(
                f"{path}, line {self.header_line}: no column {', '.join(missing)}; "
                f"the header must name {', '.join(_REQUIRED_COLUMNS)}"
            )

    def _split_rows(self, delimiter: str, text: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise DataError(f"{self.path}, line {reader.line_num}: not valid CSV: {error}") from None

    def iterate_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield the line number and the cells, by standard column name, of each row below the header."""
        width = len(self.header)
        for line_number, cells in self._split_rows(self.delimiter, self.text):
            if line_number <= self.header_line or cells == self.header:  # Concatenated files repeat it.
                continue
            if any(cells[width:]):
                raise DataError(f"{self.path}, line {line_number}: {len(cells)} values for {width} columns")
            cells += [""] * (width - len(cells))
            yield line_number, {column: cells[index] for column, index in self.column_indices.items()}

    def parse_box(self, row: dict[str, str], collector: Collector) -> Box | None:
        """Return the row's box, or None if the row only names an image without objects."""
        if not row["class"] and not any(row[corner] for corner in _CORNERS):
            return None
        x1, y1, x2, y2 = (self._parse_number(row, corner) for corner in _CORNERS)
        flags = (column in row and parse_flag(row[column], column) for column in ("crowd", "difficult"))
        return Box(x1, y1, x2, y2, collector.register_class(parse_name(row["class"], "class")), *flags)

    def parse_image_size(self, row: dict[str, str], box: Box | None) -> tuple[int, int] | None:
        """Return the row's width and height, unless they are missing or are those of `box`."""
        if not (row.get("width") and row.get("height")):
            return None
        size = parse_image_size(self._parse_number(row, "width"), self._parse_number(row, "height"))
        if size and box and abs(size[0] - (box.x2 - box.x1)) <= 1 and abs(size[1] - (box.y2 - box.y1)) <= 1:
            return None
        return size

    def _parse_number(self, row: dict[str, str], column: str) -> float:
        """`1,234` is accepted, as a decimal, only if other numbers in the file have a decimal comma."""
        text = row[column]
        match = _GROUPED_THOUSANDS.fullmatch(text)
        if match and (match[1] == "," or self.delimiter == ";") and match[1] not in self._decimal_separators:
            hint = "save numbers without digit grouping"
            raise MalformedError(f"{column} {text} may be thousands or a fraction; {hint}")
        return parse_number(text, column)

    @cached_property
    def _decimal_separators(self) -> set[str]:
        cells = (row[corner] for _, row in self.iterate_rows() for corner in _CORNERS)
        unambiguous_cells = (cell for cell in cells if not _GROUPED_THOUSANDS.fullmatch(cell))
        return {separator for cell in unambiguous_cells for separator in ".," if separator in cell}


def _find_columns(header: list[str]) -> dict[str, int]:
    """Return the index in `header` of each standard column that it has."""
    names = [re.sub(r"\(.*\)|[\W_]", "", cell[:100].lower()) for cell in header]
    return {
        column: names.index(alias)
        for column, aliases in _COLUMN_ALIASES.items()
        if (alias := next((alias for alias in aliases if alias in names), None))
    }
