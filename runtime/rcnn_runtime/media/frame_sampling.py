"""Reads selected frames of images and videos, for labelling, calibration and benchmarks."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rcnn_runtime.errors import SourceError
from rcnn_runtime.log import log
from rcnn_runtime.media import video_reader
from rcnn_runtime.media.media_file import MediaFile
from rcnn_runtime.pictures import read_image
from rcnn_runtime.system.redaction import escape_unprintable

FrameKey = tuple[int, int | None]
"""The index of a file, and the index of a frame in it or None for an image."""


class SampledFrame(NamedTuple):
    """An upright (H, W, 3) BGR uint8 `image` from the file at `path`, and the name of its `decoder`."""

    path: Path
    key: FrameKey
    image: np.ndarray
    decoder: str


class FrameSampler:
    """Reads each image and a range of each video's frames. An unreadable file is logged and skipped.

    Args:
        paths: Images and videos.
        frame_range: The `start`, `stop` and `step` of the frames to read from each video.
        required: Those of `paths` that raise `SourceError` if they are unreadable. They are checked now.
        thread_count: The video decoder's threads. With 0, FFmpeg chooses.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        frame_range: slice = slice(None),
        *,
        required: Iterable[Path] = (),
        thread_count: int = 0,
    ) -> None:
        self.paths, self._required = list(paths), set(required)
        self._range, self._thread_count = frame_range, thread_count
        self._files = [MediaFile(str(path), path) for path in self.paths]
        for file in self._files:
            if file.path in self._required:
                file.check_readable()

    def list_keys(self, file_index: int, min_count: int) -> list[FrameKey]:
        """Return a file's keys: all or, for a long video, `min_count` to twice as many at even intervals."""
        file = self._files[file_index]
        if file.is_image:
            return [(file_index, None)]
        with self._skip_if_unreadable(file.path):
            length = video_reader.video_info(file.path).frames
            indices = range(length or sum(1 for _ in video_reader.decode_frames(file.path)))[self._range]
            return [(file_index, index) for index in indices[:: len(indices) // min_count or 1]]
        return []

    def read_frames(self, keys: Sequence[FrameKey] | None = None) -> Generator[SampledFrame, None, None]:
        """Yield every frame, or those with the sorted `keys`. Decoding stops at each file's last key."""
        selected_keys, last_indices = set(keys or ()), dict(keys or ())
        for file_index in range(len(self.paths)) if keys is None else last_indices:
            with self._skip_if_unreadable(self.paths[file_index]):
                for frame in self._read_file(file_index):
                    if keys is None or frame.key in selected_keys:
                        yield frame
                    if keys is not None and frame.key[1] == last_indices[file_index]:
                        break

    def _read_file(self, file_index: int) -> Iterator[SampledFrame]:
        file = self._files[file_index]
        if file.is_image:
            yield SampledFrame(file.path, (file_index, None), read_image(file.path), "Pillow")
            return
        file.check_readable()
        frames = enumerate(video_reader.decode_to_bgr(file.path, threads=self._thread_count))
        for index, decoded in islice(frames, self._range.start, self._range.stop, self._range.step):
            yield SampledFrame(file.path, (file_index, index), decoded.frame, decoded.decoder)

    @contextmanager
    def _skip_if_unreadable(self, path: Path) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            if path in self._required:
                raise
            log.warning("skipped: %s", escape_unprintable(error))
