"""Runs candidates on the validation images, and measures their AP drop against the source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from rcnn_export.optimize.cached_runner import CachedGraphRunner
from rcnn_export.optimize.evaluation.ground_truth import ShiftedResult, convert_labels, sample_pseudo_labels
from rcnn_export.optimize.evaluation.samples import MAX_SET_BYTES
from rcnn_export.optimize.evaluation.scoring import MARGIN, AccuracyResult, ApDrop, BootstrapScorer
from rcnn_export.optimize.graph import Graph, LayerGroups
from rcnn_runtime.backends.base import Backend
from rcnn_runtime.detections import Detections
from rcnn_runtime.media.letterbox import letterbox_image, unletterbox_boxes
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.operators import MAX_DETECTIONS
from rcnn_runtime.models.outputs import DETECTION_OUTPUTS
from rcnn_runtime.system.formatting import format_list
from rcnn_runtime.system.redaction import escape_unprintable
from rcnn_runtime.verification.parity import to_detections
from rcnn_train.data import Dataset

LABEL_SHIFTS = ((4, -4), (-4, 4))
"""In input pixels: enough to reorder near ties. Much more would make pseudo-labels noisier than real ones."""
VIEW_SHIFTS = ((9, 9), (-12, -6), (10, -12), (-5, 13), (-9, -14))
"""In input pixels, for the copies that are scored. They spread over the period of the coarsest stride."""
MIN_PSEUDO_AP = 25.0
"""A lower AP of the source on pseudo-labels is scaled up to this, or every drop from it would look small."""
RELIABLE_IMAGES, RELIABLE_OBJECTS, RELIABLE_AP = 24, 100, 10.0
"""The minimum image count, object count in all copies, and source AP for a reliable measurement."""
SHIFTED_COPY_BYTES = 256 << 20


def letterbox_frames(frames: Sequence[np.ndarray], graph: Graph, size: Size | None) -> list[np.ndarray]:
    """Return `frames` as `Detector` passes them to `graph` with the fixed frame `size`, or with none."""
    mean = graph.config.image_mean
    return [
        letterbox_image(frame, size, mean) if size and size != Size.from_image(frame) else frame
        for frame in frames
    ]


def shift_frame(frame: np.ndarray, graph: Graph, shift: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Translate `frame` by about `shift`, (x, y) in the network's input pixels.

    Returns the new frame and the (2,) offset in its own pixels, which is a whole number.
    """
    size = Size.from_image(frame)
    offset = np.multiply(shift, size.width / graph.config.compute_sizes(size).resized.width)
    offset = (np.sign(offset) * np.abs(offset).round().clip(1)).astype(np.float32)
    matrix = np.column_stack([np.eye(2), offset])
    shifted = cv2.warpAffine(frame, matrix, size, flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    return shifted, offset


class Baseline(NamedTuple):
    """An accepted model from which later drops are measured: its estimated `drop` and its resampled APs."""

    drop: ApDrop
    pseudo_aps: np.ndarray
    label_aps: np.ndarray


class AccuracyEvaluator:
    """Scores graphs against pseudo-labels from `source`, and against `labels` if there are any.

    Args:
        frames: The validation images, (H, W, 3) BGR.
        max_images: As far as this allows, shifted copies follow each image. Most of the noise in a small drop
            is from near ties, which resolve differently in each, so a copy is nearly as good as an image.
    """

    def __init__(
        self, source: Graph, frames: Sequence[np.ndarray], labels: Dataset | None, max_images: int
    ) -> None:
        ground_truths = None if labels is None else convert_labels(labels, source.config.class_names)
        self._source, self._original_sizes = source, list(map(Size.from_image, frames))
        self._frames = letterbox_frames(frames, source, source.metadata.frame_size)
        copy_limit = min(max_images // len(frames), MAX_SET_BYTES // sum(one.nbytes for one in self._frames))
        shifts = VIEW_SHIFTS[: max(copy_limit - 1, 0)]
        views, self._offsets = zip(*self._iterate_views(range(len(frames)), [None, *shifts]), strict=True)
        self._runner = CachedGraphRunner(views, LayerGroups.from_graph(source).backbone_outputs)
        self._image_count, self.view_count = len(frames), 1 + len(shifts)

        baseline = self._detect_objects(source)
        shifted = [self._detect_shifted(source, shift) for shift in LABEL_SHIFTS]
        pseudo_labels = sample_pseudo_labels(list(zip(*shifted, strict=True)))
        self._pseudo_scorer = BootstrapScorer(pseudo_labels, baseline, self.view_count)
        self._label_scorer = (
            None if ground_truths is None else BootstrapScorer(ground_truths, baseline, self.view_count)
        )
        self.baseline: Baseline | None = None
        self._object_count = (self._label_scorer or self._pseudo_scorer).object_count
        self.has_enough_data = self._image_count >= RELIABLE_IMAGES and self._object_count >= max(
            RELIABLE_IMAGES, RELIABLE_OBJECTS / self.view_count
        )

    def evaluate_graph(self, graph: Graph) -> AccuracyResult:
        """Return the accuracy of `graph` on ONNX Runtime."""
        return self._score_detections(self._detect_objects(graph))

    def evaluate_backend(self, backend: Backend, graph: Graph) -> AccuracyResult:
        """Return the accuracy of `graph` as `backend` computes it.

        An engine that was built for timing accepts one frame size, so ONNX Runtime runs the other frames.
        """
        frames = self._runner.frames
        is_supported = [backend.metadata.frame_size in (None, Size.from_image(frame)) for frame in frames]
        fallback = [] if all(is_supported) else _run_detection(self._runner, graph)
        detections = [
            to_detections(backend.infer([frame]))[0] if is_supported[index] else fallback[index]
            for index, frame in enumerate(frames)
        ]
        return self._score_detections(self._restore_coordinates(detections, self._offsets))

    def set_baseline(self, graph: Graph, drop: ApDrop) -> None:
        """Measure later drops from `graph`, and add its own `drop` to them.

        Where the labels contradict the pseudo-labels, this keeps their error out of every later drop.
        """
        assert self._label_scorer
        detections = self._detect_objects(graph)
        aps = (scorer.compute_aps(detections) for scorer in (self._pseudo_scorer, self._label_scorer))
        self.baseline = Baseline(drop, *aps)

    def list_caveats(self, accuracy: AccuracyResult, max_drop: float) -> list[str]:
        """Return warnings about what the validation images cannot show of the final model's `accuracy`."""
        caveats, scorer, estimate = [], self._label_scorer, accuracy.estimate
        if not self.has_enough_data:
            caveats.append(
                f"{self._image_count} validation images with {self._object_count} objects are too few to "
                f"measure the AP drop: give {RELIABLE_IMAGES} images with {RELIABLE_OBJECTS} objects or more."
            )
        elif scorer and scorer.baseline_ap < RELIABLE_AP:
            caveats.append(
                f"The source has an AP of only {scorer.baseline_ap:.2f} on these labels, so the steps were "
                "scored against its own detections. Check that the labels match the model's classes."
            )
        elif accuracy.labelled and accuracy.labelled.points + MARGIN * accuracy.labelled.error > max_drop:
            caveats.append(
                f"The labels alone are too few to show an AP drop within {max_drop:g}. With pseudo-labels "
                f"too, the estimate is {estimate.points:.2f} ±{estimate.error:.2f}."
            )
        # A model that only the labels accepted may have lost any class that they do not have.
        relies_on_labels = self.baseline is not None or accuracy.pseudo.points > max_drop
        scored_labels = (scorer if scorer and relies_on_labels else self._pseudo_scorer).classes
        names = self._source.config.class_names
        if rare_names := [name for label, name in enumerate(names, 1) if label not in scored_labels]:
            caveats.append(
                f"The data has too few objects of {escape_unprintable(format_list(rare_names))} to measure "
                "their AP: the new model may be much worse at detecting those."
            )
        return caveats

    def _iterate_views(
        self, indices: Iterable[int], shifts: Sequence[tuple[int, int] | None]
    ) -> Iterator[tuple[np.ndarray, tuple[int, np.ndarray]]]:
        """Yield each frame of `indices` at each of `shifts`, with its index and its offset in pixels."""
        for index, shift in product(indices, shifts):
            frame = self._frames[index]
            view, offset = (
                shift_frame(frame, self._source, shift) if shift else (frame, np.zeros(2, np.float32))
            )
            yield view, (index, offset)

    def _detect_objects(self, graph: Graph) -> list[Detections]:
        return self._restore_coordinates(_run_detection(self._runner, graph), self._offsets)

    def _detect_shifted(self, source: Graph, shift: tuple[int, int]) -> list[ShiftedResult]:
        """Run `source` with and without its final NMS on shifted frames, `SHIFTED_COPY_BYTES` at a time."""
        without_nms = source.copy()
        without_nms.update_config(box_nms_thresh=1, box_detections_per_img=MAX_DETECTIONS)
        chunk_size = max(SHIFTED_COPY_BYTES // max(frame.nbytes for frame in self._frames), 1)
        indices, results = range(len(self._frames)), list[ShiftedResult]()
        for start in indices[::chunk_size]:
            views, offsets = zip(
                *self._iterate_views(indices[start : start + chunk_size], [shift]), strict=True
            )
            runner = CachedGraphRunner(views)
            both = (
                self._restore_coordinates(_run_detection(runner, one), offsets)
                for one in (source, without_nms)
            )
            results += map(ShiftedResult, *both)
        return results

    def _restore_coordinates(
        self, detections: Sequence[Detections], offsets: Sequence[tuple[int, np.ndarray]]
    ) -> list[Detections]:
        """Map each view's boxes to its original image. `offsets` are those of `_iterate_views`."""
        restored = []
        for result, (index, offset) in zip(detections, offsets, strict=True):
            size, frame_size = self._original_sizes[index], Size.from_image(self._frames[index])
            boxes = (result.xyxy - np.tile(offset, 2)).clip(0, np.tile(frame_size, 2).astype(np.float32))
            boxes = boxes if size == frame_size else unletterbox_boxes(boxes, size, frame_size)
            restored.append(replace(result, xyxy=boxes))
        return restored

    def _score_detections(self, detections: Sequence[Detections]) -> AccuracyResult:
        baseline, scorer = self.baseline, self._label_scorer
        baseline_aps = baseline.pseudo_aps if baseline else self._pseudo_scorer.baseline_aps
        pseudo = ApDrop.from_aps(self._pseudo_scorer.compute_aps(detections), baseline_aps)
        scale = max(MIN_PSEUDO_AP / max(pseudo.ap + pseudo.points, 1e-6), 1)
        pseudo = ApDrop(*(scale * value for value in pseudo))
        if scorer is None:
            return AccuracyResult(pseudo, None)
        aps, is_reliable = (
            scorer.compute_aps(detections),
            self.has_enough_data and scorer.baseline_ap >= RELIABLE_AP,
        )
        result = AccuracyResult(pseudo, ApDrop.from_aps(aps, scorer.baseline_aps), is_reliable)
        if baseline is None:
            return result
        return result._replace(
            baseline=baseline.drop, labelled_from_baseline=ApDrop.from_aps(aps, baseline.label_aps)
        )


def _run_detection(runner: CachedGraphRunner, graph: Graph) -> list[Detections]:
    return [to_detections(values)[0] for values in runner.run_graph(graph, DETECTION_OUTPUTS)]
