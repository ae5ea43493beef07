"""Training batches. Each depends only on the seed and the step, so a resumed run needs no replay."""

import itertools
import math
import os
import threading
from collections.abc import Generator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from rcnn_runtime.models.config import SIZE_DIVISOR, ModelConfig, Size
from rcnn_train.data import Dataset
from rcnn_train.ops.constants import get_constant
from rcnn_train.ops.selective_search import selective_search
from rcnn_train.training.augmentation import augment_image
from rcnn_train.training.matching import GroundTruth
from rcnn_train.training.prefetch import prefetch_map
from rcnn_train.training.presets import Recipe

CACHE_BYTES = 512 << 20
"""The limit of the decoded images that one training process and its loaders cache."""
_CACHE_LOCK = threading.Lock()


class Batch(NamedTuple):
    """The input of one step, on the host."""

    frames: Tensor
    """(N, H, W, 3) BGR uint8."""
    ground_truths: list[GroundTruth]
    unreadable_indices: list[int]
    """The images that were replaced by others. If none could be read, the batch is empty."""
    regions: Sequence[Tensor] = ()
    """Selective search's (M, 4) boxes in each frame, for the architectures that use it."""


def normalize_frames(frames: Tensor, config: ModelConfig) -> Tensor:
    """Convert (N, H, W, 3) BGR uint8 `frames` to normalised, channels-last (N, 3, H, W) RGB images."""
    mean, std = get_constant((config.image_mean, config.image_std), torch.float32, frames.device) * 255
    return frames.flip(3).float().sub_(mean).div_(std).permute(0, 3, 1, 2)


def _leave_process_group(_worker_id: int) -> None:
    """A signal to the process group must not kill a loader before the state is saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


class BatchSource(TorchDataset[Batch]):
    """The augmented batches of the process `rank` of `process_count`, indexed by step."""

    def __init__(
        self,
        dataset: Dataset,
        config: ModelConfig,
        recipe: Recipe,
        *,
        seed: int,
        rank: int = 0,
        process_count: int = 1,
    ) -> None:
        self.dataset, self.config, self.recipe = dataset, config, recipe
        self.seed, self.rank, self.process_count = seed, rank, process_count
        self.steps_per_epoch = math.ceil(len(dataset) / (recipe.batch * process_count))
        self._free_cache_bytes, self._pin_memory = CACHE_BYTES, False
        self._cache: dict[int, tuple[np.ndarray, np.ndarray] | None] = {}
        self._epoch_order = (-1, np.zeros(0, np.int64))
        # Every batch has a landscape or a portrait canvas, so that each convolution is tuned only twice.
        self._is_portrait = dataset.sizes[:, 1] > dataset.sizes[:, 0]
        self._canvases = {
            bool(is_portrait): self._compute_canvas(dataset.sizes[self._is_portrait == is_portrait])
            for is_portrait in np.unique(self._is_portrait)
        }

    def iterate_from(self, step: int, *, workers: int = 0, pin: bool = False) -> Generator[Batch, None, None]:
        """Yield the batches from `step` on, which `workers` prefetch. Close the generator to stop them.

        With `pin`, the frames are in pinned memory.
        """
        steps = itertools.count(step)
        if workers and self.config.uses_selective_search:
            # Selective search holds a process-wide lock. A fork would copy other threads' locks.
            self._free_cache_bytes //= workers
            yield from DataLoader(
                self,
                batch_size=None,
                sampler=steps,
                num_workers=workers,
                pin_memory=pin,
                worker_init_fn=_leave_process_group,
                multiprocessing_context="spawn",
            )
        else:
            # Decoding and warping release the GIL. Threads share the cache, and write into pinned memory.
            self._pin_memory = pin
            yield from prefetch_map(self.__getitem__, steps, workers)

    def get_image_indices(self, step: int) -> np.ndarray:
        """Return this process's images for `step`. An epoch has each once, and repeats some to fill up."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        cached_epoch, batches = self._epoch_order  # Read once: a worker in another epoch may replace it.
        if cached_epoch != epoch:
            rng = np.random.default_rng([self.seed, 0, epoch])
            image_count = self.steps_per_epoch * self.process_count * self.recipe.batch
            order = np.resize(rng.permutation(len(self.dataset)), image_count)
            order = order[np.argsort(self._is_portrait[order], kind="stable")]
            batches = rng.permutation(order.reshape(-1, self.recipe.batch))
            self._epoch_order = epoch, batches
        return batches[step_in_epoch * self.process_count + self.rank]

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, 1, step, self.rank])
        image_indices = self.get_image_indices(step).tolist()
        canvas = self._canvases[bool(self._is_portrait[image_indices[0]])]
        shape = (len(image_indices), canvas.height, canvas.width, 3)
        frames = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pin_memory)
        ground_truths: list[GroundTruth] = []
        unreadable_indices, batch_regions = [], []
        for first_index in image_indices:
            # The next readable image replaces an unreadable one.
            for index in itertools.chain(range(first_index, len(self.dataset)), range(first_index)):
                if (entry := self._load_image(index)) is not None:
                    (image, regions), frame = entry, frames.numpy()[len(ground_truths)]
                    ground_truth, visible_regions = augment_image(
                        image, self.dataset[index], regions, frame, self.config, self.recipe, rng
                    )
                    ground_truths.append(ground_truth)
                    if self.config.uses_selective_search:
                        batch_regions.append(visible_regions)
                    break
                unreadable_indices.append(index)
        return Batch(frames[: len(ground_truths)], ground_truths, unreadable_indices, batch_regions)

    def _compute_canvas(self, sizes: np.ndarray) -> Size:
        median_index = np.argsort(sizes[:, 0] / sizes[:, 1], kind="stable")[len(sizes) // 2]
        resized = self.config.compute_sizes(Size(*sizes[median_index].tolist())).resized
        return Size(*(max(round(side / SIZE_DIVISOR), 2) * SIZE_DIVISOR for side in resized))

    def _load_image(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the image, downscaled to what the maximum zoom needs, and the original's regions."""
        if index in self._cache:
            return self._cache[index]
        image, config = self.dataset.read_image(index), self.config
        if image is None:
            self._cache[index] = None
            return None
        regions = selective_search(image, config) if config.uses_selective_search else np.zeros((0, 4))
        resized = config.compute_sizes(Size(image.shape[1], image.shape[0])).resized
        width, height = (math.ceil(side * self.recipe.zoom) for side in resized)
        if width < image.shape[1]:
            image = cv2.resize(image, (width, height))
        # Images are read in random order, so eviction would not raise the hit rate.
        with _CACHE_LOCK:
            if image.nbytes + regions.nbytes <= self._free_cache_bytes and index not in self._cache:
                self._free_cache_bytes -= image.nbytes + regions.nbytes
                self._cache[index] = image, regions
        return image, regions
