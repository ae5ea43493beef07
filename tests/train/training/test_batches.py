"""Training batches, and the config that is derived from a data set."""

import itertools
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from rcnn_runtime.errors import ModelError
from rcnn_runtime.models.config import Size
from rcnn_train.data import open_data
from rcnn_train.training import batches
from rcnn_train.training.auto_config import derive_config, warn_of_small_objects
from rcnn_train.training.batches import BatchSource
from rcnn_train.training.prefetch import prefetch_map
from rcnn_train.training.presets import PRESETS, Recipe, select_default_preset
from tests.train.training.shapes import SMALL_INPUT, shapes, write_shapes

SMALL = PRESETS["small"]


def make_batch_source(dataset, recipe=SMALL.recipe, **options):
    return BatchSource(dataset, derive_config(SMALL, dataset, SMALL_INPUT), recipe, seed=0, **options)


def measure_square_boxes(source, steps):
    """The box around each example's red pixels, and its label's."""
    for step in range(steps):
        batch = source[step]
        for frame, ground_truth in zip(batch.frames.int(), batch.ground_truths, strict=True):
            for box in ground_truth.boxes[ground_truth.labels == 1]:
                redness = frame[..., 2] - frame[..., 1]
                y, x = (redness > redness.max() // 2).nonzero().T
                yield [x.min(), y.min(), x.max() + 1, y.max() + 1], box.tolist()


def test_augmentation_keeps_boxes_on_their_objects(tmp_path):
    dataset = shapes(tmp_path / "data", 8, size=(320, 240), sides=(50, 100))
    errors = np.array([np.subtract(*pair) for pair in measure_square_boxes(make_batch_source(dataset), 40)])
    assert len(errors) > 80 and np.abs(errors).max() < 1.3
    assert np.abs(errors.mean()) < 0.1  # Half a pixel off would show here.


def test_a_photo_is_trained_on_upright(tmp_path):
    root = write_shapes(tmp_path / "data", 3)
    for path in root.glob("*.png"):
        exif = Image.Exif()
        exif[274] = 6
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    pairs = list(measure_square_boxes(make_batch_source(open_data(root).all), 4))
    assert len(pairs) > 8 and np.abs([np.subtract(*pair) for pair in pairs]).max() < 1.3


def test_without_flips_left_stays_left(tmp_path):
    dataset = shapes(tmp_path / "data", 1)  # Its square is left of its disc.

    def collect_orientations(flip):
        source = make_batch_source(dataset, Recipe(flip=flip))
        pairs = [
            ground_truth.boxes
            for step in range(8)
            for ground_truth in source[step].ground_truths
            if len(ground_truth.boxes) == 2
        ]
        return {bool(square[0] > disc[0]) for square, disc in pairs}

    assert collect_orientations(True) == {True, False} and collect_orientations(False) == {False}


def test_crowds_are_ignored_regions(tmp_path):
    dataset = shapes(tmp_path / "data", 1, change=lambda labels: labels["annotations"][0].update(iscrowd=1))
    ground_truths = make_batch_source(dataset)[0].ground_truths
    assert all(1 not in ground_truth.labels for ground_truth in ground_truths) and any(
        len(ground_truth.ignored) for ground_truth in ground_truths
    )


def test_an_epoch_distributes_every_image_among_the_processes(tmp_path):
    dataset = shapes(tmp_path / "data", 24)
    ranks = [make_batch_source(dataset, rank=rank, process_count=2) for rank in range(2)]
    epochs = [
        np.concatenate([r.get_image_indices(3 * epoch + s) for r in ranks for s in range(3)])
        for epoch in range(2)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)) and list(epochs[0]) != list(epochs[1])


def test_loader_threads_give_the_same_batches(tmp_path):
    dataset = shapes(tmp_path / "data", 8)
    loader, direct = make_batch_source(dataset).iterate_from(3, workers=2), make_batch_source(dataset)
    for step in (3, 4, 5):
        batch, expected = next(loader), direct[step]
        assert torch.equal(batch.frames, expected.frames)
        assert torch.equal(batch.ground_truths[0].boxes, expected.ground_truths[0].boxes)


