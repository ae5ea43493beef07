"""A model that exists only as a graph in memory."""

import hashlib
from dataclasses import dataclass, field

from onnx import ModelProto

from rcnn_runtime.models.source import Model


@dataclass(frozen=True)
class InMemoryModel(Model):
    """A `Model` whose content is `graph`. Its `source` only names it in messages."""

    graph: ModelProto = field(kw_only=True)

    def _hash_content(self) -> list[str]:
        return [hashlib.sha256(self.graph.SerializeToString()).hexdigest()]
