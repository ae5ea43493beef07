"""The split lists in an `ImageSets` directory, which Pascal VOC and KITTI data sets have."""

from collections import defaultdict
from pathlib import Path

from rcnn_train.data.collector import Collector
from rcnn_train.data.file_index import FileIndex, has_image_suffix
from rcnn_train.data.parsing import read_lines
from rcnn_train.data.paths import parse_path
from rcnn_train.data.problems import Problem
from rcnn_train.data.split_names import parse_split_name

_LIST_NAMES = ("train", "trainval", "val", "valid", "validation", "test")


class ImageSets:
    """The splits of the names that are listed in each `ImageSets`, without the list `ignored_list`."""

    def __init__(self, collector: Collector, ignored_list: str | None = None) -> None:
        self._collector, file_index = collector, collector.file_index
        self._splits: dict[Path, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        if not file_index.image_directory and file_index.image_root != file_index.root:
            file_index = FileIndex(file_index.image_root)
        for file in file_index.list_files(".txt"):
            directory = file.parent.parent if file.parent.name.lower() == "main" else file.parent
            name = file.stem.lower()
            if directory.name.lower() == "imagesets" and name in _LIST_NAMES and name != ignored_list:
                for _, text in read_lines(file):
                    entry = parse_path(text.strip('"'))
                    has_suffix = has_image_suffix(entry) or entry.suffix == ".xml"
                    key = entry.stem if has_suffix else entry.as_posix()
                    self._splits[directory.parent][key].append(parse_split_name(name))
        self._unused_entries = {(root, key) for root, keys in self._splits.items() for key in keys}

    def get_splits(self, label_file: Path) -> list[str]:
        """Return the splits that list `label_file`, or else the one that its directories give."""
        if root := next((parent for parent in label_file.parents if parent in self._splits), None):
            nested_key = "/".join(label_file.with_suffix("").parts[len(root.parts) + 1 :])
            key = nested_key if nested_key in self._splits[root] else label_file.stem
            self._unused_entries.discard((root, key))
            if key in self._splits[root]:
                return self._splits[root][key]
        return [self._collector.file_index.infer_split(label_file)]

    def report_unused_entries(self) -> None:
        """Report the listed names for which `get_splits` was not called."""
        for root, key in sorted(self._unused_entries):
            self._collector.problems.add(Problem.NO_LABEL_FILE, f"{key} (in {root / 'ImageSets'})")
