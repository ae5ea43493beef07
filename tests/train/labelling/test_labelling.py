"""`rcnn label` from end to end, with a real but tiny and untrained DETR as the teacher."""

import json

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from rcnn_cli.main import app
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.pictures import read_image
from rcnn_runtime.streams import read_video
from rcnn_train.data import open_data
from rcnn_train.labelling import label_footage
from rcnn_train.labelling.teacher import Teacher
from tests.train.data.writers import write_image, write_text


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Every query predicts `cat`, in a box around the image's centre that is half as wide and high."""
    directory = tmp_path_factory.mktemp("teacher")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = {
        f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in TRANSFORMER_SIZES.items()
    }
    names = {0: "N/A", 1: "dog", 2: "cat"}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=1, id2label=names, **sizes
    )
    model = transformers.DetrForObjectDetection(config)
    with torch.no_grad():
        for layer, bias in (
            (model.class_labels_classifier, [0, 0, 4, 0]),
            (model.bbox_predictor.layers[-1], [0] * 4),
        ):
            layer.weight.zero_()
            layer.bias.copy_(torch.tensor(bias))
    model.save_pretrained(directory)
    transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64}).save_pretrained(directory)
    return str(directory)


TRANSFORMER_SIZES = {"layers": 1, "ffn_dim": 16, "attention_heads": 2}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    import av

    path = tmp_path_factory.mktemp("clip") / "front door.mkv"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=48)
        for index in range(20):
            frame = np.full((48, 64, 3), (10 * index, 0, 200), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())
    return path


def run_label(*arguments):
    return CliRunner().invoke(app, ["label", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_range_of_frames_becomes_a_model_labelled_set(teacher, clip, tmp_path):
    output = run_label(
        clip, "--out", tmp_path / "set", "--teacher", teacher, "--start", 5, "--stop", 17, "--step", 4
    )
    assert "3 model-labelled images" in output
    data = open_data(tmp_path / "set")
    assert (data.teacher, data.all.class_names, data.all.class_ids) == (teacher, ("dog", "cat"), (1, 2))
    assert data.all.boxes.tolist() == [[16, 12, 48, 36]] * 3 and data.all.labels.tolist() == [1] * 3
    assert data.all.video_ids.tolist() == [0] * 3 and not data.problems.locations
    frames = [frame for frame, _ in read_video(clip)]
    for sample, index in zip(data.all, (5, 9, 13), strict=True):
        assert sample.path.name == f"front_door_frame_{index:06d}.jpg"
        assert np.abs(read_image(sample.path).astype(int) - frames[index]).max() <= 3


def test_diverse_frames_and_only_some_classes(teacher, clip, tmp_path):
    run_label(clip, "--out", tmp_path, "--teacher", teacher, "--count", 2, "--only", "Dog")
    document = json.loads((tmp_path / "annotations.json").read_text())
    assert [image["frame_id"] for image in document["images"]] == [0, 19]
    assert (document["categories"], document["annotations"]) == ([{"id": 1, "name": "dog"}], [])


def test_directories_with_equal_file_names_and_a_broken_file(teacher, tmp_path, capsys):
    for seed, name in enumerate(["a/x/1.jpg", "b/x/1.jpg"]):
        write_image(tmp_path / "in" / name, seed=seed)
    write_text(tmp_path / "in/broken.jpg", "no")
    label_footage([tmp_path / "in"], tmp_path / "set", teacher=teacher, score=0.5, step=1)
    copies = [sample.path.read_bytes() for sample in open_data(tmp_path / "set").all]
    assert copies == [(tmp_path / f"in/{directory}/x/1.jpg").read_bytes() for directory in "ab"]
    assert "broken.jpg" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--only", "cow"], "no class cow; it has dog, cat"),
        (["--start", 20], "no readable frame"),
        (["--start", 5, "--stop", 5], "must come after"),
        (["--device", "abacus"], "device 'abacus'"),
        (["rtsp://me:secret@camera/1"], "^rcnn label takes files[^@]*$"),
    ],
)
def test_invalid_options_leave_no_output(arguments, cause, teacher, clip, tmp_path):
    with pytest.raises(RcnnError, match=cause):
        run_label(clip, "--out", tmp_path / "set", "--teacher", teacher, *arguments)
    assert not list(tmp_path.iterdir())


def test_a_directory_with_files_is_not_overwritten(teacher, clip, tmp_path):
    existing_file = write_text(tmp_path / "annotations.json", "mine")
    with pytest.raises(RcnnError, match="never overwritten"):
        run_label(clip, "--out", tmp_path, "--teacher", teacher)
    assert existing_file.read_text() == "mine"


def test_the_current_directory_is_not_replaced(teacher, clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RcnnError, match="current directory"):
        run_label(clip, "--out", ".", "--teacher", teacher)


def test_a_teacher_that_cannot_be_loaded(tmp_path):
    with pytest.raises(RcnnError, match="cannot load the teacher"):
        Teacher(str(tmp_path), score=0.5)
    with pytest.raises(RcnnError, match="repo or directory"):
        Teacher(__file__, score=0.5)
