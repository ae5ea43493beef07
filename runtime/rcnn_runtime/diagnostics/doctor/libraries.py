"""Queries about the installed libraries. They run in a subprocess, since loading a library may crash."""

import shutil
import tempfile
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

from rcnn_runtime.cuda.compiler import get_nvrtc_version
from rcnn_runtime.diagnostics.doctor.privacy import anonymize_text
from rcnn_runtime.errors import BackendError, get_first_line
from rcnn_runtime.system.installation import format_install_hint

DECODERS = ("h264", "hevc", "mjpeg", "mpeg4", "vp9", "av1")
ENCODER = "libx264"
OPENCV_PACKAGE = "opencv-contrib-python-headless"
_REQUIRED_PACKAGES = {"numpy": "numpy", "cv2": OPENCV_PACKAGE, "PIL.Image": "pillow", "pydantic": "pydantic"}


def find_import_failure() -> str | None:
    """Return a message about the first required package that fails to import, or None if all load.

    Nothing else runs without these packages, including the report and the printing of an `RcnnError`.
    """
    for module, package in _REQUIRED_PACKAGES.items():
        try:
            import_module(module)
        except Exception as error:
            uninstall_hint = "uninstall every opencv-* package, then " if module == "cv2" else ""
            hint = f"{uninstall_hint}run pip install --force-reinstall {package}"
            return f"{module} does not load ({anonymize_text(get_first_line(error))}): {hint}"
    return None


def describe_tensorrt() -> str:
    """Return the name and version of the TensorRT library, or the reason that none loads."""
    from rcnn_runtime.backends.tensorrt.library import load_library

    try:
        return load_library().title
    except BackendError as error:
        return str(error).removeprefix("TensorRT is ")


def describe_nvrtc() -> str:
    """Return NVRTC's version, or the reason that it does not load."""
    try:
        return get_nvrtc_version()
    except BackendError as error:
        return str(error).removeprefix("NVRTC is ")


def list_execution_providers() -> list[str]:
    """Return the providers that ONNX Runtime was built with. Only `check_backend` shows whether one works."""
    import onnxruntime

    return [name.removesuffix("ExecutionProvider") for name in onnxruntime.get_available_providers()]


def describe_codecs() -> list[str]:
    """Return one line each for FFmpeg's decoders, its H.264 encoder and NVDEC."""
    import av

    from rcnn_runtime.media.video_reader import get_nvdec_hwaccel

    def has_codec(name: str, mode: str) -> bool:
        try:
            return bool(av.Codec(name, mode))  # type: ignore[arg-type]
        except ValueError:
            return False

    decoders = [name for name in DECODERS if has_codec(name, "r")]
    encoder_hint = f"saving video needs {ENCODER}: run pip install --force-reinstall --only-binary av av"
    return [
        f"FFmpeg {av.ffmpeg_version_info} decodes {', '.join(decoders) or 'nothing'}",
        f"H.264 is encoded by {ENCODER}" if has_codec(ENCODER, "w") else encoder_hint,
        "NVDEC decodes on the GPU" if get_nvdec_hwaccel() else "no NVDEC",
    ]


def describe_gstreamer() -> str:
    """Return whether GStreamer is installed, and which of Jetson's elements it has."""
    from rcnn_runtime.media.gstreamer import LAUNCH, has_element

    if not shutil.which(LAUNCH) or not has_element("matroskamux"):
        return "none; for pipelines and CSI cameras install gstreamer1.0-tools and gstreamer1.0-plugins-good"
    elements = " and ".join(filter(has_element, ("nvarguscamerasrc", "nvv4l2decoder")))
    return f"installed, with {elements}" if elements else "installed, without Jetson's elements"


def describe_cache() -> str:
    """Return whether the cache directory is writable, and its free space."""
    from rcnn_runtime.system.cache import get_cache_directory

    try:
        (directory := get_cache_directory()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return f"cannot be written ({error.strerror}): set RCNN_CACHE to another directory"
    return f"writable, {shutil.disk_usage(directory).free / 2**30:.1f} GiB free"


def list_install_hints(package_versions: Mapping[str, str]) -> list[str]:
    """Return a hint for each group of conflicting packages in `package_versions`, and each missing extra."""
    hints = []
    for prefix, replacement in (("onnxruntime", "one of them"), ("opencv-", OPENCV_PACKAGE)):
        conflicting = [name for name in package_versions if name.startswith(prefix)]
        if len(conflicting) > 1:
            names = " and ".join(conflicting)
            hints.append(f"{names} overwrite each other: uninstall them all, then install {replacement}")
    for extra, module in (("train", "transformers"), ("demo", "gradio")):
        if not find_spec(module):
            hints.append(f"For rcnn {extra}, {format_install_hint(extra)}")
    return hints
