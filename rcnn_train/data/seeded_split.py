"""A seeded split into training and validation images that keeps near-duplicates together."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from rcnn_runtime.log import log
from rcnn_runtime.system.formatting import format_count
from rcnn_train.data.dataset import Dataset
from rcnn_train.data.problems import DataError
from rcnn_train.data.similarity import (
    compute_descriptors,
    find_nearest,
    merge_similar_groups,
    order_by_similarity,
)
from rcnn_train.data.thumbnails import load_thumbnails

MIN_SEQUENCE_LENGTH = 8
"""A numbered sequence shorter than this stays together without a comparison of its images."""
NEAR_DUPLICATE_FRAMES = 30
"""Frames whose numbers differ by less than this, about a second, are treated as near-duplicates."""
MAX_NEAREST_STEP_RATIO, MAX_SHUFFLED_STEP_RATIO = 2, 0.9
"""An order from names is used if the distance between its consecutive frames is at most these multiples of
that between nearest frames and of that between shuffled frames."""

_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp))?\.rf\.[0-9a-z]+$", re.IGNORECASE)
_VIDEO_WORD = re.compile(r"(?<![a-z])(frame|mp4|mov|avi|mkv|webm)[\W_]*$", re.IGNORECASE)


class _Video(NamedTuple):
    """The images of one scene, in order."""

    frames: list[list[int]]
    """The image indices of each frame: one, or those of its augmented copies."""
    numbers: list[int]
    """Each frame's number in its name. All are 0 if the order does not come from the names."""
    copy_distance: float = 0
    """Two images whose descriptors are nearer than this are copies of one frame."""


def split_train_val(
    dataset: Dataset, seed: int = 0, val_fraction: float = 0.2, *, by_content: bool = True
) -> tuple[Dataset, Dataset]:
    """Split `dataset` into training images and about `val_fraction` validation images.

    Copies and the frames of one video stay together, and every class keeps a training box. If too few whole
    videos can be held out, a segment of each is, and the frames adjacent to it are in neither result.
    With `by_content` false, only file names group the images, as in runs that the first release began.
    """
    if len(dataset) < 2:
        raise DataError(
            "one image cannot be split for training and validation; add more, or use the val option"
        )
    groups, descriptors = _group_by_name(dataset), None
    if by_content:
        descriptors = compute_descriptors(load_thumbnails(dataset))
        groups = _merge_by_content(groups, descriptors)
    # A class cannot be learnt from crowds, so they do not count as its training boxes.
    usable = dataset.select_boxes(~dataset.crowd) if by_content else dataset
    train_indices, val_indices = _split_groups(usable, groups, descriptors, seed, val_fraction)
    return dataset.select_images(train_indices), dataset.select_images(val_indices)


def _split_groups(
    dataset: Dataset, groups: list[list[int]], descriptors: np.ndarray | None, seed: int, val_fraction: float
) -> tuple[np.ndarray, list[int]]:
    """Return the sorted indices of the training images and of the validation images."""
    target_count = max(round(len(dataset) * val_fraction), 1)
    train_counts = dataset.class_counts
    shuffled = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    shortest_first = sorted(shuffled, key=len)
    held_out: set[int] = set()
    # First a group with boxes to measure AP on, then groups up to the target, then if necessary a long video.
    for candidates, min_count, max_count, needs_boxes in (
        (shuffled, 1, 1.25 * target_count, True),
        (shortest_first, 1, len(dataset) / 2, True),
        (shuffled, target_count, 1.25 * target_count, False),
        (shortest_first, target_count / 2, len(dataset) / 2, False),
    ):
        for group in candidates:
            if len(held_out) >= min_count or not (held_out or needs_boxes):
                break
            is_eligible = group[0] not in held_out and len(held_out) + len(group) <= max_count
            if is_eligible and _try_hold_out(dataset, group, train_counts, needs_boxes):
                held_out.update(group)
    val_indices = list(held_out)
    gap_indices: list[int] = []
    if not val_indices or (descriptors is not None and len(val_indices) < target_count / 2):
        for group in groups:
            if group[0] not in held_out and (not held_out or len(group) > len(dataset) / 2):
                video = _order_frames(dataset, group, descriptors)
                segment, gap = _hold_out_segment(dataset, video, descriptors, val_fraction, train_counts)
                val_indices += segment
                gap_indices += gap
    if segment_count := len(val_indices) - len(held_out):
        log.warning(
            "No whole video or sequence can be held out, so validation takes a segment of each: "
            f"{format_count(segment_count, 'image')}, with {len(gap_indices)} adjacent ones unused. "
            "Expect a lower AP on other scenes."
        )
    elif 0 < len(val_indices) < target_count / 2:
        log.warning(
            f"Only {len(val_indices)} of {len(dataset)} images can be held out without dividing a video or "
            "losing a class, so the validation AP is unreliable; the val option names other data."
        )
    val_indices = val_indices or [group[-1] for group in shortest_first[-target_count:]]
    return np.setdiff1d(np.arange(len(dataset)), val_indices + gap_indices), sorted(val_indices)


