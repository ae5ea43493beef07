"""The record, in a model file, of the images that the model was trained on.

It is the Base64 text of each file's SHA-256, cut to `IMAGE_DIGEST_BYTES`, sorted. It has no names or pixels.
"""

import base64
import hashlib
from pathlib import Path

import numpy as np

from rcnn_runtime.log import log
from rcnn_runtime.models.metadata import IMAGE_DIGEST_BYTES
from rcnn_runtime.system.formatting import format_count
from rcnn_train.data.dataset import Dataset
from rcnn_train.data.problems import DataError
from rcnn_train.data.thumbnails import map_image_files

INCLUDE_HINT = "the include trained option uses them too"
_DIGEST_DTYPE = f"S{IMAGE_DIGEST_BYTES}"
_UNREADABLE_DIGEST = bytes(IMAGE_DIGEST_BYTES)


def create_image_record(paths: np.ndarray, earlier_record: str | None = None) -> str:
    """Return the record of the files at the (N,) encoded `paths`, and of those in `earlier_record`."""
    digests = np.union1d(_compute_digests(paths), _decode_record(earlier_record or ""))
    return base64.b64encode(digests[digests != _UNREADABLE_DIGEST].tobytes()).decode()


def find_recorded_images(paths: np.ndarray, record: str | None) -> np.ndarray:
    """Return the (N,) mask of the encoded `paths` whose content is in `record`. None matches no file."""
    if not record:
        return np.zeros(len(paths), bool)
    return np.isin(_compute_digests(paths), _decode_record(record))


def select_untrained_images(dataset: Dataset, record: str | None, *, include_trained: bool) -> Dataset:
    """Return `dataset` without the images in `record`, unless `include_trained`, and log their number.

    Raises:
        DataError: No image remains.
    """
    is_trained = find_recorded_images(dataset.paths, record)
    if not is_trained.any():
        return dataset
    summary = f"{is_trained.sum():,} of the {format_count(len(dataset), 'image')}"
    if include_trained:
        log.warning("The model was trained on %s, so the AP is too high for new images.", summary)
        return dataset
    if is_trained.all():
        raise DataError(f"the model was trained on {summary}, so none is left to score; {INCLUDE_HINT}")
    log.info("Left out %s, which the model was trained on; %s.", summary, INCLUDE_HINT)
    return dataset.select_images(~is_trained)


def _decode_record(record: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(record), _DIGEST_DTYPE)


def _compute_digests(paths: np.ndarray) -> np.ndarray:
    return np.frombuffer(b"".join(map_image_files(_hash_image, paths, "Hashing images")), _DIGEST_DTYPE)


def _hash_image(path: Path) -> bytes:
    try:
        return hashlib.sha256(path.read_bytes()).digest()[:IMAGE_DIGEST_BYTES]
    except OSError:
        return _UNREADABLE_DIGEST
