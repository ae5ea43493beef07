"""Lists the files of a data set, and resolves the image names in its labels."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from rcnn_runtime.pictures import HEIC_SUFFIXES, READABLE_SUFFIXES
from rcnn_runtime.system.formatting import format_list
from rcnn_train.data.paths import find_file, make_absolute
from rcnn_train.data.problems import DataError
from rcnn_train.data.split_names import NO_SPLIT, UNKNOWN_SPLIT, parse_path_split, parse_split_name

_LABEL_DIRECTORY = re.compile(r"ann(otation)?s?|labels?|label_\d|xmls?|jsons?", re.IGNORECASE)
_IMAGE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|data|default", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(r"segmentation.*|masks", re.IGNORECASE)


def walk_directory(root: Path) -> Iterator[Path]:
    """Yield every non-hidden file below `root`, in a fixed order. Symlinks are followed, except in cycles."""
    pending = [(root, frozenset[Path]())]
    while pending:
        directory, ancestors = pending.pop()
        if (real_path := directory.resolve()) in ancestors:
            continue
        with os.scandir(directory) as scan:
            entries = [entry for entry in scan if not entry.name.startswith((".", "__MACOSX"))]
        entries.sort(key=lambda entry: entry.name)
        yield from (directory / entry.name for entry in entries if entry.is_file())
        children = [entry for entry in reversed(entries) if entry.is_dir() and os.access(entry, os.R_OK)]
        pending += [(directory / child.name, ancestors | {real_path}) for child in children]


def has_image_suffix(path: Path) -> bool:
    """Whether the suffix of `path` is that of a readable image format."""
    return path.suffix.lower() in READABLE_SUFFIXES


def make_path_key(*parts: str) -> str:
    """Join `parts` into a key that ignores letter case, Unicode form and percent-encoding."""
    return normalize("NFKC", unquote("/".join(parts))).casefold()


class FileIndex:
    """The files under `root` and `image_directory`, without those in `exclude`. They are listed lazily."""

    def __init__(self, root: Path, image_directory: Path | None = None, exclude: Iterable[Path] = ()) -> None:
        self.root = root
        self.image_directory = image_directory
        self._excluded = {path.name: path for path in exclude}
        self._directory_splits: dict[tuple[str, ...], str] = {}
        self.rejected_split_names: dict[Path, str] = {}
        """The directories and files that have a split's word but denote no split, with that word's split."""

    def walk_files(self, directory: Path) -> Iterator[Path]:
        """Yield the files of `walk_directory` that are not excluded."""
        for path in walk_directory(directory):
            if not (path.name in self._excluded and path.samefile(self._excluded[path.name])):
                yield path

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in self.walk_files(self.root):
            files["image" if has_image_suffix(path) else path.suffix.lower()].append(path)
        return files

    def list_files(self, *suffixes: str) -> list[Path]:
        """Return the files under `root` with these lower-case `suffixes`. "image" selects all images."""
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, [])]

    @cached_property
    def image_root(self) -> Path:
        """The directory that is searched for images."""
        if self.image_directory:
            return self.image_directory
        has_only_labels = _LABEL_DIRECTORY.fullmatch(self.root.name) and not self.list_files("image")
        return self.root.parent if has_only_labels else self.root

    @cached_property
    def image_paths(self) -> list[Path]:
        """The images under `image_root`."""
        if self.image_root == self.root:
            return self.list_files("image")
        return list(filter(has_image_suffix, self.walk_files(self.image_root)))

    @cached_property
    def _images_by_tail(self) -> dict[str, list[Path]]:
        """The images by their stem, alone and with one or two parent directories."""
        images = defaultdict(list)
        for path in self.image_paths:
            for depth in (0, 1, 2):
                images[make_path_key(*path.parts[-1 - depth : -1], path.stem)].append(path)
        return images

    @cached_property
    def _image_directories(self) -> tuple[set[str], set[str]]:
        """The keys of the names of the directories that have images, and their splits."""
        examples = {path.parent: path for path in self.image_paths}.values()
        return {make_path_key(path.parent.name) for path in examples}, set(map(self.infer_split, examples))

    @property
    def image_directory_count(self) -> int:
        """The number of different names among the directories that have images."""
        return len(self._image_directories[0])

    def has_directory(self, name: str) -> bool:
        """Whether a directory that has images is called `name`."""
        return make_path_key(name) in self._image_directories[0]

    def is_generic_directory(self, directory: Path) -> bool:
        """Whether `directory` is a root, or its name says only that it has images or a split."""
        if directory in (self.root, self.image_root) or _IMAGE_DIRECTORY.fullmatch(directory.name):
            return True
        return self._parse_path_split(directory) != NO_SPLIT

    def infer_split(self, path: Path) -> str:
        """Return the split named by the innermost directory between the root and `path` that names one."""
        parts = path.parts[:-1]
        if parts not in self._directory_splits:
            root = next((each for each in (self.root, self.image_root) if path.is_relative_to(each)), path)
            directories = list(path.parents)[: max(len(parts) - len(root.parts), 0)]
            splits = (split for each in directories if (split := self._parse_path_split(each)) != NO_SPLIT)
            self._directory_splits[parts] = next(splits, NO_SPLIT)
        return self._directory_splits[parts]

    def infer_file_split(self, label_file: Path, prefer_name: bool = False) -> str:
        """Return the split that the directories of `label_file` give, or else its name, or the reverse."""
        split = self.infer_split(label_file)
        if split == NO_SPLIT or prefer_name:
            return parse_split_name(self._parse_path_split(label_file, is_file=True), split)
        return split

    def _parse_path_split(self, path: Path, is_file: bool = False) -> str:
        name = path.stem if is_file else path.name
        if (named_split := parse_split_name(name)) == NO_SPLIT:
            return NO_SPLIT
        siblings = (sibling.stem if is_file else sibling.name for sibling in _iterate_siblings(path))
        if (split := parse_path_split(name, siblings, is_file)) == NO_SPLIT:
            self.rejected_split_names[path] = named_split
        return split

    def find_declared_image(self, declared: Path, label_file: Path) -> Path | None:
        """Return the file at the path `declared`, relative to an image directory of `label_file`."""
        directory = label_file.parent
        bases = [directory, directory / "images"]
        if self.image_directory:
            bases = [] if declared.is_absolute() else [self.image_directory]
        elif _LABEL_DIRECTORY.fullmatch(directory.name):
            bases += [directory.parent / "JPEGImages", directory.parent / "images"]
        path = find_file(base / declared for base in bases)
        return path and make_absolute(path)

    def search_image(self, declared: Path, label_file: Path, split: str) -> Path | None:
        """Return the image of `split` that `label_file` calls `declared`, or None if there is none.

        Labels often come from another machine, so the path is matched by its last parts, in any letter case
        and with any image suffix. An ambiguous name raises `DataError`.
        """
        directory = label_file.parent
        stem = declared.stem if has_image_suffix(declared) else declared.name
        parents = declared.parts[:-1] or directory.parts[-1:]
        tails = [(*parents[-2:], stem), (*parents[-1:], stem)]
        # If the image's directory or split exists, a file of the same name in another must not match.
        is_sidecar = label_file.stem == stem and directory != self.root
        if not self.has_directory(declared.parent.name or (directory.name if is_sidecar else "")):
            tails.append((stem,))
        matches = next(filter(None, (self._images_by_tail.get(make_path_key(*tail)) for tail in tails)), [])
        if self.image_directory_count > 1:
            matches = [
                path
                for path in matches
                if not _MASK_DIRECTORY.fullmatch(name := path.parent.name) or name in parents
            ]
        if split not in (NO_SPLIT, UNKNOWN_SPLIT) and split in self._image_directories[1]:
            in_split = [path for path in matches if self.infer_split(path) == split]
            other_splits = (NO_SPLIT, parse_split_name(*reversed(declared.parts[:-1])))
            matches = in_split or [path for path in matches if self.infer_split(path) in other_splits]
        return _select_best_match(matches, declared.name, label_file) if matches else None


def _iterate_siblings(path: Path) -> Iterator[Path]:
    """Unlike `Path.iterdir`, this lists the directory only when iterated, and it need not exist."""
    yield from path.parent.glob("*")


def _select_best_match(matches: list[Path], declared_name: str, label_file: Path) -> Path:
    def compute_rank(path: Path) -> tuple[int, ...]:
        return (
            len(set(path.parents) & set(label_file.parents)),
            len(set(path.parts[:-1]) & set(label_file.parts[:-1])),
            not re.search("segmentation|mask", path.parent.name.lower()),
            path.suffix.lower() not in HEIC_SUFFIXES,
            path.name == declared_name,
            path.stem == Path(declared_name).stem,
            path.parent.name in label_file.stem,
            path.parent.name.lower() in ("images", "jpegimages"),
        )

    if len(matches) > 1:
        best_rank = max(map(compute_rank, matches))
        matches = [path for path in matches if compute_rank(path) == best_rank]
    if len(matches) > 1 and len({path.resolve() for path in matches}) > 1:
        hint = "name the directory with the images option"
        raise DataError(f"{label_file}: {declared_name} could be {format_list(matches, 3)}; {hint}")
    return matches[0]
