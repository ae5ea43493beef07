"""A run is one or more stages, each with its own optimiser, learning-rate decay and fraction of the time."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from rcnn_train.data import Dataset
from rcnn_train.device import move_network
from rcnn_train.model import FasterRCNN, Network
from rcnn_train.model.folding import fold_norms
from rcnn_train.training.batches import Batch, BatchSource
from rcnn_train.training.distributed import DistributedContext
from rcnn_train.training.networks import ALL_PREFIXES
from rcnn_train.training.objective import Objective
from rcnn_train.training.optimizer_step import OptimizerStep, StageTask
from rcnn_train.training.run_directory import RunConfig

SHARED_PREFIXES = ("trunk.", "pyramid.")


class Stage(NamedTuple):
    """One stage of a strategy."""

    title: str
    time_fraction: float = 1.0
    """Of the time that is left when it starts."""
    is_inference: bool = False
    """Whether it runs the network once on each image, and does not train it for the run's epochs."""


class StepRunner(Protocol):
    """What the training loop calls in a stage. `OptimizerStep` documents the members."""

    failed_step_count: int

    def run_step(self, batch: Batch, step: int, progress: float) -> list[float]:
        """Process `batch`, and return its four losses."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to resume from, with the network's weights under "average"."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`."""


class TrainingStrategy:
    """The stages that train `network` on `dataset`, and the state between them. This base is joint training.

    Each method's `stage` is an index into `stages`.
    """

    stages: Sequence[Stage] = (Stage("The whole network"),)

    def __init__(
        self, run_config: RunConfig, network: Network, dataset: Dataset, context: DistributedContext
    ) -> None:
        self.run_config, self.network, self.dataset, self.context = run_config, network, dataset, context
        self.recipe, self.seed = run_config.recipe, run_config.request.seed or 0

    def make_task(self, stage: int) -> StageTask:
        """Return the tensors that `stage` trains, and its objective."""
        return StageTask(ALL_PREFIXES, partial(Objective, exact=self.run_config.request.schedule == "exact"))

    def make_step_runner(self, stage: int) -> StepRunner:
        """Return what processes the batches of `stage`."""
        task = self.make_task(stage)
        return OptimizerStep(self.network, self.recipe, self.context, self.seed + stage, task)

    def make_batch_source(self, stage: int) -> BatchSource:
        """Return this process's batches for `stage`."""
        shard = {"rank": self.context.rank, "process_count": self.context.process_count}
        return BatchSource(self.dataset, self.run_config.model, self.recipe, seed=self.seed + stage, **shard)

    def finish_stage(self, stage: int) -> None:
        """Called once, after the last step of `stage`."""

    def measure_search_seconds(self) -> float:
        """Return the time of selective search for an image that is not in its cache."""
        return 0.0

    def state_dict(self) -> dict[str, Any]:
        """Return the state that passes between stages."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`. The network already has the weights that were saved with it."""


class AlternatingStrategy(TrainingStrategy):
    """The four steps of Ren et al. The first two train separate networks from the same initial weights."""

    stages = (
        Stage("The RPN, with layers of its own", 1 / 4),
        Stage("The detector, on that RPN's proposals", 1 / 3),
        Stage("The RPN, on the detector's layers", 1 / 2),
        Stage("The box head"),
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The backbone and FPN of whichever of the two networks is not being trained.
        self._idle_weights = self._copy_shared_weights()

    def make_task(self, stage: int) -> StageTask:
        """Train the RPN in stages 0 and 2, and the box head in 1 and 3. From 2 on, the rest is frozen."""
        prefixes = (*(SHARED_PREFIXES if stage < 2 else ()), "head." if stage % 2 else "rpn.")
        proposer = None
        if stage == 1:
            rpn_network = copy.deepcopy(cast(FasterRCNN, self.network))
            rpn_network.load_state_dict(self._idle_weights, strict=False)
            proposer = move_network(fold_norms(rpn_network), self.context.device)
        objective = partial(Objective, rpn="rpn." in prefixes, head="head." in prefixes, proposer=proposer)
        return StageTask(prefixes, objective)

    def finish_stage(self, stage: int) -> None:
        """After stage 0, swap the trained backbone and FPN for the initial ones."""
        if stage == 0:
            initial_weights, self._idle_weights = self._idle_weights, self._copy_shared_weights()
            self.network.load_state_dict(initial_weights, strict=False)
        else:
            self._idle_weights = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the weights of the network that is not being trained."""
        return self._idle_weights

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._idle_weights = state

    def _copy_shared_weights(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        return {key: state[key].to("cpu", copy=True) for key in state if key.startswith(SHARED_PREFIXES)}
