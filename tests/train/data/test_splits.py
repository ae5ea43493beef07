import numpy as np
import pytest
from PIL import Image

from rcnn_train.data import DataError, merge, open_data, split_train_val
from rcnn_train.data.problems import Problem
from tests.train.data import writers
from tests.train.data.writers import to_scene

BOX = [("cat", 1, 1, 9, 9)]


def list_stems(dataset):
    return list(to_scene(dataset))


def make_dataset(root, names, boxes=lambda _: BOX):
    writers.write_csv(root, {name: boxes(name) for name in names})
    return open_data(root)


def test_the_seeded_split_holds_out_a_fifth_and_is_reproducible(tmp_path):
    data = make_dataset(tmp_path, [f"IMG_{i}" for i in range(30)])
    train, val = map(list_stems, data.train_val())
    assert (len(train), len(val), len({*train, *val})) == (24, 6, 30)
    assert val == list_stems(data.split("val")) != list_stems(data.train_val(seed=1)[1])
    assert len(data.split()) == 30


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("video_count", [2, 6])
@pytest.mark.parametrize("name_template", ["v{}_frame_{:04d}", "v{}_mp4-{}_jpg.rf.0a1b"])
def test_frames_named_as_video_stay_in_one_split(name_template, video_count, seed, tmp_path):
    data = make_dataset(
        tmp_path, [name_template.format(video, i) for video in range(video_count) for i in range(8)]
    )
    train, val = ({stem[:2] for stem in list_stems(part)} for part in data.train_val(seed))
    assert train and val and not train & val


def test_frames_that_only_look_like_video_stay_in_one_split(tmp_path):
    make_dataset(tmp_path, [f"{clip}{i}" for clip in "abcde" for i in range(10)])
    for path in (tmp_path / "images").iterdir():
        scene = np.random.default_rng(ord(path.stem[0])).integers(0, 256, (4, 8, 3), np.uint8)
        frame = scene.repeat(10, 0).repeat(10, 1)
        frame[10:20, 5 * int(path.stem[1]) :][:, :8] = 0
        Image.fromarray(frame).save(path)
    val = list_stems(open_data(tmp_path).train_val()[1])
    assert len(val) == 10 and len({stem[0] for stem in val}) == 1


def test_video_ids_stay_distinct_after_merging(tmp_path):
    scene = dict.fromkeys("abcdef", BOX)
    document = writers.make_coco_document(scene)
    for image in document["images"]:
        image["video_id"] = image["id"] % 2
    merged = merge([open_data(writers.write_coco(tmp_path / name, scene, document)).all for name in "xy"])
    train, val = split_train_val(merged, by_content=False)  # The two directories have equal images.
    assert len(val) == 3 and not set(train.video_ids) & set(val.video_ids)


def list_frame_numbers(data):
    return [sorted({int(stem.split("_")[1]) for stem in list_stems(part)}) for part in data.train_val()]


@pytest.mark.parametrize(("step", "last"), [(1, 13), (20, 280), (30, 450)])
def test_the_end_of_a_single_video_is_held_out_and_no_near_duplicate_is_trained_on(
    step, last, tmp_path, capsys
):
    numbers = list(range(0, 20 * step, step))
    train, val = list_frame_numbers(make_dataset(tmp_path, [f"frame_{i}" for i in numbers]))
    assert (train, val) == ([i for i in numbers if i <= last], numbers[16:])
    assert "No whole video" in capsys.readouterr().err


@pytest.mark.parametrize("end", [[], [("dog", 1, 1, 9, 9)]])
def test_an_end_with_no_objects_or_all_of_a_class_is_not_held_out(end, tmp_path):
    data = make_dataset(
        tmp_path, [f"frame_{i}" for i in range(10)], lambda name: end if name[-1] in "89" else BOX
    )
    assert list_frame_numbers(data) == [[0, 1, 2, 3, 4, 9], [6, 7]]


def test_a_segment_of_a_long_video_completes_a_small_validation_split(tmp_path):
    data = make_dataset(tmp_path, ["photo", *(f"frame_{i}" for i in range(19))])
    assert list_stems(data.train_val()[1]) == ["photo", *(f"frame_{i}" for i in range(15, 19))]


def test_a_small_validation_split_gives_a_warning(tmp_path, capsys):
    names = ["a0", "a1", *(f"unique{i}" for i in range(18))]
    data = make_dataset(
        tmp_path, [f"{name}x" for name in names], lambda name: [(name.replace("a1", "a0"), 1, 1, 9, 9)]
    )
    assert list_stems(data.train_val()[1]) in (["a0x"], ["a1x"])
    assert "Only 1 of 20" in capsys.readouterr().err


def test_copies_of_a_frame_stay_in_one_split(tmp_path):
    data = make_dataset(tmp_path, [f"frame_{i}_jpg.rf.{copy}" for i in range(7) for copy in "abc"])
    assert list_frame_numbers(data) == [[0, 1, 2, 3, 4, 5], [6]]


def test_images_that_training_would_skip_are_reported(tmp_path):
    for vehicle in ("train", "bus"):
        writers.write_labelme(tmp_path / vehicle, {"a": BOX})
    assert list(open_data(tmp_path).problems.locations[Problem.UNSPLIT]) == [str(tmp_path / "bus/a.jpg")]


def test_roboflows_augmented_copies_stay_together(tmp_path):
    data = make_dataset(tmp_path, [f"p{i}_jpg.rf.{copy}" for i in range(10) for copy in "abc"])
    train, val = ({stem[:2] for stem in list_stems(part)} for part in data.train_val())
    assert len(val) == 2 and not train & val


@pytest.mark.parametrize("seed", range(4))
def test_every_class_is_trained_on(seed, tmp_path):
    names = [f"{kind}_{i}" for kind in ("cat", "dog", "eel", "fox", "gnu") for i in range(5)]
    train, val = make_dataset(tmp_path, names, lambda name: [(name[:3], 1, 1, 9, 9)]).train_val(seed)
    assert train.class_counts.tolist() == [4] * 5 and val.class_counts.tolist() == [1] * 5


def test_validation_has_objects_when_most_images_have_none(tmp_path):
    data = make_dataset(tmp_path, [f"p{i}" for i in range(20)], lambda name: BOX * (name in ("p3", "p7")))
    assert all(len(part.boxes) == 1 for seed in range(8) for part in data.train_val(seed))


def test_the_test_split_is_in_neither_train_nor_val(tmp_path):
    writers.write_csv(tmp_path / "train", dict.fromkeys("abcde", BOX))
    writers.write_csv(tmp_path / "test", {"t": BOX})
    data = open_data(tmp_path)
    assert sorted(stem for part in data.train_val() for stem in list_stems(part)) == list("abcde")
    assert list_stems(data.split()) == ["t"]
    with pytest.raises(DataError, match="has train, test, all"):
        data.split("holdout")


def test_a_directory_above_the_data_names_no_split(tmp_path):
    assert list(make_dataset(tmp_path / "test" / "val", "ab").split_indices) == ["unsplit"]


def test_an_image_in_two_splits_is_reported_and_counted_once(tmp_path):
    writers.write_yolo(tmp_path)
    writers.write_text(tmp_path / "data.yaml", "train: train/images\nval: train/images\nnames: [a, b]")
    data = open_data(tmp_path)
    assert (len(data.all), len(data.all.boxes), data.problems.get_count(Problem.LEAK)) == (3, 3, 3)
