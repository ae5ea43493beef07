"""Launch code of matching.cu."""

from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from rcnn_runtime.cuda.launch import ceil_div, define_struct
from rcnn_train.training.gpu.launch import BLOCK_THREADS, KernelFile
from rcnn_train.training.matching import MAX_CROWD_OVERLAP, BatchGroundTruth, SamplingConfig

_Arguments = define_struct(
    **dict.fromkeys(
        ["candidates", "valid_mask", "boxes", "labels", "ignored", "best_ious", "matches"], c_void_p
    ),
    **dict.fromkeys(["candidate_count", "box_count", "candidate_stride", "mask_stride"], c_int),
    **dict.fromkeys(["positive_iou", "negative_iou", "min_background_iou", "max_ignored_fraction"], c_float),
)
MATCHING_KERNELS = KernelFile("matching.cu", _Arguments, "find_best_ious", "match_candidates")


def launch_matching(
    candidates: Tensor, valid_mask: Tensor, ground_truth: BatchGroundTruth, sampling: SamplingConfig
) -> Tensor:
    """`match_batch` for float32 boxes. Each image's rows are contiguous; the batch axis may be expanded."""
    batch_size, candidate_count = valid_mask.shape
    matches = candidates.new_empty(valid_mask.shape, dtype=torch.long)
    best_ious = candidates.new_zeros(ground_truth.labels.shape) if sampling.keep_best else None
    for name in ["find_best_ious"] * sampling.keep_best + ["match_candidates"]:
        MATCHING_KERNELS.launch_kernel(
            name,
            (ceil_div(candidate_count, BLOCK_THREADS), batch_size),
            candidates.device,
            candidates=candidates,
            valid_mask=valid_mask,
            **ground_truth._asdict(),
            best_ious=best_ious,
            matches=matches,
            candidate_count=candidate_count,
            box_count=ground_truth.labels.shape[1],
            candidate_stride=candidates.stride(0) // 4,
            mask_stride=valid_mask.stride(0),
            positive_iou=sampling.positive_iou,
            negative_iou=sampling.negative_iou,
            min_background_iou=sampling.least_iou,
            max_ignored_fraction=MAX_CROWD_OVERLAP,
        )
    return matches
