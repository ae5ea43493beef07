"""A file that holds an image or a video."""

from pathlib import Path
from typing import NamedTuple

from rcnn_runtime import pictures
from rcnn_runtime.errors import SourceError
from rcnn_runtime.media import video_reader

MEDIA_SUFFIXES = pictures.READABLE_SUFFIXES | video_reader.SUFFIXES


class MediaFile(NamedTuple):
    """An image or video at `path`. Its results have `name` as their source."""

    name: str
    path: Path

    @property
    def is_image(self) -> bool:
        """Whether it is an image, by its suffix or, if that is unknown, by its header."""
        if (suffix := self.path.suffix.lower()) in MEDIA_SUFFIXES:
            return suffix not in video_reader.SUFFIXES
        try:
            return bool(pictures.picture_size(self.path))
        except SourceError as error:
            return isinstance(error, pictures.TooLargeError)

    def check_readable(self) -> None:
        """Raise `SourceError` unless the image, or the first frame of a complete video, can be decoded."""
        if self.is_image:
            pictures.read_image(self.path)
        else:
            video_reader.video_info(self.path)
