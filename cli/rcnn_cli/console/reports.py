"""A command's report on standard output."""

from pathlib import Path
from typing import Any

from rcnn_runtime.system.json_report import encode_report


def print_report(text: str, document: dict[str, Any], json_path: Path | None) -> None:
    """Print `text` or, if `json_path` is `-`, `document` as JSON."""
    print(encode_report(document) if str(json_path) == "-" else text)
