"""JSON reports as files."""

import json
from pathlib import Path
from typing import Any

from rcnn_runtime.system.output_kinds import OutputKind
from rcnn_runtime.system.output_paths import is_special_file, write_output


def encode_report(document: dict[str, Any]) -> str:
    """Return `document` as indented ASCII JSON."""
    return json.dumps(document, indent=2)


def write_report(document: dict[str, Any], json_path: Path | None, kind: OutputKind) -> None:
    """Save `document` as a report of this `kind`. Nothing is written if `json_path` is None or `-`."""
    if json_path is None or str(json_path) == "-":
        return
    text = encode_report(document) + "\n"
    if is_special_file(json_path):
        with json_path.open("a", encoding="ascii") as file:  # /dev/stdout may be a redirected file.
            file.write(text)
    else:
        with write_output(json_path, kind) as temporary_path:
            temporary_path.write_text(text, encoding="ascii")