def test_a_loader_thread_raises_in_order_and_ends_with_the_loader():
    def count_threads():
        return sum(thread.name.startswith("rcnn-loader") for thread in threading.enumerate())

    thread_count, results = count_threads(), prefetch_map(lambda item: 6 // item, itertools.count(2, -1), 2)
    assert [next(results), next(results)] == [3, 6] and count_threads() > thread_count
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert count_threads() == thread_count
    assert list(prefetch_map(abs, range(-9, 0), 2)) == list(range(9, 0, -1))


def test_memory_does_not_grow_with_the_images(tmp_path, monkeypatch):
    dataset = shapes(tmp_path / "data", 4)

    def measure_retained_bytes(copies, cache_bytes):
        monkeypatch.setattr(batches, "CACHE_BYTES", cache_bytes)
        source = make_batch_source(dataset.select_images(np.tile(np.arange(4), copies)))
        tracemalloc.start()
        for step in range(source.steps_per_epoch):
            source[step]
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return retained_bytes

    assert measure_retained_bytes(20, cache_bytes=1 << 30) > 2.5e6  # The measurement does see the images.
    assert measure_retained_bytes(20, cache_bytes=1 << 20) < 1.5e6
    assert measure_retained_bytes(80, cache_bytes=1 << 20) < 1.5e6


def test_the_input_size_and_fpn_levels_depend_on_the_size_of_the_objects(tmp_path):
    dataset = shapes(tmp_path / "data", 12)

    def derive_scaled(picture_scale, box_scale):
        return derive_config(
            SMALL, replace(dataset, sizes=dataset.sizes * picture_scale, boxes=dataset.boxes * box_scale), {}
        )

    tiny, large = derive_scaled(10, 1), derive_scaled(10, 25)
    assert (tiny.min_size, tiny.trunk_strides) == (512, (8, 16))
    assert (large.min_size, large.trunk_strides) == (256, (16, 32))
    for config, box_scale in ((tiny, 1), (large, 25)):
        scale = config.compute_sizes(Size(1280, 960)).resized.height / 960 * box_scale
        assert np.min(config.anchor_sizes) == pytest.approx(22 * scale, rel=0.15)
        assert np.max(config.anchor_sizes) == pytest.approx(44 * scale, rel=0.15)


@pytest.mark.parametrize(("side", "min_size", "warned"), [(33, 1440, False), (12, 1536, True)])
def test_the_input_grows_for_tiny_objects_in_huge_images(side, min_size, warned, tmp_path, logged):
    dataset = shapes(tmp_path / "data", 3, sides=(side, side + 1))
    dataset = replace(dataset, sizes=dataset.sizes * 0 + (6000, 4000))
    config = derive_config(SMALL, dataset, {})
    warn_of_small_objects(config, dataset)
    assert config.min_size == min_size and any("min_size" in line for line in logged) == warned


def test_anchors_take_the_objects_shape_and_limits_their_number(tmp_path):
    def add_many_poles(labels):
        labels["annotations"] = [
            {"id": n, "image_id": 0, "category_id": 0, "bbox": [n % 100, n // 100, 8, 32]} for n in range(300)
        ]

    config = derive_config(SMALL, shapes(tmp_path / "data", 1, change=add_many_poles), {})
    assert config.aspect_ratios == ((4, 4, 4),)
    assert config.box_detections_per_img >= 300 and config.rpn_post_nms_top_n_test >= 600


def test_overrides_are_kept_and_the_other_fields_adapt(tmp_path):
    dataset = shapes(tmp_path / "data", 6)
    config = derive_config(SMALL, dataset, {"min_size": 192, "trunk_strides": [4, 8, 16, 32]})
    assert config.min_size == 192 and len(config.anchor_sizes) == 4
    assert 44 <= config.anchor_sizes[0][0] < 88
    for wrong in ({"min_size": "big"}, {"trunk_strides": []}, {"anchor_sizes": [1, 2, 3, 4, 5]}):
        with pytest.raises(ModelError, match=next(iter(wrong))):
            derive_config(SMALL, dataset, wrong)


def test_the_default_preset_depends_on_the_gpu_memory():
    assert [select_default_preset(gigabytes << 30) for gigabytes in (0, 8, 24)] == [
        "small",
        "medium",
        "large",
    ]
