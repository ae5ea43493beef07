"""Writes the error report's files. The page's script renders its data, and never treats it as markup."""

import base64
import hashlib
import json
import math
from importlib.resources import files
from pathlib import Path
from string import Template

from rcnn_runtime.system.output_kinds import COCO_RESULTS, ERROR_PAGE
from rcnn_runtime.system.output_paths import Output, check_outputs, write_output
from rcnn_train.evaluation.coco_results import write_coco_results
from rcnn_train.evaluation.error_analysis import ErrorAnalysis
from rcnn_train.evaluation.page.content import build_page_content
from rcnn_train.evaluation.results import Evaluation

PAGE_NAME, PREDICTIONS_NAME = "index.html", "predictions.json"


def list_report_outputs(directory: Path | None) -> list[Output]:
    """Return the files of a report in `directory`, for `check_outputs`."""
    return (
        [(directory / PAGE_NAME, ERROR_PAGE), (directory / PREDICTIONS_NAME, COCO_RESULTS)]
        if directory
        else []
    )


def write_error_report(
    directory: Path, scores: Evaluation, errors: ErrorAnalysis, title: str, *, timeout: float = math.inf
) -> Path:
    """Write the page and the predictions into `directory`, and return the page's path.

    Args:
        directory: It is created if needed. Only an earlier report's files are replaced.
        scores: The result of `evaluate`.
        errors: The result of `analyze_errors` for the same detections.
        title: The page's heading.
        timeout: Seconds after which no more images are embedded. The page links to the others.
    """
    check_outputs(list_report_outputs(directory))
    content = build_page_content(scores, errors, title, directory, timeout)
    html, style, script = (
        files(__package__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    page = Template(html).substitute(
        marker=ERROR_PAGE.marker,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without `<`, no name can end the element.
        content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    detections = errors.detections.select_rows(errors.detections.labels < errors.data_class_count)
    write_coco_results(directory / PREDICTIONS_NAME, errors.dataset, detections)
    with write_output(directory / PAGE_NAME, ERROR_PAGE) as temporary_path:
        temporary_path.write_bytes(page.encode())
    return directory / PAGE_NAME
