"""COCO and Pascal VOC average precision (AP, also called mAP). Nothing here imports torch."""

from rcnn_train.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from rcnn_train.evaluation.inference import evaluate_detector, evaluate_with_recall
from rcnn_train.evaluation.recall import Recall
from rcnn_train.evaluation.results import Evaluation
from rcnn_train.evaluation.scores import evaluate

__all__ = [
    "ErrorAnalysis",
    "Evaluation",
    "Recall",
    "analyze_errors",
    "evaluate",
    "evaluate_detector",
    "evaluate_with_recall",
]
