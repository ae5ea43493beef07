"""The axis-aligned bounding boxes of rotated shapes."""

import math

Corners = tuple[float, float, float, float]


def enclose_rotated_rectangle(corners: Corners, degrees: float) -> Corners:
    """Return the xyxy box around the xyxy rectangle `corners`, rotated by `degrees` about its centre."""
    x1, y1, x2, y2 = corners
    if not degrees or x2 <= x1 or y2 <= y1:  # An invalid rectangle stays invalid, so that it is reported.
        return corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, rx, ry = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    half_width, half_height = rx * cos + ry * sin, rx * sin + ry * cos
    return x - half_width, y - half_height, x + half_width, y + half_height


def enclose_ellipse(x: float, y: float, rx: float, ry: float, degrees: float) -> Corners:
    """Return the xyxy box around the ellipse with centre `x`, `y` and radii `rx`, `ry`, after rotation."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height