def _try_hold_out(dataset: Dataset, indices: list[int], train_counts: np.ndarray, needs_boxes: bool) -> bool:
    """Subtract these images' boxes from the (K,) `train_counts`, unless a class would have none left."""
    offsets = dataset.box_offsets
    labels = np.concatenate([dataset.labels[offsets[index] : offsets[index + 1]] for index in indices])
    classes, counts = np.unique(labels, return_counts=True)
    if (train_counts[classes] <= counts).any() or (needs_boxes and not len(labels)):
        return False
    train_counts[classes] -= counts
    return True


def _order_frames(dataset: Dataset, group: list[int], descriptors: np.ndarray | None) -> _Video:
    """Order the images of `group` by their names or, if their content contradicts that, by similarity."""
    copies = defaultdict(list)
    for index in group:
        copies[_parse_frame_name(dataset.get_path(index))].append(index)
    numbers, frames = [number for _, number, _ in copies], list(copies.values())
    if descriptors is None or len(frames) < MIN_SEQUENCE_LENGTH:
        return _Video(frames, numbers)
    frame_descriptors = descriptors[[frame[0] for frame in frames]]

    def measure_step(order: np.ndarray) -> float:
        return float(np.median(np.linalg.norm(np.diff(frame_descriptors[order], axis=0), axis=1)))

    name_orders = _list_name_orders([stem for *_, stem in copies])
    name_order = min(name_orders, key=measure_step)
    content_order, nearest_step = order_by_similarity(frame_descriptors)
    name_step = measure_step(name_order)
    step_limit = MAX_SHUFFLED_STEP_RATIO * measure_step(np.random.default_rng(0).permutation(len(frames)))
    if nearest_step > step_limit:  # All frames are equally different, so the content gives no order.
        order, copy_distance = name_orders[0], name_step / 2
    elif name_step <= min(step_limit, MAX_NEAREST_STEP_RATIO * nearest_step):
        order, copy_distance = name_order, name_step / 2
    else:  # The last segment is preferred, and it is the start of `content_order` that is contiguous.
        order, copy_distance = content_order[::-1], nearest_step
    is_one_sequence = order is name_orders[0] and len({prefix for prefix, *_ in copies}) == 1
    return _Video(
        [frames[index] for index in order], numbers if is_one_sequence else [0] * len(frames), copy_distance
    )


def _list_name_orders(stems: list[str]) -> list[np.ndarray]:
    """Return the (N,) order of `stems` as given, then those by each of their first and last three numbers."""
    fields = [[float(digits) for digits in re.findall(r"[0-9]+", stem)] for stem in stems]
    count = min(*map(len, fields), 3)
    return [np.arange(len(stems))] + [
        np.argsort([numbers[position] for numbers in fields], kind="stable")
        for position in range(-count, count)
    ]


