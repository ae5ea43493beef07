"""YOLO: one text file for each image, configured by a `data.yaml`, a Darknet `.data` file or nothing."""

import reprlib
from pathlib import Path
from typing import Any

from rcnn_runtime.models.operators import MAX_CLASSES
from rcnn_runtime.system.formatting import format_list
from rcnn_train.data.collector import Collector
from rcnn_train.data.file_index import FileIndex
from rcnn_train.data.formats.class_list import read_class_list
from rcnn_train.data.formats.yolo_labels import CLASS_LIST_NAMES, SPLIT_KEYS, YoloLabelReader
from rcnn_train.data.parsing import read_assignments, read_yaml
from rcnn_train.data.paths import find_existing, find_file, make_absolute, parse_path, relocate_path
from rcnn_train.data.problems import DataError, MalformedError, Problem
from rcnn_train.data.split_names import NO_SPLIT, parse_split_name
from rcnn_train.data.values import parse_integer, parse_name


def read_ultralytics(files: list[Path], collector: Collector) -> None:
    """Add the data set that the one YAML config among `files` describes to `collector`."""
    file = _select_config_file(files, "data.yaml")
    config, class_names = _read_yaml_config(file)
    reader = YoloLabelReader(collector, class_names, file, has_keypoints="kpt_shape" in config)
    try:
        base = parse_path(parse_name(config.get("path", "."), "path")).expanduser()
        split_entries = {
            key: [parse_name(entry, key) for entry in (value if isinstance(value, list) else [value])]
            for key, value in config.items()
            if key in SPLIT_KEYS
        }
    except (MalformedError, RuntimeError) as error:  # `expanduser` raises RuntimeError for an unknown user.
        raise DataError(f"{file}: {error}") from None
    # Ultralytics resolves `path` against the working directory and against its data sets' directory, which is
    # usually this file's or its parent. The last root serves a data set that was moved.
    roots = [file.parent / base, *([base, file.parent.parent / base] if base.parts else []), file.parent]
    for key, entries in split_entries.items():
        split, is_only_split = parse_split_name(key), len(split_entries) == 1
        for entry in entries:
            if images := collector.file_index.image_directory:
                reader.add_separate_split(parse_path(entry), images, split, is_only_split)
            else:
                reader.add_split(_locate_split(entry, key, roots, file, collector), split, roots)
    if not split_entries:
        reader.add_all_images()
    reader.report_orphan_labels()


def read_darknet(files: list[Path], collector: Collector) -> None:
    """Add the data set that the one `.data` config among `files` describes to `collector`."""
    file = _select_config_file(files, "obj.data")
    config = read_assignments(file)
    roots = [file.parent, file.parent.parent]
    paths = {}
    for key in [key for key in ("names", *SPLIT_KEYS) if key in config]:
        candidates = list(relocate_path(parse_path(config[key]), roots))
        if not (path := find_file(candidates)):
            raise DataError(f"{file}: {key} is not found; tried {format_list(candidates)}")
        paths[key] = path
    class_list = paths.pop("names", None)
    class_names = (
        read_class_list(class_list, collector.problems) if class_list else _find_class_names(collector)
    )
    reader = YoloLabelReader(collector, class_names, file)
    for key, path in paths.items():
        reader.add_split(path, parse_split_name(key), roots)
    if not paths:
        reader.add_all_images()
    reader.report_orphan_labels()


def read_without_config(_: list[Path], collector: Collector) -> None:
    """Add a directory of images and label files, with or without a class list, to `collector`."""
    root = collector.file_index.root
    class_names, config = _find_class_names(collector), dict[str, Any]()
    # The directory of one split of an Ultralytics data set has its class names in the parent's config.
    if not class_names and (file := find_file([root.parent / "data.yaml"])):
        config, class_names = _read_yaml_config(file)
    reader = YoloLabelReader(collector, class_names, root, has_keypoints="kpt_shape" in config)
    reader.add_all_images()
    reader.report_orphan_labels()


