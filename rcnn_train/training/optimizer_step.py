"""The optimiser step, the learning-rate schedule and the exponential moving average (EMA) of the weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.config import ModelConfig
from rcnn_train.device import move_network
from rcnn_train.model import Network
from rcnn_train.training.batches import Batch, normalize_frames
from rcnn_train.training.distributed import DistributedContext
from rcnn_train.training.gpu.operators import select_operators
from rcnn_train.training.matching import BatchGroundTruth, pad_ground_truths
from rcnn_train.training.networks import ALL_PREFIXES, get_trainable_tensors, make_trainable_copy
from rcnn_train.training.objective import Objective
from rcnn_train.training.operators import TrainingOperators
from rcnn_train.training.presets import Recipe
from rcnn_train.training.runners import EagerRunner, GraphRunner

WARM_UP_FRACTION, WARM_UP_STEPS = 0.05, 500
EMA_WINDOW_FRACTION, MAX_EMA_WINDOW = 0.05, 5000
"""The EMA covers about this fraction of the steps so far, and at most this many steps."""
MOMENTUM = 0.9
MAX_FAILED_STEPS = 30


def compute_lr_factor(step: int, progress: float) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, then cosine decay in `progress`."""
    warm_up = min(max((step + 1) / WARM_UP_STEPS, progress / WARM_UP_FRACTION), 1)
    return warm_up * (0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2)


class StageTask(NamedTuple):
    """Which tensors a stage trains, by the prefixes of their names, and with which losses."""

    prefixes: tuple[str, ...]
    make_objective: Callable[[Any, Recipe, TrainingOperators], nn.Module]


JOINT = StageTask(ALL_PREFIXES, Objective)


