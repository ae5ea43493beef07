"""Checks and writes the output path of an export, an optimization or an engine build."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rcnn_runtime.backends.tensorrt.engine_file import ENGINE
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.graph.loader import ONNX_MODEL
from rcnn_runtime.models.metadata import PARTS
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_runtime.system.output_paths import check_outputs

_OUTPUT_KINDS = {".onnx": ONNX_MODEL, ".engine": ENGINE}


def check_destination(out: Path, suffix: str, *, split: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise `RcnnError` unless `out` is new or a model that this project wrote, and is none of `inputs`.

    A split model replaces its whole directory, so that directory may contain only an earlier split model.
    """
    paths = [out / f"{part}{suffix}" for part in PARTS] if split else [out]
    if not split:
        if out.suffix.lower() != suffix or out.is_dir():
            raise RcnnError(f"{out} must be a file that ends in {suffix}; only a split model is a directory")
    elif out.exists() and (not out.is_dir() or set(out.iterdir()) - set(paths)):
        raise RcnnError(f"{out} contains other files: a split model needs its own directory")
    check_outputs([(path, _OUTPUT_KINDS[suffix]) for path in paths], inputs)


@contextmanager
def write_model(out: Path, suffix: str, *, split: bool) -> Iterator[Path]:
    """Yield a temporary path that replaces `out` on success. `check_destination` is repeated just before."""
    with write_atomically(out, replace_directory=True) as temporary_path:
        yield temporary_path
        check_destination(out, suffix, split=split)
