import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from rcnn_train.data import DataError, align_classes, merge, open_data, with_classes
from rcnn_train.data.problems import Problem
from rcnn_train.data.report import format_summary, summarize_dataset
from tests.support.images import write_heic, write_oversized_png
from tests.train.data import writers
from tests.train.data.writers import SCENE, WRITERS, to_scene, write_image


@pytest.mark.parametrize("write", [write for write in WRITERS if write is not writers.write_labelme])
def test_bad_boxes_are_clipped_or_dropped_counted_and_named(write, tmp_path):
    boxes = [(5, 5, 5, 20), (30, 5, 10, 20), (90, 5, 100, 20), (-8, 10, 100, 44), (1, 2, 3, 4), (1, 2, 3, 4)]
    write(tmp_path, SCENE | {"odd": [("cat", *box) for box in boxes]})
    data = open_data(tmp_path)
    assert to_scene(data.all) == SCENE | {"odd": [("cat", 0, 10, 80, 40), *[("cat", 1, 2, 3, 4)] * 2]}
    counts = {Problem.NO_AREA: 2, Problem.OUTSIDE: 1, Problem.CLIPPED: 1, Problem.REPEATED_BOX: 1}
    assert {kind: data.problems.get_count(kind) for kind in data.problems.locations} == counts
    assert all("/odd." in line for line in data.problems.format_lines())


def test_images_with_no_objects_are_background(tmp_path):
    writers.write_yolo(tmp_path)
    write_image(tmp_path / "train/images/no file.png")
    dataset = open_data(tmp_path).all
    assert [sample.boxes.shape for sample in dataset] == [(2, 4), (1, 4), (0, 4), (0, 4)]


@pytest.mark.parametrize("byte_count", [0, 5, 1500])
def test_a_truncated_image_is_named_counted_and_skipped(byte_count, tmp_path, capsys):
    writers.write_coco(tmp_path)
    truncated = tmp_path / "images/a.jpg"
    truncated.write_bytes(truncated.read_bytes()[:byte_count])
    assert to_scene(open_data(tmp_path).all) == {"b b": SCENE["b b"], "empty": []}
    assert f"skipped (1): {truncated}" in capsys.readouterr().err


def test_an_image_that_becomes_unreadable_is_named_and_skipped(tmp_path, capsys):
    dataset = open_data(writers.write_coco(tmp_path)).all
    dataset.get_path(0).write_bytes(b"gone")
    assert dataset.read_image(0) is None
    assert dataset.read_image(1).shape == (40, 80, 3)
    assert "a.jpg" in capsys.readouterr().err


def test_boxes_belong_to_the_upright_image_and_a_size_mismatch_names_the_file(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    writers.write_voc(tmp_path)
    write_image(tmp_path / "JPEGImages/a.jpg", (40, 80), exif=exif)
    write_image(tmp_path / "JPEGImages/b b.jpg", (80, 40), exif=exif)
    data = open_data(tmp_path)
    assert to_scene(data.all) == {"a": SCENE["a"], "empty": []}
    assert data.all.read_image(0).shape == (40, 80, 3)
    assert "b b.jpg (40x80 upright, labelled as 80x40)" in data.problems.format_line(Problem.WRONG_SIZE)


def test_spellings_of_one_class_are_merged_and_reported(tmp_path):
    names = ["CAT", "cat", "cat", "cafe\u0301\xa0au lait", "café au lait", "k", "K"]
    data = open_data(writers.write_csv(tmp_path, {"a": [(name, i, 1, 9, 9) for i, name in enumerate(names)]}))
    counts = dict(zip(data.all.class_names, data.all.class_counts, strict=True))
    assert counts == {"K": 1, "café au lait": 2, "cat": 3, "k": 1}
    assert "CAT as cat" in data.problems.format_line(Problem.RESPELLED)


def test_a_class_mismatch_is_detected_before_training(tmp_path):
    both = open_data(writers.write_csv(tmp_path / "both")).all
    cats = open_data(writers.write_csv(tmp_path / "cats", {"c": [("Cat", 1, 2, 3, 4)]})).all
    assert to_scene(align_classes(cats, both)) == {"c": [("cat", 1, 2, 3, 4)]}
    with pytest.raises(DataError, match="lacks: café au lait"):
        align_classes(both, cats)


def test_merging_matches_by_name_and_keeps_ids_distinct(tmp_path):
    first = open_data(writers.write_coco(tmp_path / "1")).all
    extra_scene = {"c": [("ant", 1, 1, 2, 2), ("Café_au_lait", 1, 2, 3, 4)]}
    merged = merge([first, open_data(writers.write_csv(tmp_path / "2", extra_scene)).all])
    assert (merged.class_names, merged.class_ids) == ((*writers.NAMES, "ant"), (1, 2, 3))
    assert to_scene(merged) == SCENE | {"c": [("ant", 1, 1, 2, 2), ("café au lait", 1, 2, 3, 4)]}
    assert to_scene(with_classes(merged, ["ant"])) == {stem: [] for stem in SCENE} | {
        "c": [extra_scene["c"][0]]
    }


def test_subsets_and_pickles_keep_boxes_with_their_images(tmp_path):
    dataset = pickle.loads(pickle.dumps(open_data(writers.write_coco(tmp_path)).all.select_images([2, 1, 0])))
    assert list(to_scene(dataset).items()) == list(SCENE.items())[::-1]
    assert len(dataset.select_images([])) == 0
    assert not any(value.dtype == object for value in vars(dataset).values() if isinstance(value, np.ndarray))


def test_data_and_evaluation_do_not_import_torch():
    modules = "rcnn_train.data.image_grid, rcnn_train.evaluation.report"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_heic_is_read_and_an_oversized_image_is_skipped_with_its_cause(tmp_path):
    writers.write_yolo(tmp_path)
    directory = tmp_path / "train/images"
    with Image.open(directory / "a.jpg") as image:
        write_heic(directory / "a.HEIC", image)
    (directory / "a.jpg").unlink()
    write_oversized_png(directory / "empty.jpg", 12_000)
    data = open_data(tmp_path, warn=False)
    assert data.problems.locations == {
        Problem.TOO_LARGE: {str(directory / "empty.jpg"): 1},
    }
    assert format_summary(summarize_dataset(data)).startswith("YOLO: 2 images, ")


def test_an_opened_data_set_displays_its_boxes_by_class_and_split(tmp_path):
    writers.write_csv(tmp_path / "train")
    writers.write_csv(tmp_path / "val", {"c": [("<b>cat", 1, 2, 3, 4), ("cat", 5, 5, 5, 9)]})
    splits = open_data(tmp_path, warn=False)
    assert repr(splits) == "<DatasetSplits: CSV, 4 images (3 train, 1 val), 4 boxes, 1 problem>"
    html = splits._repr_html_()
    assert "<th>class_name</th><th>class_id</th><th>train</th><th>val</th><th>all</th>" in html
    assert "<td>&lt;b&gt;cat</td><td>1</td><td>0</td><td>1</td><td>1</td>" in html
    assert "<td>cat</td><td>3</td><td>2</td><td>0</td><td>2</td>" in html
