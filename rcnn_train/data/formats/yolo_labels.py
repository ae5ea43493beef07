"""Finds the label file of each image of a YOLO data set, and parses its rows."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rcnn_runtime.system.formatting import format_list
from rcnn_train.data.collector import Box, Collector, LabelledImage
from rcnn_train.data.file_index import has_image_suffix, make_path_key
from rcnn_train.data.formats.yolo_rows import BOX_FIRST, RowLayout, infer_row_layout, parse_row_box
from rcnn_train.data.parsing import read_lines, read_rows
from rcnn_train.data.paths import find_existing, find_file, parse_path, relocate_path, strip_upload_prefix
from rcnn_train.data.problems import DataError, MalformedError, Problem
from rcnn_train.data.split_names import NO_SPLIT, parse_split_name
from rcnn_train.data.values import is_number, parse_integer, parse_number

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "names.txt", "classes.names", "_darknet.labels")
SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_LAYOUT_ROW_COUNT = 2000
"""The number of rows with more than a box from which a directory's row layout is inferred."""
_CVAT_DIRECTORY = re.compile(r"^(data/)?(obj_[^/]+_data|images/[^/]+)/")


def is_auxiliary_file(file: Path) -> bool:
    """Whether the text file `file` is a document, a class list or a split list, judged by its name."""
    stem = file.stem.lower()
    return (
        stem.startswith(("readme", "license")) or file.name.lower() in CLASS_LIST_NAMES or stem in SPLIT_KEYS
    )


