"""The self-check's tolerance for a model with int8 layers."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, numpy_helper

from rcnn_runtime.backends.onnxruntime.session import open_session
from rcnn_runtime.verification.reference_data import compute_reference_data

SCALE_FACTOR = 0.99
MAX_TOLERANCE = 0.5
"""An output that is unrelated to the correct one has a relative error of 1 or more."""


def compute_int8_tolerance(
    tolerance: float, source: ModelProto, reference_data: Mapping[str, np.ndarray]
) -> float:
    """Return `tolerance` plus twice the relative change that slightly smaller int8 scales cause in `source`.

    Any difference in arithmetic makes some values round the other way, and each layer amplifies that, until
    two correct runs differ as much as int8 differs from float. Perturbing the scales measures how much.
    """
    perturbed = ModelProto()
    perturbed.CopyFrom(source)
    scale_names = {node.input[1] for node in perturbed.graph.node if node.op_type == "QuantizeLinear"}
    for tensor in perturbed.graph.initializer:
        if tensor.name in scale_names:
            scale = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(np.array(scale * SCALE_FACTOR, scale.dtype), tensor.name))
    perturbed_data = compute_reference_data(perturbed, open_session)
    max_change = max(
        np.linalg.norm(perturbed_data[name] - expected) / (np.linalg.norm(expected) + 1e-12)
        for name, expected in reference_data.items()
        if name.startswith(("features", "rpn", "pooled", "logits", "deltas"))
    )
    return min(tolerance + 2 * float(max_change), MAX_TOLERANCE)