def _hold_out_segment(
    dataset: Dataset,
    video: _Video,
    descriptors: np.ndarray | None,
    val_fraction: float,
    train_counts: np.ndarray,
) -> tuple[list[int], list[int]]:
    """Return the image indices of a segment of `video`, and of the near-duplicates on both sides of it.

    The segment is the last one that has boxes and leaves every class a training box, or else the video's end.
    """
    frames, numbers, copy_distance = video
    if not (length := round(len(frames) * val_fraction)):
        return [], []
    max_gap = min(round(len(frames) / 10), NEAR_DUPLICATE_FRAMES) if len(frames) >= MIN_SEQUENCE_LENGTH else 0
    rejected = []
    for stop in range(len(frames), length - 1, -length):
        start = stop - length
        segment = [index for frame in frames[start:stop] for index in frame]
        gap = []
        for position in (*range(max(start - max_gap, 0), start), *range(len(frames))[stop : stop + max_gap]):
            nearest_position = start if position < start else stop - 1
            if abs(numbers[position] - numbers[nearest_position]) < NEAR_DUPLICATE_FRAMES:
                gap += frames[position]
        if descriptors is not None:
            others = np.setdiff1d(np.concatenate(frames), segment + gap)
            is_copy = find_nearest(descriptors[others], descriptors[segment])[1] < copy_distance
            if is_copy.sum() <= len(others) / 2:  # Otherwise the scene is static, and nothing would remain.
                gap += others[is_copy].tolist()
        has_boxes = any(len(dataset[index].labels) for index in segment)
        if has_boxes and _try_hold_out(dataset, segment + gap, train_counts, needs_boxes=False):
            return segment, gap
        rejected.append((segment, gap))
    return rejected[0]


def _parse_frame_name(path: Path) -> tuple[str, int, str]:
    """Return the prefix, the trailing number and the stem, which Roboflow's augmented copies share."""
    stem = _ROBOFLOW_SUFFIX.sub("", path.stem)
    prefix = stem.rstrip("0123456789")
    return prefix, int(stem[len(prefix) :] or 0), stem


def _merge_by_content(groups: list[list[int]], descriptors: np.ndarray) -> list[list[int]]:
    """Concatenate the `groups` of image indices that have similar images."""
    group_ids = np.zeros(len(descriptors), np.int64)
    group_ids[np.concatenate(groups)] = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    merged_ids = merge_similar_groups(descriptors, group_ids).tolist()
    merged: dict[int, list[int]] = defaultdict(list)
    for group in groups:
        merged[merged_ids[group[0]]] += group
    return list(merged.values())


def _group_by_name(dataset: Dataset) -> list[list[int]]:
    """Return the groups of image indices that must not be divided, each in frame order."""
    sequences: dict[tuple[str, str], list[tuple[int, str, int]]] = defaultdict(list)
    for index, video_id in enumerate(dataset.video_ids.tolist()):
        path = dataset.get_path(index)
        prefix, number, stem = _parse_frame_name(path)
        key = ("", f"{video_id} frame") if video_id >= 0 else (str(path.parent), prefix)
        sequences[key].append((number, stem, index))

    groups = []
    for (_, prefix), frames in sorted(sequences.items()):
        frames.sort()
        copies = defaultdict(list)
        for _, stem, index in frames:
            copies[stem].append(index)
        originals = [indices[0] for indices in copies.values()]
        is_short = len(originals) < MIN_SEQUENCE_LENGTH
        if is_short or _VIDEO_WORD.search(prefix) or _looks_like_video(dataset, originals):
            groups.append([index for *_, index in frames])
        else:
            groups += copies.values()
    return groups


def _looks_like_video(dataset: Dataset, sequence: list[int]) -> bool:
    """Whether consecutive images of `sequence` show the same scene. Numbered names may also be photos."""
    if (dataset.sizes[sequence] != dataset.sizes[sequence[0]]).any():
        return False
    correlations = []
    for start in np.linspace(0, len(sequence) - 2, 5 if len(sequence) > 50 else 3).astype(int):
        first, second = (_compute_descriptor(dataset, index) for index in sequence[start : start + 2])
        correlations.append(first @ second)
    return bool(np.median(correlations) > 0.7)


def _compute_descriptor(dataset: Dataset, index: int) -> np.ndarray:
    """Return a (256,) zero-mean, unit-length thumbnail. The dot product of two is their correlation."""
    if (image := dataset.read_image(index)) is None:
        return np.zeros(16 * 16)
    grey = cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA).mean(axis=2).ravel()
    centred = grey - grey.mean()
    return centred / (np.linalg.norm(centred) + 1e-6)
