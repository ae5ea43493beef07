import hashlib
import shutil
from itertools import islice

import cv2
import numpy as np
import pytest
from PIL import Image

from rcnn_runtime import sample
from rcnn_runtime.streams import read_video
from rcnn_train.data import DataError, open_data, similarity, split_train_val, thumbnails
from rcnn_train.data.inspection import inspect_data
from rcnn_train.data.report import format_summary
from rcnn_train.training.datasets import open_datasets, reopen_datasets
from rcnn_train.training.options import TrainOptions
from tests.train.data import writers

BOX = [("cat", 1, 1, 9, 9)]


def make_photo(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return cv2.resize(pixels, (96, 64), interpolation=cv2.INTER_CUBIC)


def write_dataset(root, images, boxes=lambda _: BOX):
    writers.write_csv(root, {stem: boxes(stem) for stem in images})
    for stem, image in images.items():
        Image.fromarray(np.ascontiguousarray(image)).save(root / f"images/{stem}.jpg", quality=90)
    return root


def make_opaque_name(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12] + "z"


def list_stems(dataset):
    return [entry.path.stem for entry in dataset]


def get_problems(*paths):
    return {problem["kind"]: problem["files"] for problem in inspect_data(paths).summary["problems"]}


@pytest.fixture(scope="module")
def frames():
    return [frame[::4, ::4] for frame, _ in islice(read_video(sample.CLIP), 60)]


@pytest.mark.parametrize(
    "format_stem",
    [
        make_opaque_name,
        lambda index: f"{make_opaque_name(index)}-frame_{index:04d}",
        lambda index: f"yard ({index + 1})",
        lambda index: f"snap-{index:02d}s{index * 37 % 1000:03d}",
        lambda index: f"frame_{index * 37 % 61}",
    ],
)
def test_no_validation_frame_adjoins_a_training_frame_under_any_naming(format_stem, frames, tmp_path):
    indices = {format_stem(index): index for index in range(len(frames))}
    data = open_data(write_dataset(tmp_path, {stem: frames[index] for stem, index in indices.items()}))
    train, val = (np.array([indices[stem] for stem in list_stems(part)]) for part in data.train_val())
    assert len(val) == 12 and len(train) >= 36 and abs(val[:, None] - train).min() > 1


def test_copies_stay_together_across_data_sets(tmp_path):
    edits = [lambda image: image, lambda image: image[::2, ::2], lambda image: image[:, ::-1] // 2]
    roots = [
        write_dataset(
            tmp_path / str(index), {f"{seed}_{index}z": edit(make_photo(seed)) for seed in range(15)}
        )
        for index, edit in enumerate(edits)
    ]
    data = open_datasets(TrainOptions(data=roots))
    train, val = ({stem.split("_")[0] for stem in list_stems(part)} for part in (data.train, data.val))
    assert (len(train), len(val), len(data.train), len(data.val)) == (12, 3, 36, 9)


@pytest.mark.parametrize("max_exhaustive", [10_000, 100])
def test_groups_are_the_planted_chains_and_duplicates_the_planted_copies(max_exhaustive, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_EXHAUSTIVE_IMAGES", max_exhaustive)
    random = np.random.default_rng(0)
    # The similarity of consecutive links is cos(0.3), and that of a chain's ends is about 0.
    first, second = random.normal(0, 40, (2, 100, 1, 16, 16))
    angles = 0.3 * np.arange(6)[:, None, None]
    images = (np.cos(angles) * first + np.sin(angles) * second).reshape(-1, 16, 16)
    order = random.permutation(len(images))
    descriptors = similarity.compute_descriptors(images[order])
    group_ids = similarity.merge_similar_groups(descriptors, np.arange(len(images)))
    assert len(set(group_ids)) == len(set(zip(group_ids, order // 6, strict=True))) == 100
    queries = similarity.compute_descriptors(np.stack([images[order[7]] + 9, random.normal(0, 40, (16, 16))]))
    assert similarity.find_duplicates(queries, descriptors).tolist() == [7, -1]


def test_uniform_images_are_not_similar():
    descriptors = similarity.compute_descriptors(np.full((3, 16, 16), 255, np.uint8))
    assert similarity.merge_similar_groups(descriptors, np.arange(3)).tolist() == [0, 1, 2]


def test_cached_thumbnails_are_used_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("RCNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(thumbnails, "MIN_CACHED_IMAGES", 2)
    dataset = open_data(write_dataset(tmp_path / "set", {"a": make_photo(0), "b": make_photo(1)})).all
    expected = thumbnails.load_thumbnails(dataset)
    with monkeypatch.context() as patch:
        patch.setattr(thumbnails, "read_reduced_grey_image", None)
        np.testing.assert_array_equal(thumbnails.load_thumbnails(dataset), expected)
    shutil.copy(dataset.get_path(0), dataset.get_path(1))
    np.testing.assert_array_equal(thumbnails.load_thumbnails(dataset), expected[[0, 0]])


def test_duplicates_across_declared_splits_are_reported(tmp_path, capsys):
    write_dataset(tmp_path / "train", {"a": make_photo(0), "b": make_photo(1)})
    write_dataset(tmp_path / "val", {"c": make_photo(2), "d": make_photo(1)[::2, ::2]})
    write_dataset(tmp_path / "test", {"e": make_photo(2), "f": make_photo(3)})
    expected = [
        f"{tmp_path}/val/images/d.jpg (val) and {tmp_path}/train/images/b.jpg (train)",
        f"{tmp_path}/test/images/e.jpg (test) and {tmp_path}/val/images/c.jpg (val)",
    ]
    assert get_problems(tmp_path) == {"duplicate": expected}
    assert len(open_datasets(TrainOptions(data=[tmp_path])).val) == 2
    assert expected[0] in capsys.readouterr().err


def test_a_resumed_run_keeps_its_split(tmp_path):
    photos = {make_opaque_name(index): make_photo(index // 2) for index in range(20)}
    options = TrainOptions(data=[write_dataset(tmp_path, photos)])
    data = open_datasets(options)
    by_name = list_stems(split_train_val(open_data(tmp_path).all, by_content=False)[1])
    assert list_stems(reopen_datasets(options, None).val) == by_name != list_stems(data.val)
    write_dataset(tmp_path, {stem: make_photo(index) for index, stem in enumerate(photos)})
    assert list_stems(reopen_datasets(options, data.roles).val) == list_stems(data.val)
    assert list_stems(open_datasets(options).val) != list_stems(data.val)
    with pytest.raises(DataError, match="had 19 images to split, now 20"):
        reopen_datasets(options, data.roles[1:])


def test_a_class_without_a_usable_training_box_is_reported_and_not_learnt(tmp_path, capsys):
    header = "filename,class,xmin,ymin,xmax,ymax,iscrowd,split\n"
    rows = ["a.jpg,cat,1,1,9,9,0,train", "a.jpg,dog,1,1,9,9,1,train", "b.jpg,eel,1,1,9,9,0,val"]
    writers.write_images(tmp_path, "ab")
    writers.write_text(tmp_path / "labels.csv", header + "\n".join([*rows, "b.jpg,cat,1,1,9,9,0,val"]))
    expected = ["dog (only crowds)", "eel (only in other splits)"]
    assert get_problems(tmp_path) == {"only_crowds": ["dog"], "untrainable_class": expected}
    assert "No problems" not in format_summary(inspect_data([tmp_path]).summary)
    assert open_datasets(TrainOptions(data=[tmp_path])).train.class_names == ("cat",)
    assert ", ".join(expected) in capsys.readouterr().err

    writers.write_text(tmp_path / "labels.csv", header + "\n".join(rows))
    assert "no_validation_boxes" in get_problems(tmp_path)
    with pytest.raises(DataError, match="no object of a class that has training boxes"):
        open_datasets(TrainOptions(data=[tmp_path]))


def test_a_declared_class_without_boxes_is_left_out_and_the_others_keep_their_ids(tmp_path, capsys):
    scene = {f"{index}z": [(writers.NAMES[1], 1, 1, 9, 9)] for index in range(5)}
    writers.write_coco(tmp_path, scene)
    train = open_datasets(TrainOptions(data=[tmp_path])).train
    assert (train.class_names, train.class_ids) == ((writers.NAMES[1],), (2,))
    assert "leaves out 1 class with no boxes" in capsys.readouterr().err


def test_several_data_sets_are_counted_as_one(tmp_path):
    cats = write_dataset(tmp_path / "a", {f"{seed}z": make_photo(seed) for seed in range(4)})
    photos = {f"{seed}z": make_photo(seed) for seed in range(4, 10)}
    dogs = write_dataset(tmp_path / "b", photos, lambda _: [("dog", 1, 1, 9, 9)])
    summary, split_sizes = inspect_data([cats, dogs])
    assert (summary["classes"], summary["problems"], split_sizes) == ({"cat": 4, "dog": 6}, [], (8, 2))


def test_train_reports_a_class_that_is_only_in_the_test_split(tmp_path, capsys):
    for split, boxes in {"train": BOX, "val": BOX, "test": [("yak", 1, 1, 9, 9)]}.items():
        writers.write_csv(tmp_path / split, {split: boxes})
    open_datasets(TrainOptions(data=[tmp_path]))
    assert "yak (only in other splits)" in capsys.readouterr().err
