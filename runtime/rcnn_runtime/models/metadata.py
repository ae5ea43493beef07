"""The metadata that every model file stores as JSON."""

import base64
import json
import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from rcnn_runtime.errors import ModelError
from rcnn_runtime.log import log
from rcnn_runtime.models.config import MAX_FRAME_SIDE, ModelConfig, Size, validate_fields

METADATA_KEY = "rcnn_edge"
"""The JSON's key in the metadata of a safetensors or ONNX file."""
FORMAT_VERSION = 1
IMAGE_DIGEST_BYTES = 5
"""With 100,000 training images, one new image in ten million is mistaken for one of them."""

Precision = Literal["fp32", "fp16"]
Part = Literal["whole", "backbone", "rpn", "roi_heads"]
PARTS: tuple[Part, ...] = ("backbone", "rpn", "roi_heads")
"""The parts of a split model, in the order of execution."""
_ASSUMPTION_TOPICS = {
    "classes": "class_names",
    "anchors": "anchor_sizes|aspect_ratios",
    "input size": "min_size|max_size",
    "other settings": ".*",
}


class Metadata(BaseModel):
    """A model's config, and the precision, input size and part of the file that holds it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    config: ModelConfig
    precision: Precision = "fp32"
    quantized: bool = False
    """Whether some layers run in int8. The others have `precision`."""
    fp32_stages: tuple[Literal["backbone", "head"], ...] = ()
    """The stages that `rcnn optimize` timed as faster in fp32 than in a CPU's bf16."""
    frame_size: Size | None = None
    """The only frame size that the file accepts. None accepts any."""
    part: Part = "whole"
    assumed: tuple[str, ...] = ()
    """The config's fields that neither a bare checkpoint nor the user specified."""
    training_images: str | None = Field(default=None, repr=False)
    """The hashes of the images that the model was trained on, in Base64. None if they are unknown."""

    @field_validator("training_images")
    @classmethod
    def _check_training_images(cls, record: str | None) -> str | None:
        if record and len(base64.b64decode(record, validate=True)) % IMAGE_DIGEST_BYTES:
            raise ValueError(f"expected hashes of {IMAGE_DIGEST_BYTES} bytes each")
        return record

    @model_serializer(mode="wrap")
    def _omit_unset_later_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The first release rejects a field that it does not know, even if it is null."""
        fields = serialize(self)
        if self.training_images is None:
            fields.pop("training_images", None)
        if not self.fp32_stages:
            fields.pop("fp32_stages", None)
        return fields

    @field_validator("frame_size")
    @classmethod
    def _check_frame_size(cls, size: Size | None) -> Size | None:
        if size and not 1 <= min(size) <= max(size) <= MAX_FRAME_SIDE:
            raise ValueError(f"each side must be from 1 to {MAX_FRAME_SIDE}")
        return size

    def report_assumptions(self) -> None:
        """Log the values of the `assumed` fields, with one line for each topic."""
        values = self.config.model_dump(mode="json", include=set(self.assumed) - {"class_ids"})
        if len(names := values.get("class_names", ())) > 4:
            values["class_names"] = [*names[:3], "...", names[-1]]
        lines = []
        for topic, pattern in _ASSUMPTION_TOPICS.items():
            topic_values = {name: values.pop(name) for name in list(values) if re.fullmatch(pattern, name)}
            entries = [
                f"{name} {json.dumps(value, separators=(',', ':'))}" for name, value in topic_values.items()
            ]
            lines += [f"  {topic}: {', '.join(entries)}"] if entries else []
        if lines:
            message = "Assumed, as the checkpoint does not say (the config and classes options set them):\n%s"
            log.info(message, "\n".join(lines))

    @classmethod
    def from_json(cls, text: str | bytes | None, origin: object) -> "Metadata":
        """Parse and validate `text`. `origin` names its file in the message of a `ModelError`."""
        if not text:
            raise ModelError(f"{origin} was not written by rcnn-edge: it has no model config inside")
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT_VERSION:
                raise ModelError(f"{origin} is from a newer rcnn-edge (format {fields['format']}): upgrade")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ModelError(f"{origin} has damaged metadata") from error
        return validate_fields(cls, fields, origin)
