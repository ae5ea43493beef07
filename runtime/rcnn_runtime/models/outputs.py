"""The names of a model's outputs. `operators.py` gives their shapes."""

from collections.abc import Sequence

import numpy as np

Outputs = dict[str, np.ndarray]
"""A batch's padded outputs in host memory, by name. The caller owns the arrays."""

DETECTION_OUTPUTS = ("boxes", "scores", "labels", "count")
PROPOSAL_OUTPUTS = ("proposals", "proposal_count")


def concatenate_outputs(batches: Sequence[Outputs]) -> Outputs:
    """Return the frames of `batches`, in order, as one batch."""
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
