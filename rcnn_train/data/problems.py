"""Faults in a data set. An error stops the reading; a problem is counted and reported."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.pictures import MAX_PIXELS
from rcnn_runtime.system.formatting import format_list
from rcnn_runtime.system.redaction import escape_unprintable


class DataError(RcnnError):
    """A data set cannot be read or used."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_unprintable(message))


class NoLabelsError(DataError):
    """A path exists but has no labels in a known format. It may still have images or videos."""


class MalformedError(Exception):
    """An invalid value, raised by code that does not know its file and line. The reader adds them."""

    def with_location(self, path: Path, line_number: int | None = None) -> DataError:
        """Return a `DataError` that has `path` and `line_number` before this message."""
        return DataError(f"{path}, line {line_number}: {self}" if line_number else f"{path}: {self}")


class Problem(Enum):
    """A kind of problem. The value describes it and its handling, and the name is a JSON report's `kind`."""

    NO_AREA = "boxes with no area or with swapped corners, dropped"
    OUTSIDE = "boxes outside their image, dropped"
    CLIPPED = "boxes that cross their image's edge, clipped"
    REPEATED_BOX = "boxes given twice, kept"
    NOT_A_BOX = "points, lines and other shapes that enclose nothing, left out"
    NO_CLASS = "shapes with no class, left out"
    MISSING = "images that are not found, skipped"
    UNREADABLE = "images that are truncated or unreadable, skipped"
    TOO_LARGE = f"images of more than {MAX_PIXELS:,} pixels, skipped"
    WRONG_SIZE = "images whose size differs from their labels', skipped"
    RELABELLED = "images listed twice with different boxes, first listing kept"
    AMBIGUOUS_IMAGE = "labels of different images that match one file, skipped"
    INEXACT_MATCH = "images found under another name or directory than their labels give, used"
    FRAME_ORDER = "sequences whose frame numbers are matched to the images in name order"
    SKIPPED_FILE = "label files that are not read"
    CODE_PAGE = "files that are not Unicode, read in a detected encoding (check the class names)"
    EXTRA_VALUES = "rows with more values than their shape, read without them"
    AMBIGUOUS_ROWS = "rows that fit a polygon and a pose, read as polygons (kpt_shape declares poses)"
    FRACTIONS = "files whose coordinates are all at most 2, read as fractions of the image size"
    SUBPIXEL = "boxes in fractions of the image size among boxes in pixels, dropped"
    MASK_ONLY = "masks with no box, left out"
    ONLY_CROWDS = "classes whose boxes are all crowds (some tools set iscrowd on every mask), kept"
    EXCLUDED = "boxes that their labels exclude from evaluation, left out"
    SEVERAL_ANNOTATIONS = "images with several annotations, of which the ground truth or the latest is used"
    HASH_NAME = "class names that start with #, kept (a comment has a space after #)"
    UNKNOWN_SPLIT = "split names other than train, val and test, read as unsplit"
    NOT_A_SPLIT = "names with val or test among other words, not read as a split"
    UNLABELLED = "images with no labels, left out"
    BACKGROUND = "images with no label file, used as background"
    NO_LABEL_FILE = "names in ImageSets with no label file, left out"
    LEAK = "images in more than one split"
    DUPLICATE = "images with a near-duplicate in another split, which makes scores too high"
    UNTRAINABLE_CLASS = "classes with no usable training box, not learnt"
    NO_TRAINING_BOXES = "training splits with no usable box, on which training fails"
    NO_VALIDATION_BOXES = "validation splits with no object to score, on which training fails"
    UNSPLIT = "images in no split while others are in train, not trained on"
    SPLIT_MOVED = "splits that are not where the data set says"
    NO_NAMES = "data sets with no list of class names, whose classes are named by number"
    RESPELLED = "boxes whose class differs only in case or spacing from a commoner one, merged into it"
    SIMILAR_NAMES = "class names that differ only in case or spacing, kept apart"
    OTHER_FORMAT = "label formats also present, not read (name a file or subdirectory to choose)"


@dataclass
class Problems:
    """The problems of one data set."""

    locations: dict[Problem, Counter[str]] = field(default_factory=dict)
    """For each kind that occurs, the number of occurrences at each location, which is usually a file."""

    def add(self, kind: Problem, location: object, count: int = 1) -> None:
        """Record `count` occurrences of `kind` at `location`."""
        self.locations.setdefault(kind, Counter())[str(location)] += count

    def get_count(self, kind: Problem) -> int:
        """Return the number of occurrences of `kind`."""
        return sum(self.locations.get(kind, {}).values())

    def format_line(self, kind: Problem) -> str:
        """Return the description of `kind`, its count and its first three locations."""
        return f"{kind.value} ({self.get_count(kind):,}): {format_list(self.locations[kind], 3)}"

    def format_lines(self) -> list[str]:
        """Return one line for each kind that occurs."""
        return [self.format_line(kind) for kind in Problem if kind in self.locations]
