"""The hint that ends an error about a missing GPU library."""

from rcnn_runtime.cuda.device_info import get_cuda_extra
from rcnn_runtime.system.installation import format_install_hint


def format_gpu_install_hint() -> str:
    """Return how to install the extra for this machine's NVIDIA driver."""
    extra = get_cuda_extra()
    if extra in ("jetpack6", "jetpack7"):
        hint = format_install_hint(extra)
        return f"install nvidia-jetpack and, in an environment with --system-site-packages, {hint}"
    if extra:
        return format_install_hint(extra)
    return f"choose the extra cu13, cu12, jetpack6 or jetpack7; for CUDA 13, {format_install_hint('cu13')}"
