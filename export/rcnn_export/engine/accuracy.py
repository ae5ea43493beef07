"""Compares an engine with its source model by AP, on a labelled data set."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from rcnn_runtime import Detector
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.graph.transforms import get_metadata, write_signature
from rcnn_runtime.log import log
from rcnn_runtime.progress import report_progress
from rcnn_runtime.system.formatting import format_count
from rcnn_train.data import Dataset
from rcnn_train.evaluation import evaluate_detector

MAX_AP_DROP = 0.3
"""In points of COCO AP, from 0 to 100."""


def compute_source_ap(graph: onnx.ModelProto, dataset: Dataset) -> float:
    """Return the AP of `graph` in points. It has the engine's frame size, so both letterbox alike."""
    metadata = get_metadata(graph)
    write_signature(graph, metadata.model_copy(update={"assumed": ()}))  # They have been reported.
    with TemporaryDirectory(prefix="rcnn-") as directory:
        path = Path(directory, "source.onnx")
        path.write_bytes(graph.SerializeToString())
        ap = _compute_ap(path, dataset, "Source", backend="onnxruntime", precision=metadata.precision)
    if not ap:
        raise RcnnError("the model finds none of the objects in --data, so a comparison there proves nothing")
    return ap


def check_ap_drop(source_ap: float, engine: Path, dataset: Dataset, device: str) -> float:
    """Return the AP of `engine` in points. Raise if it is more than `MAX_AP_DROP` below `source_ap`."""
    ap = _compute_ap(engine, dataset, "Engine", device=device)
    image_count = format_count(len(dataset), "image")
    summary = f"AP on {image_count} is {ap:.2f} against the source's {source_ap:.2f} ({ap - source_ap:+.2f})"
    if source_ap - ap > MAX_AP_DROP:
        raise RcnnError(f"the engine's {summary}, but the limit is -{MAX_AP_DROP}: try --precision fp32")
    log.info("The engine's %s.", summary)
    return ap


def _compute_ap(model: Path, dataset: Dataset, title: str, **options: Any) -> float:
    with Detector(model, score=None, **options) as detector, report_progress(title, len(dataset)) as task:
        return 100 * evaluate_detector(detector, dataset, task.advance).ap
