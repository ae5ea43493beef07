"""Measures the search for near-duplicates: its errors on real images, and its cost on a large data set.

python -m benchmarks.duplicates DATA_DIRECTORY [--images 100000]

The thresholds were chosen on coco128_yolo and the first 200 frames of vtest.avi, which are not measured here.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import cv2
import numpy as np

from rcnn_runtime.streams import read_video
from rcnn_train.data import Dataset, open_data, split_train_val
from rcnn_train.data.image_record import create_image_record
from rcnn_train.data.similarity import compute_descriptors, find_duplicates, merge_similar_groups
from rcnn_train.data.thumbnails import load_thumbnails

EDITS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "half size": lambda image: cv2.resize(image, None, fx=0.5, fy=0.5),
    "mirrored": lambda image: image[:, ::-1],
    "brighter": lambda image: cv2.convertScaleAbs(image, alpha=1.1, beta=10),
    "3% cropped": lambda image: image[:, image.shape[1] * 3 // 100 :],
    "10% cropped": lambda image: image[:, image.shape[1] // 10 :],
}
FIRST_UNTUNED_FRAME = 200


def write_images(
    template: Dataset, images: list[np.ndarray], directory: Path, name: str = "{0:x}z"
) -> Dataset:
    """Write `images` with `template`'s first labels. `name` formats a random number and the index."""
    numbers = np.random.default_rng(0).integers(2**62, size=len(images))
    paths = [directory / f"{name.format(number, index)}.jpg" for index, number in enumerate(numbers)]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 60])
    return replace(template.select_images([0] * len(paths)), paths=np.array(list(map(os.fsencode, paths))))


def measure_photos(dataset: Dataset, directory: Path) -> None:
    """Print the images of `dataset` that are grouped, and the number of edited copies that are found."""
    descriptors, count = compute_descriptors(load_thumbnails(dataset)), len(dataset)
    group_ids = merge_similar_groups(descriptors, np.arange(count))
    for group_id in np.flatnonzero(np.bincount(group_ids) > 1):
        print(
            "  grouped:", *(dataset.get_path(index).name for index in np.flatnonzero(group_ids == group_id))
        )
    images = [cv2.imread(str(sample.path)) for sample in dataset]
    for name, edit in EDITS.items():
        copies = compute_descriptors(
            load_thumbnails(write_images(dataset, list(map(edit, images)), directory))
        )
        ids = merge_similar_groups(np.concatenate([descriptors, copies]), np.arange(2 * count))
        reported_count = (find_duplicates(copies, descriptors) >= 0).sum()
        print(
            f"  {name}: {(ids[:count] == ids[count:]).sum()} grouped and {reported_count} reported of {count}"
        )


def measure_video(template: Dataset, path: Path, directory: Path) -> None:
    """Print the distance from validation to training frames, with and without an index in the names."""
    frames = [frame for frame, _ in islice(read_video(path), FIRST_UNTUNED_FRAME, None)]
    for name, step in product(("{0:x}z", "{0:x}-{1}_rgb"), (1, 3, 10)):
        dataset = write_images(template, frames[::step], directory, name)
        train, val = (np.flatnonzero(np.isin(dataset.paths, part.paths)) for part in split_train_val(dataset))
        distances = step * abs(val[:, None] - train).min(axis=1)
        print(
            f"  {name}, step {step}: {len(train)} train, {len(val)} val, "
            f"{(distances == step).sum()} adjacent; median distance {np.median(distances):.0f} frames"
        )


def measure_cost(photos: Dataset, count: int) -> None:
    """Print the CPU time for `count` images. The files repeat `photos`; the search has distinct mosaics."""
    dataset, random = photos.select_images(np.arange(count) % len(photos)), np.random.default_rng(0)
    start = time.process_time()

    def print_time(step: str) -> None:
        nonlocal start
        print(f"  {step}: {time.process_time() - start:.1f} s", flush=True)
        start = time.process_time()

    for step in ("thumbnails", "cached thumbnails"):
        thumbnails = load_thumbnails(dataset)
        print_time(step)
    create_image_record(dataset.paths)
    print_time("record")
    tiles = thumbnails[random.integers(len(photos), size=(count, 4, 4)), ::4, ::4].astype(np.float32)
    tiles -= tiles.mean(axis=(3, 4), keepdims=True)
    mosaics, copy_count = tiles.transpose(0, 1, 3, 2, 4).reshape(count, 16, 16), count // 100
    mosaics[-copy_count:] = mosaics[:copy_count] + random.normal(0, 15, (copy_count, 16, 16))
    ids = merge_similar_groups(compute_descriptors(mosaics), np.arange(count))
    print_time("search")
    found_count = (ids[:copy_count] == ids[-copy_count:]).sum()
    print(
        f"  {found_count} of {copy_count} copies grouped; {count - len(set(ids)) - found_count} other merges"
    )


def main() -> None:
    """Run all measurements."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory of bccd, tiny_coco and video/vtest.avi.")
    parser.add_argument("--images", type=int, default=100_000, help="The size of the cost measurement.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RCNN_CACHE"] = directory
        for name in ("bccd", "tiny_coco"):
            print(name)
            dataset = open_data(options.data / name, warn=False).all
            measure_photos(dataset, Path(directory))
        print("vtest.avi")
        measure_video(
            dataset.select_images(dataset.box_counts > 0), options.data / "video/vtest.avi", Path(directory)
        )
        if options.images:
            print(f"{options.images:,} images")
            measure_cost(dataset, options.images)


if __name__ == "__main__":
    main()
