"""torchvision's published COCO weights."""

from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from torchvision.models import get_model_weights

from rcnn_runtime.errors import ModelError, get_first_line
from rcnn_runtime.log import log
from rcnn_runtime.models.source import BUILDERS
from rcnn_runtime.system.cache import hash_file


def _get_weights_entry(builder: str) -> Any:
    return get_model_weights(builder)["COCO_V1"]


def _get_hash_prefix(url: str) -> str:
    """The file name ends in the first digits of the file's SHA-256."""
    return Path(url).stem.rpartition("-")[2]


def get_class_names() -> list[str]:
    """Return the names of ids 1 to 90. Ids that COCO does not use are called N/A."""
    return _get_weights_entry(BUILDERS[0]).meta["categories"][1:]


def identify_builder(path: Path) -> str | None:
    """Return the builder whose published weights are exactly the file at `path`, if there is one."""
    prefixes = {builder: _get_hash_prefix(_get_weights_entry(builder).url) for builder in BUILDERS}
    return next((builder for builder in BUILDERS if hash_file(path).startswith(prefixes[builder])), None)


def download_coco_weights(builder: str) -> Path:
    """Return the path of the COCO weights of the torchvision `builder`, which are downloaded once."""
    return download_weights(_get_weights_entry(builder).url, "Fetch it elsewhere and give its path.")


def download_weights(url: str, failure_hint: str) -> Path:
    """Download `url` into torch's hub cache unless it is there, verify its hash, and return its path."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / Path(url).name
    if not path.exists():
        log.info("Downloading %s", url)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=_get_hash_prefix(url))
        except (OSError, RuntimeError, HTTPException) as error:
            raise ModelError(f"cannot download {url}: {get_first_line(error)}\n{failure_hint}") from error
    return path
