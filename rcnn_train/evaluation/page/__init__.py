"""The error report: one HTML page that works offline, and the predictions as COCO results."""

from rcnn_train.evaluation.page.writer import list_report_outputs, write_error_report

__all__ = ["list_report_outputs", "write_error_report"]
