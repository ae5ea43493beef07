"""Knowledge distillation: trains the layers of a candidate on the source's outputs, with torch.

The images are augmented, because a hundred alone would be memorised. int8 layers are trained rounded.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rcnn_export.optimize.evaluation.ground_truth import compute_delta_costs
from rcnn_export.optimize.graph import HEAD_OUTPUTS, Graph, LayerGroups, get_attribute
from rcnn_export.optimize.passes.calibration import BACKGROUND_WEIGHT
from rcnn_export.optimize.passes.trainable_graph import TrainableGraph
from rcnn_runtime.errors import RcnnError
from rcnn_runtime.media.preprocessing import preprocess_frame
from rcnn_runtime.models.config import Size
from rcnn_runtime.models.operators import PyramidRoIAlign
from rcnn_train.data import Sample
from rcnn_train.device import select_device
from rcnn_train.ops.propose import generate_proposals
from rcnn_train.ops.roi_align import pool_rois
from rcnn_train.training.augmentation import augment_image
from rcnn_train.training.presets import Recipe

LEARNING_RATE, WARM_UP_FRACTION = 0.02, 0.05
MAX_GRADIENT_NORM = 1e-2
"""So low that every step is clipped. Adam ignores the scale, and no image dominates its moments."""
FROZEN_STRIDES = {"cpu": 8, "cuda": 0}
"""Layers up to this stride are not trained: they have few weights, and take half of the time on a CPU."""
BATCH_SIZES = {"cpu": 2, "cuda": 8}
ROI_COUNT, ROI_JITTER = 48, 0.06
"""The RoIs of a view, and the noise in their edges relative to their sides."""
RPN_WEIGHT, FEATURE_WEIGHT = 0.3, 3.0
TEACHER_TIME_FRACTION = 0.3
"""A step draws a new view if the source has had less of the time so far, and else repeats an earlier one."""
MAX_VIEW_BYTES = 1 << 30


class Teachers(NamedTuple):
    """What a student learns from.

    Attributes:
        source: Gives the RoIs and the box head's targets, at its own input size.
        dense: The source's layers with the student's levels, anchors and input size. Gives the other targets.
        feature_channels: For each backbone output of `dense` to imitate, the channels that the student has.
    """

    source: Graph
    dense: Graph
    feature_channels: Mapping[str, np.ndarray | slice]


View = dict[str, Tensor]
"""For one augmented image: the inputs of the trained layers, `rois` in their pixels, and the targets."""


def select_training_device(inference_device: str) -> str:
    """Return the device to train on for a search on `inference_device`; PyTorch may lack CUDA."""
    return str(select_device(inference_device if torch.cuda.is_available() else "cpu"))


def distill_graph(
    student: Graph,
    teachers: Teachers,
    frames: Sequence[np.ndarray],
    seconds: float,
    device_name: str,
    random: np.random.Generator,
) -> int:
    """Train `student` in place on the (H, W, 3) BGR `frames` for `seconds`, and return the step count."""
    start, device = time.monotonic(), select_device(device_name)
    inputs = _find_trained_inputs(student, FROZEN_STRIDES[device.type])
    network = TrainableGraph(student, device, inputs)
    trained_values = {node.output[0] for node in student.extract_nodes(inputs)}
    channels = {name: kept for name, kept in teachers.feature_channels.items() if name in trained_values}
    teachers = teachers._replace(feature_channels=channels)
    sampler = _ViewSampler(teachers, network, inputs, frames, device, random)
    optimizer = torch.optim.Adam(parameters := network.list_parameters(), betas=(0.9, 0.99), fused=True)
    step_count, batch_size = 0, BATCH_SIZES[device.type]
    while (progress := (time.monotonic() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(progress / WARM_UP_FRACTION, 1 - progress)
        optimizer.zero_grad()
        try:
            batch = sampler.sample_batch(batch_size, TEACHER_TIME_FRACTION * progress * seconds)
            _compute_loss(student, _run_student(network, batch, inputs), batch, list(channels)).backward()
        except torch.OutOfMemoryError:
            if not (batch_size := batch_size // 2):
                raise
            continue
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        step_count += 1
    if not step_count:
        raise RcnnError(f"{seconds:.1f} seconds are too few for one step of distillation")
    network.store_parameters()
    torch.cuda.empty_cache()  # For the backend that runs the result.
    return step_count


def _find_trained_inputs(student: Graph, frozen_stride: int) -> list[str]:
    """Return the values at which training starts: those that leave the backbone's frozen first layers."""
    frozen, strides = {"images"}, {"images": 1}
    for node in student.extract_nodes(["images"], LayerGroups.from_graph(student).backbone_outputs):
        if input_strides := [strides[name] for name in node.input if name in strides]:
            strides[node.output[0]] = max(input_strides) * max(get_attribute(node, "strides", [1]))
            if strides[node.output[0]] <= frozen_stride:
                frozen.add(node.output[0])
    return sorted(frozen.intersection(name for node in student.extract_nodes(frozen) for name in node.input))


