"""Compile kernels with NVRTC. They include no toolkit header, so a device needs only the NVRTC library."""

from pathlib import Path
from typing import Any

from rcnn_runtime.cuda.driver import import_bindings
from rcnn_runtime.cuda.install_hint import format_gpu_install_hint
from rcnn_runtime.errors import BackendError, get_first_line
from rcnn_runtime.system.cache import get_or_create_entry

KERNEL_DIRECTORY = Path(__file__).with_name("kernels")
HOPPER = 90

# A fused multiply-add rounds differently from PyTorch and ONNX Runtime, which would move boxes across the
# NMS threshold. Kernels call fmaf explicitly where it is safe.
OPTIONS = ("--std=c++17", "--fmad=false")


def _call_nvrtc(name: str, *arguments: Any) -> list[Any]:
    try:
        status, *results = getattr(import_bindings("nvrtc"), name)(*arguments)
    except (RuntimeError, OSError) as error:
        reason = get_first_line(error)
        raise BackendError(f"the CUDA kernels need NVRTC ({reason}): {format_gpu_install_hint()}") from error
    if status:
        raise BackendError(f"{name} failed: {status.name}")
    return results


def _read_output(program: Any, output_name: str) -> bytes:
    content = bytearray(*_call_nvrtc(f"nvrtcGet{output_name}Size", program))
    _call_nvrtc(f"nvrtcGet{output_name}", program, content)
    return bytes(content)


def _read_headers() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(KERNEL_DIRECTORY.glob("*.cuh"))}


def get_nvrtc_version() -> str:
    """Return NVRTC's version, such as 13.0, or raise `BackendError` with the command that installs it."""
    return "{}.{}".format(*_call_nvrtc("nvrtcVersion"))


def compile_source(source: Path, capability: int, *options: str) -> tuple[bytes, str]:
    """Compile the .cu file `source` for compute `capability`, with the extra NVRTC `options`.

    Returns:
        The cubin and the compiler's log. A GPU newer than NVRTC gets PTX instead, which its driver compiles.
    """
    supported = _call_nvrtc("nvrtcGetSupportedArchs")[0]
    if capability < min(supported):
        raise BackendError(f"this NVRTC needs sm {min(supported)} or later; the GPU is sm {capability}")
    architecture = max(arch for arch in supported if arch <= capability)
    target, image = ("sm", "CUBIN") if architecture == capability else ("compute", "PTX")
    suffix = "a" if capability == HOPPER else ""  # Its warpgroup instructions need that target.
    architecture_option = f"--gpu-architecture={target}_{architecture}{suffix}"
    flags = [flag.encode() for flag in (architecture_option, *OPTIONS, *options)]
    headers = _read_headers()
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    (program,) = _call_nvrtc(
        "nvrtcCreateProgram", source.read_bytes(), source.name.encode(), len(headers), texts, names
    )
    try:
        (failed,) = import_bindings("nvrtc").nvrtcCompileProgram(program, len(flags), flags)
        log = _read_output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise BackendError(f"NVRTC cannot compile {source.name} for sm {capability}: {log.strip()}")
        return _read_output(program, image), log
    finally:
        _call_nvrtc("nvrtcDestroyProgram", program)


def get_cubin(source: Path, capability: int) -> bytes:
    """Return `source` compiled for compute `capability`, from the disk cache after the first call."""
    key = [source.read_text("utf-8"), _read_headers(), OPTIONS, capability, get_nvrtc_version()]
    return get_or_create_entry(
        key, ".cubin", lambda path: path.write_bytes(compile_source(source, capability)[0])
    ).read_bytes()
