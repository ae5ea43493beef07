"""The result types of an evaluation. Their field names are the keys of the JSON report."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from rcnn_runtime.system.formatting import format_count
from rcnn_runtime.tabular import Columns, Tabular

JSON_VERSION = 1
MIN_THRESHOLD_IMAGES = 20
CURVE_RECALLS = np.arange(101) / 100


class Curve(NamedTuple):
    """An interpolated precision-recall curve by VOC's matching, as two (101,) arrays."""

    recall: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True, eq=False)
class ClassScores:
    """The scores of one class. See `Evaluation` for their definitions."""

    boxes: int
    """The number of objects, without crowds and difficult ones."""
    ap: float
    ap50: float
    ap75: float
    voc_ap: float
    voc07_ap: float
    precision: float
    recall: float
    curve: Curve = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Tabular):
    """Scores from 0 to 1. Its table has a row for each class."""

    ap: float
    """COCO's mean average precision (mAP), over the IoU thresholds from 0.5 to 0.95."""
    ap50: float
    ap75: float
    ap_small: float | None
    """A score for an object size is None if no object has that size."""
    ap_medium: float | None
    ap_large: float | None
    ar1: float
    ar10: float
    ar: float
    """COCO's average recall with up to `max_detections`; `ar1` and `ar10` allow 1 and 10."""
    ar_small: float | None
    ar_medium: float | None
    ar_large: float | None
    voc_ap: float
    """The area under the precision-recall curve, as VOC has measured it since 2010."""
    voc07_ap: float
    """The mean precision at 11 recalls."""
    threshold: float | None
    """The score threshold with the best F1, or None without a true positive. It gives the next three."""
    precision: float
    recall: float
    f1: float
    images: int
    detections: int
    max_detections: int
    capped_images: int
    """The number of images in which the model reached its limit of detections."""
    classes: dict[str, ClassScores]
    """The classes that were scored: those that the model has and that have an object."""
    unknown_classes: tuple[str, ...]
    """The classes that have objects but that the model lacks."""
    confusion_names: tuple[str, ...]
    confusion: np.ndarray
    """At `threshold`: true class in rows, detected in columns, as `confusion_names`, then background."""

    @property
    def suggested_threshold(self) -> float | None:
        """`threshold`, or None if it comes from fewer than 20 images, too few to hold for others."""
        return self.threshold if self.images >= MIN_THRESHOLD_IMAGES else None

    def to_json(self) -> dict[str, Any]:
        """Return the JSON report. A curve is stored as its precisions, with four decimals."""
        classes = {
            name: _to_dict(scores) | {"curve": scores.curve.precision.round(4).tolist()}
            for name, scores in self.classes.items()
        }
        converted = {"classes": classes, "confusion": self.confusion.tolist()}
        return {"version": JSON_VERSION, **_to_dict(self), **converted}

    @staticmethod
    def from_json(document: dict[str, Any]) -> "Evaluation":
        """Return the inverse of `to_json`. Other keys of `document` are ignored."""
        values = {declared.name: document[declared.name] for declared in fields(Evaluation)}
        values["classes"] = {
            name: ClassScores(**scores | {"curve": Curve(CURVE_RECALLS, np.array(scores["curve"]))})
            for name, scores in document["classes"].items()
        }
        values["unknown_classes"] = tuple(document["unknown_classes"])
        values["confusion_names"] = tuple(document["confusion_names"])
        values["confusion"] = np.array(document["confusion"])
        return Evaluation(**values)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._get_caption()}>"

    def _get_caption(self) -> str:
        threshold = f"; suggested score {self.threshold:g}" if self.suggested_threshold else ""
        return f"AP {self.ap:.3f}, AP50 {self.ap50:.3f} on {format_count(self.images, 'image')}{threshold}"

    def _get_columns(self) -> Columns:
        names = [declared.name for declared in fields(ClassScores) if declared.name != "curve"]
        columns = {name: [getattr(scores, name) for scores in self.classes.values()] for name in names}
        return {"class_name": list(self.classes), **columns}


def _to_dict(record: Any) -> dict[str, Any]:
    return {declared.name: getattr(record, declared.name) for declared in fields(record)}
