"""Checks that an ONNX graph computes the same as the PyTorch model that it was exported from.

Each stage is compared on the inputs that the graph itself computed for it. End to end, one near tie in NMS
changes everything after it, and the check would fail on a correct graph.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rcnn_runtime.backends.onnxruntime.session import open_session
from rcnn_runtime.detections import Detections
from rcnn_runtime.errors import ExportError, ModelError, get_first_line
from rcnn_runtime.graph import transforms
from rcnn_runtime.graph.signature import build_value_infos
from rcnn_runtime.media.synthetic import make_synthetic_image
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.overrides import ConfigOverrides
from rcnn_runtime.verification import parity
from rcnn_train.model.faster_rcnn import REFERENCE_OPERATORS, FasterRCNN
from rcnn_train.model.folding import fold_norms

TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
"""The maximum error of a stage's output, relative to its norm."""
FRAME_SIZES = (Size(627, 251), Size(180, 600))
"""Landscape and portrait, and neither is the traced size. Elongated frames resize to the fewest pixels."""
MAX_PROPOSALS = 250
"""The box head treats every RoI alike, so more would only slow the check."""


def check_parity(graph: onnx.ModelProto, network: FasterRCNN) -> parity.ParityReport:
    """Compare `graph` with `network` on synthetic images, and return the errors and match rates.

    Raises `ExportError` if they differ, and `ModelError` if an activation overflows the graph's fp16.
    """
    if transforms.is_inlined(graph):
        return _compare_stages(graph, network)
    metadata = transforms.get_metadata(graph)
    if metadata.precision == "fp16":
        _check_fp16_range(network)
    # A trained model detects nothing in a synthetic image. Without score thresholds, every stage has input.
    proposal_count = min(metadata.config.rpn_post_nms_top_n_test, MAX_PROPOSALS)
    settings = {"rpn_score_thresh": 0, "rpn_post_nms_top_n_test": proposal_count}
    transforms.apply_overrides(graph, ConfigOverrides(settings, 1e-6))
    report = _compare_stages(graph, network)
    transforms.rebuild_from_metadata(graph, metadata)
    return report


def _check_fp16_range(network: FasterRCNN) -> None:
    """ONNX Runtime computes float16 layers in float32 on a CPU, which would hide an overflow on a GPU."""

    def check_output(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if not output.half().isfinite().all():
            raise ModelError(f"the output of {name} is too large for fp16: use fp32")

    folded = fold_norms(network)
    for name, layer in folded.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(partial(check_output, name))
    folded(torch.from_numpy(make_synthetic_image(FRAME_SIZES[-1])[None]))


def _run_graph(graph: onnx.ModelProto) -> list[dict[str, Tensor]]:
    """Return the input and every named value of `graph` for each synthetic image, with fp16 as float32."""
    metadata = transforms.get_metadata(graph)
    names = list(build_value_infos(metadata))
    sizes = [metadata.frame_size] if metadata.frame_size else FRAME_SIZES
    batches = [make_synthetic_image(size)[None] for size in sizes]
    output_count = len(graph.graph.output)
    transforms.add_outputs(graph, names[1:])
    try:
        session = open_session(graph)
        runs = [[frames, *session.run(names[1:], {"frames": frames})] for frames in batches]
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise ExportError(f"the exported graph does not run: {get_first_line(error)}") from error
    del graph.graph.output[output_count:]
    return [dict(zip(names, map(_to_tensor, arrays), strict=True)) for arrays in runs]


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float16 else array)


@torch.inference_mode()
def _compare_stages(graph: onnx.ModelProto, network: FasterRCNN) -> parity.ParityReport:
    metadata = transforms.get_metadata(graph)
    config, max_error, proposal_pairs, detection_pairs = metadata.config, 0.0, [], []
    for actual in _run_graph(graph):
        for name, expected in _run_reference(network, actual):
            error = _compute_relative_error(actual[name], expected)
            if not error <= TOLERANCES[metadata.precision]:  # Also true for NaN.
                hint = ": use fp32" if metadata.precision == "fp16" else ""
                raise ExportError(f"the exported graph differs from PyTorch by {error:.2g} in {name}{hint}")
            max_error = max(max_error, error)

        sizes, proposals = actual["sizes"], (actual["proposals"], actual["proposal_count"])
        rpn_maps = [actual[f"rpn{level}"] for level in range(config.propose.levels)]
        reference = REFERENCE_OPERATORS.propose(config.propose, sizes, rpn_maps)
        proposal_pairs.append([parity.proposals_to_detections(*result) for result in (proposals, reference)])

        outputs = [actual[name] for name in ("boxes", "scores", "labels", "count")]
        head_outputs = actual["logits"], actual["deltas"]
        reference = REFERENCE_OPERATORS.detect(config.detect, sizes, *proposals, *head_outputs)
        detection_pairs.append([parity.to_detections(result)[0] for result in (outputs, reference)])

    report = parity.ParityReport(max_error, _compare_pairs(proposal_pairs), _compare_pairs(detection_pairs))
    if min(report.proposals.match_rate, report.detections.match_rate) < parity.MIN_MATCH_RATE:
        raise ExportError(f"the exported graph differs from PyTorch: {report}")
    return report


def _compare_pairs(pairs: list[list[Detections]]) -> parity.MatchResult:
    actual, expected = zip(*pairs, strict=True)
    return parity.compare_detections(actual, expected, min_score=0)


def _run_reference(network: FasterRCNN, actual: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, value) for each stage of `network`, run on the graph's `actual` input to it."""
    config = network.config
    yield from zip(("images", "sizes"), network.preprocess_frames(actual["frames"]), strict=True)
    for level, feature_map in enumerate(network.pyramid(network.trunk(actual["images"]))):
        yield f"features{level}", feature_map
    feature_maps = [actual[f"features{level}"] for level in range(config.level_count)]
    for level, rpn_map in enumerate(network.rpn(feature_maps)):
        yield f"rpn{level}", rpn_map
    proposals, pooled_maps = actual["proposals"], feature_maps[: len(config.roi_align.strides)]
    rois = REFERENCE_OPERATORS.roi_align(config.roi_align, proposals, actual["proposal_count"], pooled_maps)
    yield from zip(("logits", "deltas"), network.head(rois), strict=True)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