def has_yolo_layout(file_index: FileIndex) -> bool:
    """Whether there is a class list or a text file named after an image, whatever the files contain."""
    stems = {file.stem for file in file_index.list_files(".txt")}
    return bool(_find_class_lists(file_index)) or any(path.stem in stems for path in file_index.image_paths)


def _select_config_file(files: list[Path], default_name: str) -> Path:
    min_depth = min(len(file.parts) for file in files)
    files = [file for file in files if len(file.parts) == min_depth]
    files = [file for file in files if file.name.lower() == default_name] or files
    if len(files) > 1:
        raise DataError(f"there are several data sets here; name one of {format_list(files, 4)}")
    return files[0]


def _read_yaml_config(file: Path) -> tuple[dict[str, Any], dict[int, str]]:
    """Return the config's non-empty values by lower-case key, and its class names by id."""
    document = read_yaml(file)
    if not isinstance(document, dict):
        raise DataError(f"{file} is not a YOLO data set: it needs train, val and names")
    if len({key.lower() for key in document}) < len(document):
        raise DataError(f"{file} has a key twice, in different letter case")
    config = {key.lower(): value for key, value in document.items() if value not in ("", "null", "~", [])}
    try:
        return config, _parse_class_names(config)
    except MalformedError as error:
        raise error.with_location(file) from None


def _parse_class_names(config: dict[str, Any]) -> dict[int, str]:
    declared = config.get("names")
    class_count = parse_integer(config["nc"], "nc") if "nc" in config else None
    if declared is None and class_count is not None:
        declared = list(range(min(class_count, MAX_CLASSES)))
    if not isinstance(declared, list | dict):
        raise MalformedError(f"names must be a list of the classes, not {reprlib.repr(declared)}")
    names = {
        parse_integer(key, "a key of names"): parse_name(value, f"the name of class {key}")
        for key, value in (declared.items() if isinstance(declared, dict) else enumerate(declared))
    }
    if len(names) < len(declared):
        raise MalformedError("names has a class id twice")
    if class_count not in (None, len(names)) and len(names) < MAX_CLASSES:
        raise MalformedError(f"nc is {class_count}, but there are {len(names)} names")
    return names


def _find_class_lists(file_index: FileIndex) -> list[Path]:
    files = file_index.list_files(".names", ".txt", ".labels")
    return [
        file for file in files if file.suffix.lower() == ".names" or file.name.lower() in CLASS_LIST_NAMES
    ]


def _find_class_names(collector: Collector) -> dict[int, str]:
    file_index = collector.file_index
    files = _find_class_lists(file_index) or _find_class_lists(FileIndex(file_index.image_root))
    class_lists = [read_class_list(file, collector.problems) for file in files]
    for file, names in zip(files, class_lists, strict=True):
        if names != class_lists[0]:
            raise DataError(f"{files[0]} and {file} list different classes; keep one of them")
    return class_lists[0] if class_lists else {}


def _locate_split(entry: str, key: str, roots: list[Path], file: Path, collector: Collector) -> Path | None:
    """Return the directory or list that `entry` of `key` in `file` names. Only `test` may be missing."""
    declared = parse_path(entry)
    # Roboflow writes ../train/images for a directory that is beside data.yaml.
    variants = [declared, Path(*declared.parts[1:])] if declared.parts[:1] == ("..",) else [declared]
    candidates = list(dict.fromkeys(make_absolute(root / variant) for root in roots for variant in variants))
    if path := find_existing(candidates):
        return path
    synonyms = {"val": "valid", "valid": "val"}
    fallbacks = [file.parent.joinpath(*(synonyms.get(part, part) for part in variants[-1].parts))]
    relocations = relocate_path(declared, [file.parent])
    fallbacks += [path for path in relocations if collector.file_index.infer_split(path / "_") != NO_SPLIT]
    path = find_existing(fallbacks)
    if not path and key != "test":
        raise DataError(f"{file}: the {key} images are not found; tried {format_list(candidates)}")
    outcome = f"read from {path}" if path else "left out"
    collector.problems.add(Problem.SPLIT_MOVED, f"{entry} (in {file.name}, {outcome})")
    return path and make_absolute(path)