class _ViewSampler:
    """Augments `frames` onto a canvas of their median size, and keeps the results for reuse.

    Those are the teachers' outputs, and the values `inputs` that the frozen layers of `student` compute.
    """

    def __init__(
        self,
        teachers: Teachers,
        student: TrainableGraph,
        inputs: Sequence[str],
        frames: Sequence[np.ndarray],
        device: torch.device,
        random: np.random.Generator,
    ) -> None:
        self._student, self._inputs = student, inputs
        self._frames, self._device, self._feature_channels = frames, device, teachers.feature_channels
        self._source, self._dense = (TrainableGraph(one, device) for one in teachers[:2])
        sizes = [teachers.source.config.compute_sizes(Size.from_image(frame)).resized for frame in frames]
        self._canvas = sorted(sizes, key=lambda size: size.width / size.height)[len(sizes) // 2]
        self._views: list[View] = []
        self._random, self._drawn_count, self._seconds = random, 0, 0.0

    def sample_batch(self, count: int, teacher_seconds: float) -> View:
        """Return `count` views, stacked. Views are new until the teachers have run for `teacher_seconds`."""
        views = []
        for _ in range(count):
            if self._views and self._seconds > teacher_seconds:
                views.append(self._views[self._random.integers(len(self._views))])
                continue
            start = time.monotonic()
            views.append(view := self._draw_view(self._frames[self._drawn_count % len(self._frames)]))
            capacity = max(MAX_VIEW_BYTES // sum(tensor.nbytes for tensor in view.values()), 1)
            self._views = [*self._views, view][-capacity:]
            self._drawn_count, self._seconds = self._drawn_count + 1, self._seconds + time.monotonic() - start
        return {name: torch.cat([view[name] for view in views]) for name in views[0]}

    @torch.no_grad()
    def _draw_view(self, frame: np.ndarray) -> View:
        source_config, config = self._source.graph.config, self._dense.graph.config
        image, no_boxes = np.empty((*self._canvas[::-1], 3), np.uint8), np.zeros((0, 4), np.float32)
        sample = Sample(Path(), Size.from_image(frame), no_boxes, *np.zeros((3, 0), bool))
        augment_image(frame, sample, no_boxes, image, source_config, Recipe(), self._random)
        source_sizes, sizes = source_config.compute_sizes(self._canvas), config.compute_sizes(self._canvas)

        def preprocess_image(graph: Graph) -> View:
            pixels = preprocess_frame(image, graph.config, graph.config.compute_sizes(self._canvas))
            return {"images": torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2)}

        values, rpn_names = preprocess_image(self._source.graph), _list_rpn_outputs(self._source.graph)
        self._source.compute_values(values, rpn_names)
        size_tensor = torch.from_numpy(source_sizes.to_array()).to(self._device)
        spec = replace(source_config.propose, score=0.0, proposals=2 * ROI_COUNT)
        (proposals,), (count,) = generate_proposals(spec, size_tensor, [values[name] for name in rpn_names])
        rois = self._sample_rois(proposals[: max(int(count), 1)], source_sizes.resized)
        _predict_rois(self._source, values, rois[None])

        # At one input size, only the RPN's predictors can differ between the teachers.
        dense = {name: values[name] for name in ("images", *self._feature_channels)}
        dense = dense if sizes == source_sizes else preprocess_image(self._dense.graph)
        self._dense.compute_values(dense, rpn_names := _list_rpn_outputs(self._dense.graph))
        scale = rois.new_tensor([*sizes.resized] * 2) / rois.new_tensor([*source_sizes.resized] * 2)
        self._student.compute_values(frozen := {"images": dense["images"]}, self._inputs)
        view = {name: frozen[name] for name in self._inputs} | {"rois": (rois * scale)[None]}
        view |= {name: dense[name] for name in rpn_names}
        view |= {name: dense[name][:, channels] for name, channels in self._feature_channels.items()}
        return view | {name: values[name] for name in HEAD_OUTPUTS}

    def _sample_rois(self, proposals: Tensor, size: Size) -> Tensor:
        """Return (ROI_COUNT, 4) jittered `proposals`. The first ones are drawn most often."""
        ranks = (len(proposals) * self._random.random(ROI_COUNT) ** 2).astype(int)
        rois = proposals[torch.from_numpy(ranks)]
        noise = rois.new_tensor(self._random.normal(0, ROI_JITTER, rois.shape))
        rois = rois + noise * (rois[:, 2:] - rois[:, :2]).repeat(1, 2)
        return rois.clamp(min=0).minimum(rois.new_tensor([*size, *size]))


def _list_rpn_outputs(graph: Graph) -> list[str]:
    return [f"rpn{index}" for index in range(len(graph.config.rpn_levels))]


def _predict_rois(network: TrainableGraph, values: View, rois: Tensor) -> None:
    """Add the box head's outputs for the (N, R, 4) `rois` to `values`, which has the network's input."""
    node = network.graph.get_operator_node(PyramidRoIAlign)
    network.compute_values(values, feature_names := node.input[2:])
    image_indices = torch.arange(len(rois), device=rois.device).repeat_interleave(rois.shape[1])
    features = [values[name] for name in feature_names]
    values[node.output[0]] = pool_rois(
        network.graph.config.roi_align, image_indices, rois.flatten(0, 1), features
    )
    network.compute_values(values, HEAD_OUTPUTS)


def _run_student(network: TrainableGraph, batch: View, inputs: Sequence[str]) -> View:
    """Return every value that `network` computes from the values `inputs` and the RoIs of `batch`."""
    values = {name: batch[name] for name in inputs}
    network.compute_values(values, _list_rpn_outputs(network.graph))
    _predict_rois(network, values, batch["rois"])
    return values


def _compute_loss(student: Graph, values: View, batch: View, feature_names: Sequence[str]) -> Tensor:
    rpn_names = _list_rpn_outputs(student)
    feature_losses = [
        functional.mse_loss(values[name], batch[name]) / batch[name].var() for name in feature_names
    ]
    rpn_loss = _compute_rpn_loss(*([maps[name] for name in rpn_names] for maps in (values, batch)))
    head_loss = _compute_head_loss(student, values, batch)
    return (
        head_loss + RPN_WEIGHT * rpn_loss + FEATURE_WEIGHT * sum(feature_losses) / max(len(feature_losses), 1)
    )


def _compute_head_loss(student: Graph, values: View, targets: View) -> Tensor:
    """Return the KL divergence from the source's scores plus the box error in units of label noise."""
    probabilities = targets["logits"].softmax(1)
    weights = BACKGROUND_WEIGHT + probabilities[:, 1:].sqrt().sum(1)
    score_losses = functional.kl_div(values["logits"].log_softmax(1), probabilities, reduction="none").sum(1)
    delta_costs = probabilities.new_tensor(compute_delta_costs(student.config))
    box_losses = (values["deltas"] - targets["deltas"]).unflatten(1, (-1, 4)).square() @ delta_costs / 2
    return (weights * (score_losses + (box_losses * probabilities)[:, 1:].sum(1))).sum() / weights.sum()


def _compute_rpn_loss(rpn_maps: list[Tensor], target_maps: list[Tensor]) -> Tensor:
    """Return the objectness and box loss of (N, 5 * anchors, H, W) `rpn_maps`, per expected object."""
    outputs, targets = (
        torch.cat([rpn_map.transpose(0, 1).flatten(1) for rpn_map in maps], 1)
        for maps in (rpn_maps, target_maps)
    )
    anchor_count = len(outputs) // 5
    logits, objectness, errors = outputs[:anchor_count], targets[:anchor_count].sigmoid(), outputs - targets
    score_loss = functional.binary_cross_entropy_with_logits(logits, objectness, reduction="sum")
    box_loss = (errors[anchor_count:].unflatten(0, (anchor_count, 4)).square().sum(1) * objectness).sum()
    return (score_loss + 5 * box_loss) / (objectness.sum() + 1)
