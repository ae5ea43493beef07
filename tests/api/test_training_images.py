import json
import shutil

import numpy as np
import onnx
import pytest

from rcnn_edge import evaluate_model, open_data
from rcnn_export.optimize.evaluation.samples import ImageSource
from rcnn_export.optimize.graph import Graph
from rcnn_runtime import RcnnError
from rcnn_runtime.graph import partition, transforms
from rcnn_runtime.models.metadata import Metadata
from rcnn_train.data.image_record import create_image_record
from tests.train.training.shapes import write_shapes


@pytest.fixture
def files(tmp_path, tiny_onnx):
    """A model whose record has the first 14 of 20 images, the data set's directory, and the record."""
    graph = onnx.load(tiny_onnx)
    metadata = transforms.get_metadata(graph)
    root = write_shapes(tmp_path / "data", 20, classes={metadata.config.class_names[0]: 1})
    record = create_image_record(open_data(root).all.paths[:14])
    transforms.write_signature(graph, metadata.model_copy(update={"training_images": record}))
    onnx.save(graph, tmp_path / "model.onnx")
    return tmp_path / "model.onnx", root, record


def test_evaluation_leaves_out_training_images_even_if_they_have_moved(files, tmp_path, capsys):
    model, root, _ = files
    moved = shutil.move(root, tmp_path / "moved")
    result = evaluate_model(model, moved, backend="onnxruntime")
    assert (result.images, result.excluded_images) == (6, 14)
    assert "Left out 14 of the 20 images" in capsys.readouterr().err
    result = evaluate_model(model, moved, backend="onnxruntime", include_trained=True)
    assert (result.images, result.excluded_images) == (20, 0)
    assert "trained on 14 of the 20 images, so the AP is too high" in capsys.readouterr().err


def test_several_data_sets_are_scored_as_one_and_training_images_alone_are_an_error(files, tmp_path):
    model, root, _ = files
    classes = {open_data(root).all.class_names[0]: 1}
    new = write_shapes(tmp_path / "new", 3, seed=1, classes=classes)
    assert evaluate_model(model, [root, new], backend="onnxruntime").images == 9
    with pytest.raises(RcnnError, match=r"trained on 3 of the 3 images.*include trained"):
        evaluate_model(model, write_shapes(tmp_path / "old", 3, classes=classes), backend="onnxruntime")
    with pytest.raises(RcnnError, match="one or more paths"):
        evaluate_model(model, [])


@pytest.mark.parametrize("has_labels", [True, False])
def test_optimization_validates_only_on_other_images(files, has_labels):
    _, root, record = files
    dataset = open_data(root).all
    if not has_labels:
        (root / "labels.json").unlink()
    source = ImageSource(root)
    source.exclude_training_images(record)
    actual = {image.tobytes() for image in source.read_images(48).validation}
    assert actual <= {dataset.read_image(index).tobytes() for index in range(14, 20)}
    assert len(actual) == (6 if has_labels else 5)  # An unlabelled sequence has an unused gap.
    with pytest.raises(RcnnError, match=r"has [12] to validate on.*include trained"):
        ImageSource(root).exclude_training_images(create_image_record(dataset.paths[:18]))


def test_the_record_survives_graph_edits_and_is_validated(files, tiny_onnx):
    model, _, record = files
    graph = partition.join_graphs(list(partition.split_graph(onnx.load(model)).values()), model)
    metadata = transforms.get_metadata(Graph.from_model(graph).to_model())
    assert metadata.training_images == record and len(record) == 4 * np.ceil(14 * 5 / 3)
    assert "training_images" not in transforms.get_metadata(onnx.load(tiny_onnx)).model_dump_json()
    for damaged in (record[4:], "?"):
        with pytest.raises(RcnnError, match="training_images"):
            Metadata.from_json(json.dumps(metadata.model_dump() | {"training_images": damaged}), model)