class YoloLabelReader:
    """Adds images and the boxes in their label files to a `Collector`.

    Args:
        collector: The receiver of the images and problems.
        class_names: The name of each class id. If it is empty, a class is named by its id.
        origin: The config file or directory that error messages name.
        has_keypoints: Whether the values after a row's box are keypoints, and not a polygon.
    """

    def __init__(
        self, collector: Collector, class_names: dict[int, str], origin: Path, has_keypoints: bool = False
    ) -> None:
        self._collector, self._origin, self._has_keypoints = collector, origin, has_keypoints
        self._has_class_names = bool(class_names)
        if not class_names:
            collector.problems.add(Problem.NO_NAMES, origin)
        self._file_index = index = collector.file_index
        self._label_file_by_image: dict[Path, Path | None] = {}
        self._original_directories = (
            {index.image_directory: index.root / "images"} if index.image_directory else {}
        )
        """For each separate image directory, the path that it would have in the data set."""
        self._text_files: dict[Path, dict[str, Path]] = {}
        """For each label directory, its text files by stem."""
        self._search_order: dict[Path, list[dict[str, Path]]] = {}
        """For each image directory, the values of `_text_files` in which its label files are searched."""
        self._image_by_label_file: dict[Path, Path] = {}
        self._image_stems: dict[Path, set[str]] = {}
        self._layouts: dict[Path, RowLayout] = {}
        try:
            self._labels = {id_: collector.register_class(name, id_) for id_, name in class_names.items()}
        except MalformedError as error:
            raise error.with_location(origin) from None

    def add_split(self, source: Path | None, split: str, roots: list[Path]) -> None:
        """Add the images in the directory `source`, or those that the file `source` lists under `roots`."""
        image_paths = []
        if source and source.is_dir():
            image_paths = list(filter(has_image_suffix, self._file_index.walk_files(source)))
        elif source:
            roots = [*filter(None, [self._file_index.image_directory]), source.parent, *roots]
            for _, text in read_lines(source):
                if self._file_index.image_directory and self._add_listed_labels(text, split, roots[1:]):
                    continue
                if path := find_file(relocate_path(parse_path(text.strip('"')), roots)):
                    image_paths.append(path)
                else:
                    self._collector.problems.add(Problem.MISSING, f"{text} (in {source.name})")
        if split != "test":
            self._require_labels(image_paths, f"{split} image")
        for path in image_paths:
            self._add_image(path, split)

    def _add_listed_labels(self, text: str, split: str, roots: list[Path]) -> bool:
        """Add the list entry `text` with its image in the image directory. Return whether it has labels.

        An export without images has its label files where they would be if the entry's path existed.
        """
        entry = parse_path(text.strip('"'))
        if not entry.stem:
            return False
        directories = [each for each in _derive_label_directories(entry.parent)[:-2] if each.parts]
        candidates = (
            path
            for directory in directories
            for path in relocate_path(directory / f"{entry.stem}.txt", roots)
            if path.parent.name == directory.name
        )
        if not (label_file := find_file(candidates)):
            return False
        self._index_text_files(label_file.parent)
        self._image_by_label_file[label_file] = entry
        name = _CVAT_DIRECTORY.sub("", entry.as_posix())
        self._collector.add_image_by_name(name, split, self._read_label_file(label_file))
        return True

    def add_separate_split(self, entry: Path, images: Path, split: str, is_only_split: bool) -> None:
        """Add the split at `entry` of `data.yaml`, whose images were moved to `images`."""
        root = self._file_index.root
        declared = Path(*(part for part in entry.parts if part != ".."))
        if declared.suffix == ".txt":
            candidates = list(relocate_path(declared, [root]))
        else:
            candidates = [*relocate_path(declared, [images]), *map(images.joinpath, declared.parts[-2:-1])]
            candidates += [images] if is_only_split else []
        if source := find_existing(candidates):
            self._original_directories[source] = root / declared
            self.add_split(source, split, [root])
        elif split != "test":
            raise DataError(
                f"{self._origin}: the {split} images are not found; tried {format_list(candidates)}"
            )

    def add_all_images(self) -> None:
        """Add every image. Top-level lists such as `train.txt` give the splits, or else directories do."""
        index = self._file_index
        text_files = index.list_files(".txt")
        split_lists = [file for file in text_files if file.parent == index.root and file.stem in SPLIT_KEYS]
        for file in split_lists:
            self.add_split(file, parse_split_name(file.stem), [index.root])
        if self._image_by_label_file and not self._label_file_by_image:  # The lists gave every label file.
            return
        self._require_labels(index.image_paths, "image")
        # The images of a directory without any label file are unlabelled, and not background.
        labelled_directories = {path.parent for path in index.image_paths if self._find_label_file(path)}
        for path in index.image_paths:
            if path in self._label_file_by_image:
                continue
            if path.parent in labelled_directories:
                self._add_image(path, NO_SPLIT if split_lists else index.infer_split(path))
            else:
                self._collector.problems.add(Problem.UNLABELLED, path)

    def report_orphan_labels(self) -> None:
        """Report the label files that have no image, in the directories from which labels were read."""
        used_files = set(self._image_by_label_file)
        directories = {file.parent for file in used_files}
        all_files = {file for directory in directories for file in self._text_files[directory].values()}
        for file in sorted(all_files - used_files):
            if not is_auxiliary_file(file):
                self._collector.problems.add(Problem.MISSING, f"the image of {file}")
                self._collector.reported_files.add(file)

    def _require_labels(self, image_paths: list[Path], noun: str) -> None:
        if image_paths and not any(map(self._find_label_file, image_paths)):
            path = image_paths[0]
            directories = self._list_label_directories(path)
            tried = format_list(directory / f"{path.stem}.txt" for directory in directories)
            raise DataError(f"{self._origin}: no {noun} has a label file; for {path} tried {tried}")

    def _list_label_directories(self, image_path: Path) -> list[Path]:
        directory, candidates = image_path.parent, []
        for actual, original in self._original_directories.items():
            if directory.is_relative_to(actual):
                candidates += _derive_label_directories(original / directory.relative_to(actual))
        derived = _derive_label_directories(directory)
        # A `labels` directory beside `images` belongs to it, and not to a directory of masks or previews.
        if directory.name.lower() != "images" and any(
            map(has_image_suffix, directory.parent.glob("images/*"))
        ):
            derived.pop()
        return list(dict.fromkeys(candidates + derived))

    def _find_label_file(self, image_path: Path) -> Path | None:
        directory, stem = image_path.parent, image_path.stem
        if directory not in self._search_order:
            label_directories = self._list_label_directories(image_path)
            self._search_order[directory] = list(map(self._index_text_files, label_directories))
        for files in self._search_order[directory]:
            if file := files.get(stem):
                return file
            # Another spelling of the name matches only if no image has the label file's own.
            if (file := files.get(f"/{make_path_key(stem)}")) and file.stem not in self._list_stems(
                directory
            ):
                return file
        return None

    def _list_stems(self, directory: Path) -> set[str]:
        if directory not in self._image_stems:
            self._image_stems[directory] = {
                path.stem for path in directory.iterdir() if has_image_suffix(path)
            }
        return self._image_stems[directory]

    def _index_text_files(self, directory: Path) -> dict[str, Path]:
        """Return the text files in `directory` by stem, and by "/" and each path key that only one has."""
        if directory not in self._text_files:
            files = sorted(file for file in directory.glob("*.[tT][xX][tT]") if not file.name.startswith("."))
            aliases = [
                (f"/{make_path_key(stem)}", file)
                for file in files
                for stem in {file.stem, strip_upload_prefix(file.stem)}
            ]
            counts = Counter(key for key, _ in aliases)
            by_unique_key = {key: file for key, file in aliases if counts[key] == 1}
            self._text_files[directory] = {file.stem: file for file in files} | by_unique_key
        return self._text_files[directory]

    def _add_image(self, path: Path, split: str) -> None:
        if label_file := self._find_label_file(path):
            first_path = self._image_by_label_file.setdefault(label_file, path)
            if (
                first_path is not path
                and first_path.parent != path.parent
                and not _is_same_file(first_path, path)
            ):
                raise DataError(f"{label_file} could label {first_path} or {path}; use the images option")
        elif path not in self._label_file_by_image:
            self._collector.problems.add(Problem.BACKGROUND, path)
        self._label_file_by_image[path] = label_file
        labels = (
            self._read_label_file(label_file) if label_file else LabelledImage(path, [], is_normalized=True)
        )
        self._collector.add_image(path, split, labels)

    def _read_label_file(self, label_file: Path) -> LabelledImage:
        boxes = []
        for line_number, fields in read_rows(label_file):
            try:
                boxes.append(self._parse_row(list(filter(None, fields)), label_file))
            except MalformedError as error:
                raise error.with_location(label_file, line_number) from None
        return LabelledImage(label_file, boxes, is_normalized=True)

    def _parse_row(self, fields: list[str], label_file: Path) -> Box:
        class_id = parse_integer(fields[0], "the class")
        if class_id not in self._labels:
            if self._has_class_names or class_id < 0:
                raise MalformedError(
                    f"class {class_id} is not among the {len(self._labels)} that have a name"
                )
            self._labels[class_id] = self._collector.register_class(str(class_id), class_id)
        values, layout = [parse_number(field, "a coordinate") for field in fields[1:]], BOX_FIRST
        if len(values) > 4 and not self._has_keypoints:
            if (directory := label_file.parent) not in self._layouts:
                rows = islice(self._iterate_long_rows(directory), _LAYOUT_ROW_COUNT)
                self._layouts[directory] = infer_row_layout(list(rows))
            if (layout := self._layouts[directory]).ignored_values:
                self._collector.problems.add(Problem.EXTRA_VALUES, f"{directory} ({layout.ignored_values})")
            if layout.is_ambiguous:
                self._collector.problems.add(Problem.AMBIGUOUS_ROWS, directory)
        return parse_row_box(values, layout, self._labels[class_id])

    def _iterate_long_rows(self, directory: Path) -> Iterator[list[float]]:
        """Yield the values after the class of each numeric row in `directory` that has more than a box."""
        for stem, file in self._index_text_files(directory).items():
            if stem == file.stem and not is_auxiliary_file(file):
                for _, fields in read_rows(file):
                    if len(fields) > 5 and all(map(is_number, fields)):
                        yield [parse_number(field, "a coordinate") for field in fields[1:]]


def _is_same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _derive_label_directories(image_directory: Path) -> list[Path]:
    """Return where the labels of `image_directory` may be. Ultralytics replaces its last `images` part."""
    parts, directories = image_directory.parts, []
    if indices := [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]:
        replacements = ("labels", "Labels", "annotations", "Annotations", "")
        directories = [Path(*parts[: indices[-1]], name, *parts[indices[-1] + 1 :]) for name in replacements]
    return [*directories, image_directory, image_directory / "labels", image_directory.parent / "labels"]
