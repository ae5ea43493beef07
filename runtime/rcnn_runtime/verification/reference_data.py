"""A synthetic frame and a model's expected values for it at each stage, stored in the engine file.

End to end, one near tie in NMS changes all later values, and a trained model detects nothing in a synthetic
frame. So the reference data supplies the RoIs for the box head, and the logits and deltas for Detect:

    tile                                the frame, before it is stretched to the engine's size
    rpn*, features*                     samples of those feature maps
    rois                                (M, 4) boxes of every size, which replace the proposals
    pooled, logits, deltas              samples of the values computed from `rois`
    injected_logits, injected_deltas    (M, K) and (M, 4K), which replace the box head's outputs
    boxes, scores, labels               Detect's outputs for those, without a score threshold
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from rcnn_runtime.errors import ModelError, get_first_line
from rcnn_runtime.graph import functions, transforms
from rcnn_runtime.graph.nodes import OPSET
from rcnn_runtime.graph.signature import build_value_infos
from rcnn_runtime.media.synthetic import TILE, make_synthetic_image, resize_nearest
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.operators import DOMAIN, Detect, Propose

TOLERANCES = {"fp32": 5e-3, "fp16": 5e-2}
"""The maximum error of a stage relative to its norm, which accumulates over all earlier layers."""
ROI_COUNT = 64
SAMPLE_COUNT = 4096

SessionFactory = Callable[[ModelProto], Any]
"""Opens a graph as an object with the `run` method of an ONNX Runtime session."""


def sample_elements(values: np.ndarray) -> np.ndarray:
    """Return up to `SAMPLE_COUNT` float32 elements of `values`, at a prime stride that covers all axes."""
    indices = np.arange(min(SAMPLE_COUNT, values.size), dtype=np.int64) * 2654435761 % values.size
    return values[np.unravel_index(indices, values.shape)].astype(np.float32)


def remove_score_threshold(spec: Propose | Detect) -> Propose | Detect:
    """Return `spec` with a score threshold of 0."""
    return replace(spec, score=0.0)


def run_reference_operator(
    spec: Propose | Detect, inputs: Sequence[np.ndarray], open_session: SessionFactory
) -> list[np.ndarray]:
    """Run the ONNX function of the operator `spec` on `inputs`, and return its outputs."""
    feed = {f"input{index}": np.ascontiguousarray(values) for index, values in enumerate(inputs)}
    outputs = [f"output{index}" for index in range(2 if isinstance(spec, Propose) else 4)]
    attributes = functions.get_node_attributes(spec)
    node = helper.make_node(type(spec).__name__, [*feed], outputs, domain=DOMAIN, **attributes)
    input_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
        for name, values in feed.items()
    ]
    output_infos = [ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph([node], "operator", input_infos, output_infos)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)]
    body = functions.build_function(spec, node)
    model = helper.make_model(graph, functions=[body], opset_imports=opsets, ir_version=10)
    return open_session(model).run(outputs, feed)


def compute_reference_data(source: ModelProto, open_session: SessionFactory) -> dict[str, np.ndarray]:
    """Return the arrays that the module's docstring lists, for an unsplit graph with a fixed frame size."""
    metadata = transforms.get_metadata(source)
    config, random = metadata.config, np.random.default_rng(0)
    assert metadata.frame_size
    sizes, tile = config.compute_sizes(metadata.frame_size), make_synthetic_image(TILE)
    rois = _make_rois(min(ROI_COUNT, config.rpn_post_nms_top_n_test), sizes.resized, random)
    proposals = {"proposals": rois[None], "proposal_count": np.array([len(rois)], np.int32)}

    layers = _extract_layers(source)
    try:
        stages = open_session(layers).run(
            None, {"frames": resize_nearest(tile, sizes.frame)[None], **proposals}
        )
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise ModelError(f"the model's graph does not run: {get_first_line(error)}") from error
    data = {}
    for output, values in zip(layers.graph.output, stages, strict=True):
        data[output.doc_string] = sample_elements(values)
        if not np.isfinite(data[output.doc_string]).all():
            raise ModelError(f"the model gives NaN or infinity in {output.doc_string}")

    # These are float16, so that Detect gets the same numbers in an engine of either precision.
    class_count = len(config.class_names) + 1
    logits = random.normal(size=(len(rois), class_count)).astype(np.float16)
    deltas = random.normal(size=(len(rois), 4 * class_count)).astype(np.float16)
    inputs = [sizes.to_array(), *proposals.values(), logits, deltas]
    *outputs, count = run_reference_operator(remove_score_threshold(config.detect), inputs, open_session)
    for name, values in zip(("boxes", "scores", "labels"), outputs, strict=True):
        data[name] = values[0, : count[0]]
    return data | {"tile": tile, "rois": rois, "injected_logits": logits, "injected_deltas": deltas}


def _make_rois(count: int, image_size: Size, random: np.random.Generator) -> np.ndarray:
    """Return (count, 4) boxes from the image's size down to a fortieth of it, to reach every FPN level."""
    sides = np.geomspace(1, 1 / 40, count)[:, None] * random.uniform(0.6, 1, (count, 2))
    corners = random.random((count, 2)) * (1 - sides)
    return (np.hstack([corners, corners + sides]) * (image_size * 2)).astype(np.float32)


def _extract_layers(source: ModelProto) -> ModelProto:
    """Return a copy without Propose and Detect, whose outputs have their stage's name as doc string."""
    model = ModelProto()
    model.CopyFrom(source)
    metadata, graph = transforms.get_metadata(model), model.graph
    transforms.write_signature(model, metadata, 1)
    operators = {node.op_type: node for node in graph.node if node.domain == DOMAIN}
    roi_align = operators["PyramidRoIAlign"]
    names = [*roi_align.input[2:], *operators["Propose"].input[1:], roi_align.output[0], "logits", "deltas"]
    del graph.output[:]
    for name in names:
        graph.output.add(name=name, doc_string=name if name in build_value_infos(metadata) else "pooled")
    graph.input.append(helper.make_tensor_value_info("proposals", TensorProto.FLOAT, [1, None, 4]))
    graph.input.append(helper.make_tensor_value_info("proposal_count", TensorProto.INT32, [1]))
    graph.node.remove(operators["Propose"])
    graph.node.remove(operators["Detect"])
    return model
