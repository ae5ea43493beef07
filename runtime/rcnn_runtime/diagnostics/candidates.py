"""Opens a model on one candidate, and distinguishes a missing requirement from a failure."""

from typing import TYPE_CHECKING, Any

from rcnn_runtime.backends.registry import Candidate, load_backend_class
from rcnn_runtime.errors import BackendError, MissingExtraError, RcnnError

if TYPE_CHECKING:
    from rcnn_runtime import Detector


class UnusableError(RcnnError):
    """A requirement of the backend is missing. This does not count as a failure of the backend."""


def open_candidate(candidate: Candidate, model: str, **options: Any) -> "Detector":
    """Return a `Detector` with `options`. Raises `UnusableError` if a requirement is missing."""
    from rcnn_runtime import Detector

    try:
        load_backend_class(candidate.backend).check_available(candidate.gpu_index)
    except (MissingExtraError, BackendError) as error:
        raise UnusableError(str(error)) from error
    try:
        return Detector(model, backend=candidate.backend, device=candidate.device, **options)
    except (MissingExtraError, BackendError) as error:
        # Only opening a model shows whether PyTorch or ONNX Runtime has CUDA, or a backend supports a
        # precision. Any other error is a failed build or self-check.
        may_lack_cuda = candidate.gpu_index is not None and not candidate.builds_engine
        may_lack_precision = options.get("precision", "auto") != "auto"
        if isinstance(error, MissingExtraError) or may_lack_cuda or may_lack_precision:
            raise UnusableError(str(error)) from error
        raise
