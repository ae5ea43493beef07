"""Evaluation results as text."""

import shlex
from collections.abc import Mapping

from rcnn_runtime.models.score_thresholds import DEFAULT_SCORE, format_thresholds
from rcnn_runtime.system.formatting import format_list
from rcnn_runtime.system.redaction import escape_unprintable
from rcnn_runtime.system.tables import format_table
from rcnn_train.evaluation.error_analysis import ErrorAnalysis
from rcnn_train.evaluation.error_types import Outcome
from rcnn_train.evaluation.recall import IOU_50, IOU_70, RPN, SELECTIVE_SEARCH, Recall
from rcnn_train.evaluation.results import MIN_THRESHOLD_IMAGES, ClassScores, Evaluation

_SOURCE_TITLES = {RPN: "RPN", SELECTIVE_SEARCH: "selective search"}
_SCORE_FIELDS = ("ap", "ap50", "ap75", "voc_ap", "voc07_ap", "precision", "recall")


def format_evaluation(result: Evaluation) -> str:
    """Return a table of each class's scores, followed by the overall scores and the suggested threshold."""
    rows = [["class", "boxes", "AP", "AP50", "AP75", "VOC", "VOC07", "precision", "recall"]]
    rows += [_format_row(name, scores.boxes, scores) for name, scores in result.classes.items()]
    rows.append(_format_row("all classes", sum(scores.boxes for scores in result.classes.values()), result))
    sizes = {"small": result.ap_small, "medium": result.ap_medium, "large": result.ap_large}
    lines = [
        *format_table(rows, align_right=True),
        "",
        f"COCO AP {result.ap:.3f}, AP50 {result.ap50:.3f}, AR {result.ar:.3f} on {result.images:,} images, "
        f"with up to {result.max_detections:,} detections",
        "AP by object size: " + ", ".join(f"{size} {ap:.3f}" for size, ap in sizes.items() if ap is not None),
        _format_threshold(result),
    ]
    if result.unknown_classes:
        lines.append(f"Not scored, because the model lacks them: {format_list(result.unknown_classes)}")
    if result.capped_images:
        lines.append(
            f"The model reached its limit of detections in {result.capped_images:,} images; "
            "the max detections option raises it."
        )
    return "\n".join(lines)


def format_error_costs(errors: ErrorAnalysis) -> str:
    """Return one line with the AP50 that each error type costs, the largest first."""
    costs = sorted(errors.costs.items(), key=lambda item: -item[1])
    return "AP50 lost to: " + ", ".join(f"{Outcome[name.upper()].title} {cost:.3f}" for name, cost in costs)


def format_score_option(scores: Evaluation, errors: ErrorAnalysis) -> str:
    """Return `--score` with each class's suggested threshold, quoted for a shell; empty if none has one."""
    text = escape_unprintable(
        format_thresholds(scores.suggested_threshold or DEFAULT_SCORE, errors.thresholds)
    )
    return f"--score {shlex.quote(text)}" if errors.thresholds else ""


def format_recall(recalls: Mapping[str, Recall]) -> str:
    """Return a table of the recall of each source of proposals, by the number of proposals."""
    rows = [["proposals of", "first", "recall at IoU 0.5", "at 0.7", "0.5 to 0.95"]]
    for source, recall in recalls.items():
        title = f"{_SOURCE_TITLES[source]} ({recall.proposals_per_image:,.0f} an image)"
        for count in recall.reported_counts:
            by_iou = recall.at(count)
            values = (by_iou[IOU_50], by_iou[IOU_70], by_iou.mean())
            rows.append([title, f"{count:,}", *(f"{value:.3f}" for value in values)])
            title = ""
    return "\n".join(format_table(rows, align_right=True))


def _format_threshold(result: Evaluation) -> str:
    if not result.threshold:
        return "No threshold to suggest: the model detected none of the objects."
    if not result.suggested_threshold:
        return (
            f"No threshold to suggest from fewer than {MIN_THRESHOLD_IMAGES} images; "
            f"the rates above are at score {result.threshold:g}."
        )
    return f"Suggested threshold: score {result.threshold:g} (F1 {result.f1:.3f}, with the rates above)"


def _format_row(name: str, box_count: int, scores: ClassScores | Evaluation) -> list[str]:
    return [name, f"{box_count:,}", *(f"{getattr(scores, field):.3f}" for field in _SCORE_FIELDS)]
