"""Reads a source's frames once, so that all backends get the same input and one process opens a camera.

The frames are stored in files, so that they do not count towards a backend's peak memory.
"""

import threading
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rcnn_runtime.errors import SourceError
from rcnn_runtime.media.conversion import FrameConverter
from rcnn_runtime.media.frame_sampling import FrameSampler
from rcnn_runtime.streams import resolve_sources
from rcnn_runtime.streams.cameras import Camera, ConnectionOptions

MAX_BYTES = 256 << 20
CAMERA_TIMEOUT = 5.0

_FramesWithDecoder = Generator[tuple[np.ndarray, str], None, None]
"""(H, W, 3) BGR frames, each with its decoder's name."""


class FrameRecorder:
    """Saves the first `max_frames` frames of an image, video, directory or camera, or until `MAX_BYTES`.

    `transport` and `trust` are a camera's `ConnectionOptions`.
    """

    def __init__(
        self, source: str | Path, max_frames: int, transport: str = "tcp", trust: Path | None = None
    ) -> None:
        self._max_frames, self._connection = max_frames, ConnectionOptions(transport, CAMERA_TIMEOUT, trust)
        (self.source,) = resolve_sources(source)

    def save_frames(self, directory: Path) -> tuple[list[Path], dict[str, Any]]:
        """Write one `.npy` file per frame into `directory`. Return the paths and the report's `source`."""
        # For a camera, wall time would include the wait for each frame.
        clock = time.process_time if self.source.live else time.perf_counter
        paths: list[Path] = []
        durations, sizes, decoders, total_bytes = [], set(), set(), 0
        with closing(self._read_camera() if self.source.live else self._read_files()) as frames:
            start_time = clock()
            for frame, decoder in frames:
                durations.append(clock() - start_time)
                paths.append(directory / f"{len(paths)}.npy")
                np.save(paths[-1], frame)
                sizes.add((frame.shape[1], frame.shape[0]))
                decoders.add(decoder)
                total_bytes += frame.nbytes
                if len(paths) == self._max_frames or total_bytes >= MAX_BYTES:
                    break
                start_time = clock()
        if not paths:
            raise SourceError(f"{self.source.name} has no readable frame")
        is_out_of_process = any("GStreamer" in decoder for decoder in decoders)
        return paths, {
            "name": self.source.name,
            "frames": len(paths),
            "sizes": sorted(map(list, sizes)),
            "decoder": ", ".join(sorted(decoders)),
            # The first duration includes opening the source.
            "decode_ms": None if is_out_of_process else round(1000 * fmean(durations[1:] or durations), 3),
        }

    def _read_files(self) -> _FramesWithDecoder:
        sampler = FrameSampler((file.path for file in self.source.files), thread_count=1)
        return ((frame.image, frame.decoder) for frame in sampler.read_frames())

    def _read_camera(self) -> _FramesWithDecoder:
        camera = Camera(self.source, self._connection, threading.Event())
        converter = None
        try:
            with closing(camera.read_frames()) as decoded_frames:
                for frame, _, decoder, _ in decoded_frames:
                    converter = converter or FrameConverter(frame)
                    yield converter(frame), decoder
        except SourceError as error:
            raise SourceError(f"{self.source.name}: {error}") from None
