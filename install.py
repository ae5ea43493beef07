"""Installs this checkout into .venv, on the Python that .python-version names.

Some dependencies have no build for the newest Python, so this script uses the standard library alone, and has
uv find or download a suitable interpreter.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from runpy import run_path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
GPU_EXTRA = "gpu"
TORCH_EXTRAS = {"export", "train", "all", "dev"}
JETPACK_EXTRAS = {"jetpack6", "jetpack7"}
JETPACK_PYTHON = "/usr/bin/python3"
"""JetPack's TensorRT is installed for this interpreter only."""


def resolve_extras(requested: Sequence[str], cuda_extra: str | None) -> list[str]:
    """Replace `gpu` in `requested` by the extras for this machine, whose driver needs `cuda_extra`."""
    extras = [extra for extra in requested if extra != GPU_EXTRA]
    if GPU_EXTRA not in requested:
        return extras
    if cuda_extra is None:
        raise SystemExit(
            "error: no NVIDIA driver for CUDA 12 or later was found, nor JetPack 6 or later. "
            "To install without one, replace gpu by an extra: cu13, cu12, jetpack6 or jetpack7"
        )
    # PyPI's PyTorch, which the torch backend runs on, is built for CUDA 13 and not for a Jetson.
    return [*extras, cuda_extra, *(["export"] if cuda_extra == "cu13" else [])]


def get_venv_options(cuda_extra: str | None) -> list[str]:
    """Return the options of `uv venv`. They ignore the extras, so that a later run can add `gpu`."""
    return ["--python", JETPACK_PYTHON, "--system-site-packages"] if cuda_extra in JETPACK_EXTRAS else []


def get_install_options(extras: Sequence[str]) -> list[str]:
    """Return the arguments of `uv pip install` that install this checkout with `extras`."""
    options = ["--editable"] if "dev" in extras else ["--reinstall-package", "rcnn-edge"]
    if "cu12" in extras and TORCH_EXTRAS & set(extras):
        options = ["--torch-backend", "cu126", *options]
    # With pip and uv in the environment, the commands of the docs and of error messages work there.
    return [*options, f".[{','.join(extras)}]" if extras else ".", "pip", "uv"]


def get_program_path(environment: Path, name: str) -> Path:
    """Return the path of the executable `name` in the virtual `environment`."""
    return environment / f"Scripts/{name}.exe" if os.name == "nt" else environment / "bin" / name


def run_command(*arguments: str | Path) -> None:
    """Run a program in the checkout. It prints its own error, so a failure only sets the exit status."""
    environment = {"UV_SYSTEM_CERTS": "1", **os.environ}
    if status := subprocess.run(arguments, cwd=ROOT, env=environment, check=False).returncode:
        raise SystemExit(status)


def find_uv(temporary_directory: Path) -> Path:
    """Return the uv of an earlier run, or install one. One on PATH may be too old for these options."""
    if installed := shutil.which(str(get_program_path(ENVIRONMENT, "uv"))):
        return Path(installed)
    run_command(sys.executable, "-m", "venv", temporary_directory)
    run_command(get_program_path(temporary_directory, "python"), "-m", "pip", "install", "--quiet", "uv")
    return get_program_path(temporary_directory, "uv")


def check_environment() -> None:
    """Reject an existing environment whose Python is too new, as `python3 -m venv` may have made."""
    newest = (ROOT / ".python-version").read_text("utf-8").strip()
    config = (ENVIRONMENT / "pyvenv.cfg").read_text("utf-8")
    match = re.search(r"^version(?:_info)? = 3\.(\d+)", config, re.MULTILINE)
    if match and int(match[1]) > int(newest.split(".")[1]):
        raise SystemExit(
            f"error: {ENVIRONMENT} has Python 3.{match[1]}, and rcnn-edge needs {newest} or earlier. "
            "Remove that directory and run this command again"
        )


def main() -> None:
    """Create .venv if it is missing, and install the checkout with the extras on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "extras",
        nargs="*",
        metavar="EXTRA",
        help=f"an extra of docs/install.md, such as all or dev; {GPU_EXTRA} selects by the driver",
    )
    requested = [extra for argument in parser.parse_args().extras for extra in argument.split(",")]
    # The package cannot be imported before its dependencies are installed.
    cuda_extra = run_path(str(ROOT / "runtime/rcnn_runtime/cuda/device_info.py"))["get_cuda_extra"]()
    extras = resolve_extras(requested, cuda_extra)
    # An existing environment keeps its packages and its interpreter.
    if has_environment := (ENVIRONMENT / "pyvenv.cfg").exists():
        check_environment()
    with tempfile.TemporaryDirectory(prefix="rcnn-uv-") as directory:
        uv = find_uv(Path(directory))
        if not has_environment:
            run_command(uv, "venv", "--quiet", *get_venv_options(cuda_extra), ENVIRONMENT)
        run_command(uv, "pip", "install", "--python", ENVIRONMENT, *get_install_options(extras))


if __name__ == "__main__":
    main()
