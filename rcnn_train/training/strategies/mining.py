"""Hard negative mining: the passes that collect the examples for R-CNN's and SPP-net's linear models."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rcnn_runtime.models.config import ModelConfig
from rcnn_train.data import Dataset
from rcnn_train.data.image_grid import select_example_images
from rcnn_train.device import move_network
from rcnn_train.model.folding import fold_norms
from rcnn_train.model.region_based.networks import REGIONS_PER_CHUNK, RegionNetwork
from rcnn_train.ops.boxes import encode_boxes
from rcnn_train.ops.selective_search import selective_search
from rcnn_train.training.batches import Batch, BatchSource
from rcnn_train.training.distributed import DistributedContext
from rcnn_train.training.matching import BACKGROUND, GroundTruth, SamplingConfig, match_candidates
from rcnn_train.training.presets import Recipe
from rcnn_train.training.strategies.linear import ClassSvms, RowBuffer

MINING_SAMPLING = SamplingConfig(positive_iou=0.6 + 1e-6, negative_iou=0.3, samples=1, positive_share=0)
"""A region above the first IoU trains a box regressor; one below the second is an SVM's negative."""


class WholeImageSource(BatchSource):
    """`count` images, each once and without augmentation, with selective search's regions if `search`.

    The rarest classes come first, in case the time limit ends the stage.
    """

    def __init__(
        self, dataset: Dataset, config: ModelConfig, context: DistributedContext, count: int, search: bool
    ) -> None:
        super().__init__(dataset, config, Recipe(batch=1), seed=0)
        self.context, self._search = context, search
        self._order = select_example_images(dataset.select_boxes(~dataset.crowd), count)
        self.steps_per_epoch = math.ceil(len(self._order) / context.process_count)

    def get_image_indices(self, step: int) -> np.ndarray:
        """Return one index, or none if the last step has fewer images than there are processes."""
        return np.array(self._order[step * self.context.process_count + self.context.rank :][:1], np.int64)

    def __getitem__(self, step: int) -> Batch:
        """Return an image at its original size, or a blank one without boxes if there is none to read."""
        no_boxes, indices = torch.zeros(0, 4), self.get_image_indices(step).tolist()
        image = self.dataset.read_image(indices[0]) if indices else None
        if image is None:
            ground_truth = GroundTruth(no_boxes, torch.zeros(0, dtype=torch.long), no_boxes)
            return Batch(torch.zeros(1, 1, 1, 3, dtype=torch.uint8), [ground_truth], indices, [no_boxes])
        sample = self.dataset[indices[0]]
        fields = sample.boxes[~sample.crowd], sample.labels[~sample.crowd] + 1, sample.boxes[sample.crowd]
        ground_truth = GroundTruth(*map(torch.from_numpy, fields))
        regions = torch.from_numpy(selective_search(image, self.config)) if self._search else no_boxes
        return Batch(torch.from_numpy(image)[None], [ground_truth], [], [regions])


def find_negatives(boxes: Tensor, ground_truth: GroundTruth, class_count: int) -> Tensor:
    """Return the (M, K) mask of the classes for which each of (M, 4) `boxes` overlaps no object enough."""

    def find_background(label: int) -> Tensor:
        mask = ground_truth.labels == label
        class_boxes = GroundTruth(ground_truth.boxes[mask], ground_truth.labels[mask], ground_truth.ignored)
        return match_candidates(boxes, class_boxes, MINING_SAMPLING) == BACKGROUND

    negative_mask = find_background(0)[:, None].repeat(1, class_count)
    for label in ground_truth.labels.unique().tolist():
        negative_mask[:, label] = find_background(label)
    return negative_mask


class InferenceStep:
    """The base of the `StepRunner`s that do not change the network. The strategy owns what they collect."""

    failed_step_count = 0

    def __init__(self, network: RegionNetwork, context: DistributedContext) -> None:
        self._network, self._context = network, context
        self._folded = move_network(fold_norms(network), context.device)

    def state_dict(self) -> dict[str, Any]:
        """Return the network's weights."""
        return {"average": self._network.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Do nothing, because the network already has the weights in `state`."""


class MiningStep(InferenceStep):
    """Collects the positives of `svms` or, with `examples`, hard negatives and box regression examples."""

    def __init__(
        self, network: RegionNetwork, context: DistributedContext, svms: ClassSvms, examples: RowBuffer | None
    ) -> None:
        super().__init__(network, context)
        self._svms, self._examples = svms, examples

    def run_step(self, batch: Batch, step: int, progress: float) -> list[float]:
        """Add one image to the buffers of every process. The class loss is its negatives' hinge loss."""
        svms, context, (ground_truth,) = self._svms, self._context, batch.ground_truths
        boxes = torch.cat([ground_truth.boxes, *batch.regions])
        matches = match_candidates(boxes, ground_truth, MINING_SAMPLING)
        is_positive = matches >= 0
        features, pooled = self._extract_features(batch.frames, boxes, is_positive)
        if self._examples is None:
            for positives, labels in context.gather_objects((features, ground_truth.labels.numpy())):
                svms.positives.append_rows(features=positives, labels=labels)
            return [0.0] * 4

        indices, negative_mask = matches[is_positive], find_negatives(boxes, ground_truth, len(svms.bias))
        weights, is_negative = self._network.config.bbox_reg_weights, negative_mask.numpy()
        deltas = encode_boxes(ground_truth.boxes[indices], boxes[is_positive], weights).numpy()
        loss = np.maximum(1 + svms.compute_outputs(features), 0).sum(where=is_negative) / max(len(boxes), 1)
        rows = {"features": pooled, "labels": ground_truth.labels[indices].numpy(), "deltas": deltas}
        for examples, candidates in context.gather_objects((rows, (features, is_negative))):
            self._examples.append_rows(**examples)
            svms.mine_negatives(*candidates)
        return [0.0, 0.0, float(loss), 0.0]

    @torch.no_grad()
    def _extract_features(self, frame: Tensor, boxes: Tensor, mask: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the last layer's features of all `boxes`, and pool5 of those in `mask`."""
        network, head = self._folded, self._folded.head
        features, pooled = [torch.zeros(0, head.logits.in_features)], [torch.zeros(0, head.fc_input_size)]
        if len(boxes):
            image, sizes = network.preprocess_frames(frame.to(self._context.device))
            boxes = boxes.to(sizes.device) * sizes[[3, 2, 3, 2]] / sizes[[1, 0, 1, 0]]
            chunks = network.pool_in_chunks(image, boxes)
            for chunk, chunk_mask in zip(chunks, mask.split(REGIONS_PER_CHUNK), strict=True):
                features.append(head.extract_features(chunk).cpu())
                pooled.append(chunk.flatten(1).cpu()[chunk_mask])
        return torch.cat(features).numpy(), torch.cat(pooled).numpy()
