import os
import random

import numpy as np
import pytest

from rcnn_train.data import DataError, open_data
from rcnn_train.data.parsing import MAX_FILE_BYTES
from rcnn_train.data.report import format_summary, summarize_dataset
from tests.support.fuzzing import ROUNDS, mutate_content
from tests.train.data import writers
from tests.train.data.writers import WRITERS, write_text


@pytest.mark.parametrize("write", WRITERS)
def test_fuzzed_labels_give_valid_boxes_or_a_short_error(write, tmp_path):
    write(tmp_path)
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".jpg")
    generator, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        file = generator.choice(files)
        original = file.read_bytes()
        file.write_bytes(mutate_content(original, generator))
        try:
            data = open_data(tmp_path, warn=False)
        except DataError as error:
            assert str(error).isprintable() and len(str(error)) < 3000, file.read_bytes()
            outcomes.add("rejected")
        else:
            boxes = data.all.boxes
            assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] > boxes[:, :2]).all()
            assert (boxes[:, 2:] <= data.all.sizes[data.all.image_indices]).all()
            assert np.isfinite(data.all.areas).all()
            assert format_summary(summarize_dataset(data)).replace("\n", "").isprintable()
            outcomes.add("read")
        file.write_bytes(original)
    assert outcomes == {"read", "rejected"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"images": ' + "[" * 100_000),
        ("a.xml", "<annotation>" + "<a>" * 100_000),
        ("data.yaml", "names: " + "[" * 100_000),
    ],
    ids=["json", "xml", "yaml"],
)
def test_deep_nesting_is_rejected(name, content, tmp_path):
    with pytest.raises(DataError, match="nested deeper than 200"):
        open_data(write_text(tmp_path / name, content))


def test_a_huge_name_gives_a_short_error(tmp_path):
    writers.write_darknet(tmp_path)
    write_text(tmp_path / "train.txt", "x/" * 50_000)
    with pytest.raises(DataError, match=r"^no usable images.{,700}$"):
        open_data(tmp_path)


def test_a_huge_file_is_rejected_unread(tmp_path):
    os.truncate(writers.write_coco(tmp_path), MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="the limit"):
        open_data(tmp_path)


@pytest.mark.parametrize("entity", ['"aaaa"', 'SYSTEM "secret.txt"'])
def test_xml_entities_are_rejected(entity, tmp_path):
    file = write_text(tmp_path / "a.xml", f"<!DOCTYPE a [<!ENTITY e {entity}>]><annotation>&e;</annotation>")
    with pytest.raises(DataError, match="entities"):
        open_data(file)


def test_yaml_aliases_are_not_expanded(tmp_path):
    levels = "".join(f"l{i + 1}: &l{i + 1} [{', '.join([f'*l{i}'] * 9)}]\n" for i in range(30))
    with pytest.raises(DataError, match="name of class 0"):
        open_data(write_text(tmp_path / "data.yaml", f"l0: &l0 [a]\n{levels}names: *l30\n"))


def test_the_limit_on_classes(tmp_path):
    boxes = [(f"c{i}", 1, 1, 2, 2) for i in range(2048)]
    assert len(open_data(writers.write_csv(tmp_path, {"a": boxes[:-1]})).all.class_names) == 2047
    with pytest.raises(DataError, match="line 2049: more than 2,047 classes"):
        open_data(writers.write_csv(tmp_path, {"a": boxes}))
    with pytest.raises(DataError, match="more than 2,047 classes"):
        open_data(write_text(tmp_path / "data.yaml", "nc: 99999999999\n"))
