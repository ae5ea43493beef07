"""Finds similar images by their thumbnails. N is the number of images, and D is 256."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from rcnn_train.data.thumbnails import THUMBNAIL_SIDE

MIN_SCENE_SIMILARITY = 0.8
"""From this similarity, two images show the same scene, and the automatic split keeps them together."""
MIN_DUPLICATE_SIMILARITY = 0.97
"""From this similarity, two images are reported as duplicates: copies, or adjacent frames."""
MAX_EXHAUSTIVE_IMAGES = 8192
"""With more reference images, a query is compared only with those in its `PROBE_COUNT` nearest clusters."""
PROBE_COUNT = 8
MAX_ORDERED_IMAGES = 3000
"""A longer sequence is ordered through a sample of this size."""
_BLOCK_ELEMENTS = 1 << 22
_MIN_DESCRIPTOR_NORM = 16
"""Below this norm, a thumbnail is uniform but for rounding, and is similar to nothing."""

_FREQUENCIES = np.arange(THUMBNAIL_SIDE, dtype=np.float32)
_DCT_MATRIX = cv2.dct(np.eye(THUMBNAIL_SIDE, dtype=np.float32), flags=cv2.DCT_ROWS).T
# Unrelated photos share low frequencies, such as a bright sky, so those have less weight. The mean has none.
_WEIGHTS = np.minimum(np.hypot(_FREQUENCIES[:, None], _FREQUENCIES), 4).ravel()
_PROJECTION = np.kron(_DCT_MATRIX, _DCT_MATRIX).T * _WEIGHTS
_MIRROR_SIGNS = np.tile(1 - 2 * (_FREQUENCIES % 2), THUMBNAIL_SIDE)


def compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return (N, D) weighted DCT coefficients of unit length. The dot product of two is their similarity."""
    descriptors = thumbnails.reshape(-1, THUMBNAIL_SIDE**2).astype(np.float32) @ _PROJECTION
    norms = np.sqrt(_compute_squared_norms(descriptors))
    descriptors /= np.where(norms < _MIN_DESCRIPTOR_NORM, np.inf, norms)[:, None]
    return descriptors


def merge_similar_groups(descriptors: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the (N,) `group_ids`, with the lowest id for all groups that a chain of similar images joins."""
    roots = np.arange(group_ids.max() + 1)
    for oriented, rows, columns in _iterate_mirrored_blocks(descriptors, descriptors):
        row_ids, column_ids = roots[group_ids[rows]], roots[group_ids[columns]]
        if (row_ids == column_ids[0]).all() and (column_ids == column_ids[0]).all():
            continue  # The frames of a fixed camera are soon one group.
        similarities = oriented[rows] @ descriptors[columns].T
        is_edge = (similarities >= MIN_SCENE_SIMILARITY) & (row_ids[:, None] != column_ids)
        first, second = np.divmod(np.flatnonzero(is_edge), len(columns))
        first, second = row_ids[first], column_ids[second]
        while (first != second).any():  # Union-find on all edges at once.
            np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
            while ((grandparents := roots[roots]) != roots).any():
                roots = grandparents
            first, second = roots[first], roots[second]
    return roots[group_ids]


def find_duplicates(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return for each of the (Q, D) `queries` the index of its duplicate in (R, D) `references`, or -1."""
    matches, best_similarities = np.full(len(queries), -1), np.full(len(queries), MIN_DUPLICATE_SIMILARITY)
    for oriented, rows, columns in _iterate_mirrored_blocks(queries, references):
        similarities = oriented[rows] @ references[columns].T
        row_maxima = similarities.max(axis=1)
        is_better = row_maxima > best_similarities[rows]
        matches[rows[is_better]] = columns[similarities[is_better].argmax(axis=1)]
        best_similarities[rows[is_better]] = row_maxima[is_better]
    return matches


def order_by_similarity(descriptors: np.ndarray) -> tuple[np.ndarray, float]:
    """Order the frames of one scene so that each is the nearest to all earlier ones (Prim's algorithm).

    A prefix of the order is then a segment of the video, and the frames after it are the adjacent ones.

    Returns:
        The (N,) order, and the median distance at which a frame was added.
    """
    sample = descriptors[:: math.ceil(len(descriptors) / MAX_ORDERED_IMAGES)]
    distances = _compute_distances(sample, sample)
    ranks, steps = np.full(len(sample), -1), []
    index, set_distances = int(distances.sum(axis=1).argmax()), np.full(len(sample), np.inf)
    for rank in range(len(sample)):
        ranks[index] = rank
        steps.append(set_distances[index])
        set_distances = np.where(ranks < 0, np.minimum(set_distances, distances[index]), np.inf)
        index = int(set_distances.argmin())
    nearest_indices, _ = find_nearest(descriptors, sample)
    return np.argsort(ranks[nearest_indices], kind="stable"), float(np.median(steps))


def find_nearest(queries: np.ndarray, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (Q,) index of each query's nearest reference, and the (Q,) Euclidean distance to it."""
    indices, distances = np.zeros(len(queries), np.int64), np.full(len(queries), np.inf)
    for rows, columns in _iterate_blocks(queries, references):
        block = _compute_distances(queries[rows], references[columns])
        row_minima = block.min(axis=1)
        is_nearer = row_minima < distances[rows]
        indices[rows[is_nearer]] = columns[block.argmin(axis=1)[is_nearer]]
        distances[rows[is_nearer]] = row_minima[is_nearer]
    return indices, distances


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = _compute_squared_norms(first)[:, None] + _compute_squared_norms(second) - 2 * first @ second.T
    return np.sqrt(squares.clip(0))


def _iterate_mirrored_blocks(
    queries: np.ndarray, references: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield `queries` and then their mirror images, with each block of indices to compare."""
    is_textured = queries.any(axis=1)
    for signs in (1, _MIRROR_SIGNS):
        oriented = queries * signs
        for rows, columns in _iterate_blocks(oriented, references):
            if len(rows := rows[is_textured[rows]]):
                yield oriented, rows, columns


def _iterate_blocks(queries: np.ndarray, references: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the query indices and reference indices to compare: all pairs, or those of an inverted index."""
    if len(references) <= MAX_EXHAUSTIVE_IMAGES:
        yield from _divide_block(np.arange(len(queries)), np.arange(len(references)))
        return
    random = np.random.default_rng(0)
    centres = references[random.choice(len(references), 2 * math.isqrt(len(references)), replace=False)]
    centres = np.unique(centres, axis=0)  # Rounding would divide equal images among equal centres.
    clusters = _find_nearest_centres(references, centres, 1)[:, 0]
    probes = _find_nearest_centres(queries, centres, PROBE_COUNT).ravel()
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(probes == cluster) // PROBE_COUNT
        yield from _divide_block(rows, np.flatnonzero(clusters == cluster))


def _divide_block(rows: np.ndarray, columns: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if len(columns):
        row_count = max(_BLOCK_ELEMENTS // len(columns), 1)
        for start in range(0, len(rows), row_count):
            yield rows[start : start + row_count], columns


def _find_nearest_centres(vectors: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    """Return the (N, count) indices of the most similar `centres`. Of equal ones, the first is taken."""
    nearest = np.zeros((len(vectors), count), np.int32)
    for rows, _ in _divide_block(np.arange(len(vectors)), centres):
        similarities = vectors[rows] @ centres.T
        for rank in range(count):
            nearest[rows, rank] = best = similarities.argmax(axis=1)
            similarities[np.arange(len(rows)), best] = -np.inf
    return nearest
