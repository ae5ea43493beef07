"""The training strategies of R-CNN, SPP-net and Fast R-CNN."""

import time
from typing import Any, cast

import numpy as np
import torch

from rcnn_train.model.region_based.networks import RegionNetwork, SvmHead
from rcnn_train.ops.selective_search import selective_search
from rcnn_train.training.batches import BatchSource
from rcnn_train.training.networks import ALL_PREFIXES
from rcnn_train.training.optimizer_step import StageTask
from rcnn_train.training.strategies import calibration
from rcnn_train.training.strategies.linear import ClassSvms, fit_regressors, make_regression_buffer
from rcnn_train.training.strategies.mining import MiningStep, WholeImageSource
from rcnn_train.training.strategies.objective import RegionObjective
from rcnn_train.training.strategies.stages import Stage, StepRunner, TrainingStrategy

FINE_TUNING, POSITIVES, MINING, CALIBRATION = range(4)


class FastRCNNStrategy(TrainingStrategy):
    """Fast R-CNN's single stage."""

    def make_task(self, stage: int) -> StageTask:
        """Train the whole network on selective search's regions."""
        return StageTask(ALL_PREFIXES, RegionObjective)

    def measure_search_seconds(self) -> float:
        """Time selective search on the first training image."""
        image, start_time = self.dataset.read_image(0), time.monotonic()
        if image is not None:
            selective_search(image, self.run_config.model, cache=False)
        return time.monotonic() - start_time


class SvmStrategy(FastRCNNStrategy):
    """The three stages of R-CNN and SPP-net, and a fourth that calibrates their scores.

    1. Fine-tuning with a softmax classifier, which gets half of a time limit.
    2. One pass collects fc7's features of the labelled boxes, which are the SVMs' positives.
    3. One pass mines hard negatives and refits the SVMs. It also collects pool5's features of regions near a
       box, from which each class's ridge regression is solved. At inference, NMS precedes that regression.
    4. The finished detector runs on a few training images, and Platt scaling calibrates each SVM's output.

    A full pool discards its easiest negatives, or examples of the commonest classes.
    """

    stages = (
        Stage("Fine-tuning", 0.5),
        Stage("The SVMs' positives", 0.25, is_inference=True),
        Stage("Hard negatives and box regression", 0.75, is_inference=True),
        Stage("Calibrating the scores", is_inference=True),
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reset_buffers()
        self._calibration_rows = [np.zeros((0, 3))]

    def make_task(self, stage: int) -> StageTask:
        """Fine-tune with a softmax classifier. SPP-net trains nothing before its pooling."""
        backbone = ("trunk.",) if self.run_config.model.system == "rcnn" else ()
        return StageTask((*backbone, "head.fcs.", "head.logits."), RegionObjective)

    def make_step_runner(self, stage: int) -> StepRunner:
        """After fine-tuning, the steps only collect examples."""
        if stage == FINE_TUNING:
            return super().make_step_runner(stage)
        network = cast(RegionNetwork, self.network.to(self.context.device))
        if stage == CALIBRATION:
            return calibration.CalibrationStep(network, self._make_images(stage), self._calibration_rows)
        return MiningStep(network, self.context, self._svms, self._examples if stage == MINING else None)

    def make_batch_source(self, stage: int) -> BatchSource:
        """After fine-tuning, each batch is one image without augmentation."""
        return super().make_batch_source(stage) if stage == FINE_TUNING else self._make_images(stage)

    def finish_stage(self, stage: int) -> None:
        """Fit the linear models after mining, and calibrate the SVMs at the end."""
        if stage == MINING:
            self._fit_linear_models()
            self._reset_buffers()
        elif stage == CALIBRATION:
            calibration.calibrate_svms(cast(SvmHead, self.network.head), np.vstack(self._calibration_rows))

    def state_dict(self) -> dict[str, Any]:
        """Return the SVMs and all collected examples, as tensors."""
        arrays = self._svms.state_dict() | self._examples.state_dict("regression ")
        return _to_tensors(arrays | {"judged": np.vstack(self._calibration_rows)})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        self._svms.load_state_dict(arrays)
        self._examples.load_state_dict(arrays, "regression ")
        self._calibration_rows = [arrays.get("judged", np.zeros((0, 3)))]

    def _make_images(self, stage: int) -> WholeImageSource:
        config, count = self.run_config.model, len(self.dataset)
        if stage == CALIBRATION:
            count = max(calibration.MIN_IMAGES, calibration.IMAGES_PER_CLASS * len(self.dataset.class_names))
        return WholeImageSource(self.dataset, config, self.context, count, search=stage == MINING)

    def _reset_buffers(self) -> None:
        head = self.network.head
        self._svms = ClassSvms(head.logits.in_features, head.logits.out_features, self.recipe.svm_c)
        self._examples = make_regression_buffer(head.fc_input_size)

    def _fit_linear_models(self) -> None:
        svms = self._svms
        svms.fit_classes()
        weight, bias = fit_regressors(self._examples, len(svms.bias), self.recipe.ridge_lambda)
        state = {"svm.weight": svms.weight, "svm.bias": svms.bias}
        state |= {"deltas.weight": weight, "deltas.bias": bias}
        self.network.head.load_state_dict(_to_tensors(state), strict=False)


def _to_tensors(arrays: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
