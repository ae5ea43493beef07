"""A run directory: its config, the state to resume from, and its results. Every write is atomic."""

import csv
import json
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from rcnn_runtime.errors import RcnnError
from rcnn_runtime.models.config import ModelConfig, validate_fields
from rcnn_runtime.system.atomic_write import write_atomically
from rcnn_train.evaluation import Evaluation
from rcnn_train.training.options import TrainOptions
from rcnn_train.training.presets import Recipe

VERSION = 2
TEMPORARY_FILES = ".*.partial.*"


class RunConfig(BaseModel):
    """The content of run.json: everything that is decided before the first step."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: int = VERSION
    request: TrainOptions
    arch: str | None
    model: ModelConfig
    recipe: Recipe
    epochs: int | None
    processes: int
    fingerprint: str
    precision: str = "auto"
    """As the user gave it."""
    split_roles: str | None = None
    """`TrainingData.roles`. None in a run of the first release, whose split is computed again."""
    training_images: str | None = None
    """The record for the model's metadata. It includes that of the model that is fine-tuned."""


class RunDirectory:
    """The files of the run in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path, self.report_path, self._lock_path = path, path / "evaluation.json", path / ".lock"
        self.best_model, self.last_model = path / "best.safetensors", path / "last.safetensors"
        self.error_report = path / "report"
        self._config_path, self._state_path = path / "run.json", path / "resume.state"

    @property
    def is_finished(self) -> bool:
        """Whether the report exists. It is written last."""
        return self.report_path.exists()

    def read_config(self, *, resume: bool) -> RunConfig | None:
        """Return the config of the run to resume, or None if a new run can use the directory.

        Raises:
            RcnnError: The directory has other content, or has a run and `resume` is false.
        """
        if not self._config_path.exists():
            if self.path.exists() and (not self.path.is_dir() or self._list_contents()):
                raise RcnnError(f"{self.path} already exists and holds no run: give a new directory as --out")
            return None
        if not resume:
            resume_hint = "" if self.is_finished else "add --resume to continue it, or "
            raise RcnnError(f"{self.path} already holds a run: {resume_hint}choose another --out")
        try:
            fields = json.loads(self._config_path.read_bytes())
            if fields["version"] > VERSION:
                raise RcnnError(f"{self._config_path} is from a newer rcnn-edge: upgrade")
        except (ValueError, TypeError, KeyError) as error:
            raise RcnnError(f"{self._config_path} is damaged") from error
        return validate_fields(RunConfig, fields, self._config_path)

    def open_existing(self, stack: ExitStack, resume: bool) -> RunConfig | None:
        """Like `read_config`, but first lock an unfinished run until `stack` closes."""
        if self.read_config(resume=resume) is None:
            return None
        if not self.is_finished:
            self._acquire_lock(stack)
        return self.read_config(resume=resume)

    def create_directory(self, stack: ExitStack) -> None:
        """Create the directory of a new run, and lock it until `stack` closes."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire_lock(stack)
        self.read_config(resume=False)  # Another run may have started here since the first check.

    def write_config(self, run_config: RunConfig) -> None:
        """Write run.json, and delete the temporary files of a killed process."""
        for path in list(self.path.glob(TEMPORARY_FILES)):
            path.unlink()
        _write_json(self._config_path, run_config.model_dump(mode="json", by_alias=True))

    def save_state(self, state: dict[str, Any]) -> None:
        """Write the training `state` that `load_state` returns."""
        # Through a file object, so that a full disk is an OSError.
        with write_atomically(self._state_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"version": VERSION, **state}, file)

    def load_state(self) -> dict[str, Any] | None:
        """Return the saved training state, or None if the run ended before it saved any."""
        path = self._state_path
        if not path.exists():
            if model := next(filter(Path.exists, (self.best_model, self.last_model)), None):
                raise RcnnError(f"{path} is missing, so this run cannot resume: restart with --from {model}")
            return None
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise RcnnError(f"{path} is damaged: start a new run with --from {self.best_model}") from error

    def write_metrics(self, history: Sequence[dict[str, float]]) -> None:
        """Write metrics.csv, with one row for each epoch in `history`."""
        with write_atomically(self.path / "metrics.csv") as path, path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(history[0])
            writer.writerows([round(value, 6) for value in row.values()] for row in history)

    def write_report(self, report: dict[str, Any]) -> None:
        """Write evaluation.json, which marks the run as finished, and delete the training state."""
        _write_json(self.report_path, report)
        self._state_path.unlink(missing_ok=True)

    def load_scores(self) -> Evaluation:
        """Read the validation scores of a finished run."""
        try:
            return Evaluation.from_json(json.loads(self.report_path.read_bytes()))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RcnnError(f"{self.report_path} is damaged") from error

    def _acquire_lock(self, stack: ExitStack) -> None:
        try:
            stack.enter_context(FileLock(self._lock_path).acquire(timeout=0))
        except Timeout:
            raise RcnnError(f"another process is training in {self.path}") from None

    def _list_contents(self) -> set[Path]:
        return set(self.path.iterdir()) - {self._lock_path, *self.path.glob(TEMPORARY_FILES)}


def _write_json(path: Path, document: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=2) + "\n", encoding="ascii")
