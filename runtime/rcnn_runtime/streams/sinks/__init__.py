"""The outputs of a stream."""

from typing import Protocol

from rcnn_runtime.streams.result import Result
from rcnn_runtime.streams.sources import Source


class Sink(Protocol):
    """What a `Stream` calls on an output. The caller of the stream opens and closes it."""

    def write(self, result: Result, *, block: bool = True) -> None:
        """Accept `result`. Without `block` it must not wait, because that would delay the cameras."""

    def is_congested(self, source: Source) -> bool:
        """Return whether the batcher should skip `source` until its queued results have been written."""

    def abort_file(self, name: str) -> None:
        """Note that reading the file `name` failed. Its reader's thread calls this before the next file."""
