"""Determines what the values after the class mean in YOLO rows that have more than a box.

Ultralytics writes a box, a polygon, or a box and keypoints, and may append a confidence and a track id. One
row cannot tell these apart, so the rows of a whole directory decide.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rcnn_train.data.collector import Box, enclose_points
from rcnn_train.data.problems import MalformedError

Row = Sequence[float]
_TOLERANCE = 0.05
"""The fraction of the image's size by which a box may cross the edge, or a keypoint its box."""


class RowLayout(NamedTuple):
    """The meaning of a row's values after the class."""

    is_polygon: bool
    ignored_values: str = ""
    """A description of the values that are not part of the shape, if that was inferred."""
    trailing_count: int = 0
    """The number of values after a polygon."""
    is_ambiguous: bool = False
    """Whether the polygons also fit a box and keypoints."""


BOX_FIRST = RowLayout(is_polygon=False)


def infer_row_layout(rows: Sequence[Row]) -> RowLayout:
    """Return the layout that fits all `rows`, each of which has more than 4 values."""
    is_ambiguous = False
    if rows and all(map(_starts_with_box, rows)):
        if all(map(_has_box_suffix, rows)):
            return RowLayout(False, "a confidence or a track id")
        if len(set(map(len, rows))) == 1:
            fits_pose = _have_keypoints_in_box(rows)
            # If values 3 and 4 are also a point in the box, they may be a polygon's second vertex.
            is_ambiguous = fits_pose and all(_is_in_box(row, row[2], row[3]) for row in rows)
            if _have_visibility_flags(rows) or (fits_pose and not is_ambiguous):
                return RowLayout(False, "keypoints")
    is_odd = all(len(row) % 2 for row in rows)
    has_track_ids = all(_is_track_id(row[-1]) for row in rows) and any(row[-1] > 1 for row in rows)
    if rows and (is_odd or has_track_ids):
        return RowLayout(True, "a confidence or a track id", 1 if is_odd else 2, is_ambiguous)
    return RowLayout(True, is_ambiguous=is_ambiguous)


def parse_row_box(values: Row, layout: RowLayout, label: int) -> Box:
    """Return the box, in fractions of the image's size, of a row with `values` after its class."""
    is_box = len(values) == 4 or not layout.is_polygon
    coordinates = values[:4] if is_box else values[: len(values) - layout.trailing_count]
    if len(coordinates) < (4 if is_box else 6) or len(coordinates) % 2:
        expected = "a box has 5 (class x y width height) and a polygon 7, 9, ..."
        raise MalformedError(f"{len(values) + 1} values, where {expected}")
    if max(coordinates) > 2:
        raise MalformedError(
            f"{max(coordinates):g} looks like pixels; YOLO takes fractions of the image size"
        )
    if not is_box:
        return enclose_points(coordinates[0::2], coordinates[1::2], label)
    x, y, width, height = coordinates
    return Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2, label)


def _starts_with_box(row: Row) -> bool:
    return all(0 <= row[axis + 2] / 2 <= 0.5 + _TOLERANCE - abs(row[axis] - 0.5) for axis in (0, 1))


def _is_track_id(value: float) -> bool:
    return value >= 1 and value.is_integer()


def _has_box_suffix(row: Row) -> bool:
    if len(row) == 5:
        return 0 <= row[4] <= 1 or _is_track_id(row[4])
    return len(row) == 6 and 0 <= row[4] <= 1 and _is_track_id(row[5])


def _have_visibility_flags(rows: Sequence[Row]) -> bool:
    return (len(rows[0]) - 4) % 3 == 0 and all(flag in (0, 1, 2) for row in rows for flag in row[6::3])


def _have_keypoints_in_box(rows: Sequence[Row]) -> bool:
    """Whether the values after the box in `rows`, which have one length, are points in that box."""
    value_count = len(rows[0]) - 4
    return any(
        all(_are_keypoints_in_box(row, stride, len(row) - trailing_count) for row in rows)
        for stride in (2, 3)
        for trailing_count in (0, 1, 2)
        if value_count > trailing_count and (value_count - trailing_count) % stride == 0
        if not trailing_count or value_count - trailing_count >= 3 * stride
    )


def _are_keypoints_in_box(row: Row, stride: int, stop: int) -> bool:
    points = (row[start : start + stride] for start in range(4, stop, stride))
    visible_points = [(x, y) for x, y, *scores in points if (x or y) and min(scores, default=1) >= 0.5]
    return all(_is_in_box(row, x, y) for x, y in visible_points) and (stride == 2 or bool(visible_points))


def _is_in_box(row: Row, x: float, y: float) -> bool:
    return abs(x - row[0]) <= row[2] / 2 + _TOLERANCE and abs(y - row[1]) <= row[3] / 2 + _TOLERANCE
