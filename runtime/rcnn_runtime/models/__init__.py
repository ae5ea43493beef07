"""The description of a model: its files, config, metadata, operators and outputs."""

from rcnn_runtime.models.source import Model

__all__ = ["Model"]
