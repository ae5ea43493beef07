"""Builds TensorRT engines. Nothing here imports torch, so a Jetson builds its own from an ONNX file."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rcnn_runtime.models.source import Model


def convert(model: "Model", out: Path, precision: str, gpu: int) -> None:
    """Build the engine `out` of `model` for GPU `gpu`. It is the entry point for automatic builds.

    The engine's metadata keeps the assumed settings, so that each later load reports them.
    """
    # The child processes import this package too, and need few of the imports of `build_job`.
    from rcnn_export.engine.build_job import BuildJob
    from rcnn_runtime.backends.tensorrt import engine_cache
    from rcnn_runtime.log import log

    job = BuildJob.from_model(model, precision=precision, device=f"cuda:{gpu}")
    key = engine_cache.get_engine_key(model, precision, gpu)
    engine_cache.check_no_recent_failure(key)
    with engine_cache.record_failure(key):
        log.info("Later runs reuse this engine. rcnn build --size makes one for your own frames' size.")
        job.write_engine(out, split=False)