class OptimizerStep:
    """Trains `model`, a copy of `network`. `network` itself becomes `ema_model`, which is what is saved."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        context: DistributedContext,
        seed: int,
        task: StageTask = JOINT,
    ) -> None:
        self.context, self.seed, self.failed_step_count = context, seed, 0
        self.model = move_network(make_trainable_copy(network, recipe, task.prefixes), context.device)
        self.ema_model = move_network(network.eval().requires_grad_(False), context.device)
        self._objective = task.make_objective(self.model, recipe, select_operators(context))
        self._tensors = get_trainable_tensors(self.model)
        self._ema_tensors = list(map(network.state_dict().__getitem__, self._tensors))
        self._parameters = [tensor for tensor in self._tensors.values() if tensor.requires_grad]
        self._statistics = [tensor for tensor in self._tensors.values() if not tensor.requires_grad]
        self._max_norm = recipe.max_gradient_norm
        self._optimizer = _build_optimizer(self._tensors, recipe, context.process_count)
        self._scaler = torch.GradScaler(context.device.type, enabled=context.precision == "fp16")
        self._prepare_momentum()
        backward_pass = partial(_backpropagate_batch, self._objective, network.config, context, self._scaler)
        runner_class = GraphRunner if self._objective.is_static else EagerRunner
        self._runner = runner_class(backward_pass, self._parameters, context.device)

    def run_step(self, batch: Batch, step: int, progress: float) -> list[float]:
        """Train on `batch` and return its four losses. `progress` through the stage is from 0 to 1.

        A step with non-finite gradients changes no weight, and increments `failed_step_count`. Any other
        step resets it.
        """
        *losses, has_failed = self.enqueue_step(batch, step, progress).tolist()
        self.failed_step_count = self.failed_step_count + 1 if has_failed else 0
        if self.failed_step_count >= MAX_FAILED_STEPS:
            raise RcnnError("training has diverged: start again with a lower --lr, or with --precision fp32")
        return losses

    def enqueue_step(self, batch: Batch, step: int, progress: float) -> Tensor:
        """Queue all of a step on the device. Returns (5,): its losses, then 1 if it failed and 0 if not."""
        seed_sequence = np.random.SeedSequence([self.seed, 2, step, self.context.rank])
        self.context.seed_generator(int(seed_sequence.generate_state(1)[0]))
        saved_statistics = torch.cat(self._statistics) if self._statistics else None
        ground_truth = pad_ground_truths(batch.ground_truths, static=bool(self._objective.is_static))
        losses = self._runner.run_pass(batch.frames, *ground_truth, *batch.regions)
        failure_flag = self._update_parameters(compute_lr_factor(step, progress))
        if saved_statistics is not None:
            # The forward pass has already updated them.
            statistics = saved_statistics.where(failure_flag.bool(), torch.cat(self._statistics))
            torch._foreach_copy_(self._statistics, statistics.split(list(map(len, self._statistics))))
        self._update_ema(1 / min(1 + EMA_WINDOW_FRACTION * step, MAX_EMA_WINDOW), failure_flag)
        return torch.cat([losses, failure_flag[None]])

    def _update_parameters(self, lr_factor: float) -> Tensor:
        """Clip and apply the gradients. Returns a scalar: 1 if they were not finite and were skipped."""
        optimizer = self._optimizer
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        self.context.average_tensors(gradients)
        self._scaler.unscale_(optimizer)
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        # fp16 overflows while its loss scale adapts. The gradients are averaged, so all processes agree.
        failure_flag = (~norm.isfinite()).float()
        # A fused optimiser divides the gradients by `grad_scale`, and does nothing if `found_inf` is 1.
        vars(optimizer).update(grad_scale=(norm / self._max_norm).clamp(min=1), found_inf=failure_flag)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor
        optimizer.step()
        optimizer.zero_grad()
        self._scaler.update()
        return failure_flag

    @torch.no_grad()
    def _update_ema(self, weight: float, failure_flag: Tensor) -> None:
        """Add `weight * (tensor - average)` to each average, unless `failure_flag` is 1.

        That is an SGD ascent step with a weight decay of 1. `_foreach_lerp_` cannot be skipped on the device.
        """
        torch._fused_sgd_(
            self._ema_tensors,
            list(self._tensors.values()),
            [],
            weight_decay=1.0,
            momentum=0.0,
            lr=weight,
            dampening=0.0,
            nesterov=False,
            maximize=True,
            is_first_step=False,
            found_inf=failure_flag,
        )

    def _prepare_momentum(self) -> None:
        """Fused SGD leaves its momentum uninitialised if its first step fails, so that starts at zero."""
        if isinstance(self._optimizer, torch.optim.SGD):
            for parameter in self._parameters:
                self._optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def state_dict(self) -> dict[str, Any]:
        """Return the state to resume from. "average" is `ema_model`, and "learning" is `model`."""
        return {
            "average": self.ema_model.state_dict(),
            "learning": {name: tensor.detach() for name, tensor in self._tensors.items()},
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`. The constructor's `network` must have had the weights `state["average"]`."""
        for name, tensor in self._tensors.items():
            tensor.copy_(state["learning"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        for group in self._optimizer.param_groups:
            group["fused"] = True  # A saved state overwrites this, and its SGD may not have been fused.
        self._prepare_momentum()
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _build_optimizer(tensors: dict[str, Tensor], recipe: Recipe, process_count: int) -> torch.optim.Optimizer:
    """Group the parameters by peak learning rate and weight decay. Biases and norms have no decay."""
    peak_lr = recipe.learning_rate * math.sqrt(process_count)  # Square-root scaling with the batch size.
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            lr = peak_lr * (recipe.trunk_rate if name.startswith("trunk.") else 1)
            decay = recipe.weight_decay * (tensor.ndim > 1)
            group = groups.setdefault((lr, decay), {"params": [], "peak": lr, "weight_decay": decay})
            group["params"].append(tensor)
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups.values(), betas=(MOMENTUM, 0.99), fused=True)
    return torch.optim.SGD(groups.values(), momentum=MOMENTUM, fused=True)


def _backpropagate_batch(
    objective: nn.Module,
    config: ModelConfig,
    context: DistributedContext,
    scaler: torch.GradScaler,
    *inputs: Tensor,
) -> Tensor:
    """Set the parameters' gradients for one batch on the device, and return its losses."""
    frames, boxes, labels, ignored, *regions = inputs
    ground_truth = BatchGroundTruth(boxes, labels, ignored)
    with context.autocast():
        losses = objective(normalize_frames(frames, config), ground_truth, *regions)
    scaler.scale(losses.sum()).backward()
    return losses.detach()
