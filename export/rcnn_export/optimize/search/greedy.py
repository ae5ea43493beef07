"""Greedy search: tries the candidate with the largest estimated saving on top of those already accepted."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rcnn_export.optimize.evaluation.accuracy import AccuracyEvaluator, Baseline
from rcnn_export.optimize.evaluation.latency import LatencyEstimator, LatencyMeter, compute_layer_costs
from rcnn_export.optimize.evaluation.scoring import AccuracyResult
from rcnn_export.optimize.graph import Graph
from rcnn_export.optimize.search.candidate_builder import CandidateBuilder, Plan
from rcnn_export.optimize.search.candidates import Candidate, CandidateGenerator
from rcnn_runtime.errors import get_first_line
from rcnn_runtime.log import log

MIN_ESTIMATED_SAVING = 0.015
MIN_SPEEDUP = 1.015
"""A smaller speedup is within the noise of a timing."""
FULL_BUDGET_SPEEDUP, MIN_BUDGET_FRACTION = 1.06, 0.5
"""A smaller speedup may use only a fraction of the budget: the margin on unseen images is worth more."""
RETRY_SPEEDUP = 1.2
MAX_FAILURES = 2
"""A parameter is abandoned after this many consecutive rejections."""
BUDGET_LOG_SPEEDUP = math.log(3)
"""Steps are deferred if at their rate the whole budget would give less than a threefold speedup."""
RECOVERABLE_BUDGETS = 1.5
"""Steps are distilled together while their added AP drops sum to at most this many budgets."""
MAX_ROUNDS, MIN_ROUND_SECONDS = 3, (180, 30)
"""The time for distillation is split into rounds, with this minimum on the CPU and on a GPU."""
UNTRAINABLE_PARAMETERS = ("proposals", "skipped", "rare_anchors")
"""These remove proposals, which no training on the source's outputs brings back."""

# A step's outcome, as reports spell it.
SOURCE, ACCEPTED, DEFERRED, REVERTED, FAILED = "source", "taken", "put off", "undone", "failed"
NOT_FASTER, OVER_BUDGET, LOW_SPEEDUP, NOT_IMPROVED = "not faster", "over budget", "not worth it", "no better"


@dataclass(frozen=True)
class Step:
    """The result of trying one candidate.

    Attributes:
        seconds: The time per frame.
        speedup: Relative to the model that the step started from.
        accuracy: None if the step was not faster, and so not evaluated.
        added_drop: The estimated AP drop, relative to the model that the step started from.
    """

    title: str
    outcome: str
    seconds: float
    speedup: float
    accuracy: AccuracyResult | None
    plan: Plan
    added_drop: float = 0


@dataclass
class GreedySearch:
    """Searches for the fastest plan that loses at most `max_drop` AP points.

    `on_step` is called with each step. After `run_search`, `steps` has every step that was tried, and
    `accepted` has the accepted ones with their graphs. Both start with the source. `final_accuracy` is that
    of the last graph, on the timed backend.
    """

    builder: CandidateBuilder
    evaluator: AccuracyEvaluator
    latency: LatencyMeter | LatencyEstimator
    timing_frames: list[np.ndarray]
    max_drop: float
    on_step: Callable[[Step], None]

    def __post_init__(self) -> None:
        seconds = self.latency.time_source(self.builder.source, self.timing_frames)
        self.final_accuracy = self.evaluator.evaluate_graph(self.builder.source)
        plan = Plan(weight_bits=self.latency.weight_bits)
        self.steps = [Step("source", SOURCE, seconds, 1, self.final_accuracy, plan)]
        self.accepted: list[tuple[Step, Graph]] = [(self.steps[0], self.builder.source)]
        self._rejected: list[tuple[Candidate, Step]] = []
        self._candidates: dict[Plan, Candidate] = {}  # The last change of each accepted plan.
        self._baselines: list[Baseline | None] = []  # The evaluator's, before each accepted step.
        self._trial_seconds = 0.0  # The duration of the last evaluated step without distillation.
        self._distilled: dict[Plan, Graph] = {}  # The last round's result, which the next may train further.

    def run_search(self) -> None:
        """Try the candidates, retry those that were deferred, and revert those that fail the final check."""
        self.on_step(self.steps[0])
        self._try_new_candidates()
        for candidate, _ in self._list_retries(DEFERRED):
            self._try_candidates([candidate])
        reverted = []
        while not self._verify_last_step():
            reverted.append(self._revert_last_step())
        # Noise in the labels can fail several steps in a row for the fault of the first.
        for step in sorted(reverted[:-1], key=lambda step: -step.speedup):
            if (candidate := self._candidates[step.plan]).title in self._list_applicable_titles():
                self._try_and_verify([candidate])

    def run_distillation(self, seconds: float, device: str) -> None:
        """Spend about `seconds` on retrying rejected steps together, with the model trained on `device`.

        The steps that lose least AP for their gain come first. After a failure, half of them are left out,
        and a single one is trained further. After a success, their parameters' next values may follow.
        """
        deadline, max_count = time.monotonic() + seconds, math.inf
        round_count = int(np.clip(seconds // MIN_ROUND_SECONDS[device != "cpu"], 1, MAX_ROUNDS))
        overhead_seconds = 2 * self._trial_seconds  # A round is also timed, evaluated and verified.
        for remaining_rounds in range(round_count, 0, -1):
            retries = self._select_for_distillation(max_count)
            if not (retries or self._may_gain_accuracy()):
                return
            start = time.monotonic()
            round_seconds = (deadline - start) / remaining_rounds
            training_seconds = max(round_seconds - overhead_seconds, round_seconds / 2)
            if training_seconds <= 0:
                return
            step = self._try_and_verify([candidate for candidate, _ in retries], (training_seconds, device))
            overhead_seconds = max(time.monotonic() - start - training_seconds, 0)
            if not retries or (step.outcome in (FAILED, NOT_FASTER) and len(retries) == 1):
                return
            max_count = math.inf if step.outcome == ACCEPTED else max(len(retries) // 2, 1)
            if step.outcome == ACCEPTED:
                # A parameter's next value is assumed to gain and to lose as much as its last one.
                last_steps = {candidate.parameter: step for candidate, step in retries}
                for candidate in self._list_candidates():
                    if (
                        candidate.parameter in last_steps
                        and candidate.estimated_saving >= MIN_ESTIMATED_SAVING
                    ):
                        self._rejected.append((candidate, last_steps.pop(candidate.parameter)))

    def _try_and_verify(
        self, candidates: Sequence[Candidate], distillation: tuple[float, str] | None = None
    ) -> Step:
        step = self._try_candidates(candidates, distillation=distillation)
        return step if step.outcome != ACCEPTED or self._verify_last_step() else self._revert_last_step()

    def _verify_last_step(self) -> bool:
        """Return whether the best model is within the budget on the timed backend, with no margins."""
        step, graph = self.accepted[-1]
        assert step.accuracy
        accuracy = step.accuracy
        if isinstance(self.latency, LatencyMeter) and step.outcome != SOURCE:
            try:
                accuracy = self.evaluator.evaluate_backend(self.latency.open_candidate(graph), graph)
                accuracy = accuracy._replace(is_distilled=step.plan.distilled)
            except Exception as error:  # The backends share no base class.
                log.warning("Reverted %s: %s", step.title, get_first_line(error))
                return False
        if accuracy.final_bound > self.max_drop and step.outcome != SOURCE:
            log.info("Reverted %s: it loses %.2f AP in the final check.", step.title, accuracy.final_bound)
            return False
        self.final_accuracy = accuracy
        return True

    def _revert_last_step(self) -> Step:
        """Remove the last entry of `accepted`, and return its step, which is marked as reverted."""
        step, _ = self.accepted.pop()
        self.steps[self.steps.index(step)] = reverted = replace(step, outcome=REVERTED)
        self.evaluator.baseline = self._baselines.pop()
        if not step.plan.distilled:
            self._rejected.append((self._candidates[step.plan], reverted))
        return reverted

    def _try_new_candidates(self) -> None:
        failure_counts: Counter[str] = Counter()
        tried_titles: set[str] = set()
        retried_titles: set[str] = set()
        candidates = self._list_candidates()
        while True:
            next_by_parameter: dict[str, Candidate] = {}
            for candidate in candidates:
                if failure_counts[candidate.parameter] < MAX_FAILURES and candidate.title not in tried_titles:
                    next_by_parameter.setdefault(candidate.parameter, candidate)
            best = max(next_by_parameter.values(), key=lambda entry: entry.estimated_saving, default=None)
            if best is None or best.estimated_saving < MIN_ESTIMATED_SAVING:
                return
            tried_titles.add(best.title)
            step = self._try_candidates([best], may_defer=True)
            if step.outcome != ACCEPTED:
                failure_counts[best.parameter] += MAX_FAILURES if self._is_exhausted(best, step) else 1
                continue
            failure_counts[best.parameter], candidates = 0, self._list_candidates()
            for candidate, step in self._rejected:
                if candidate.title not in retried_titles and self._should_retry(step):
                    retried_titles.add(candidate.title)
                    tried_titles.remove(candidate.title)
                    failure_counts[candidate.parameter] = 0

    def _list_candidates(self) -> list[Candidate]:
        step, graph = self.accepted[-1]
        costs = compute_layer_costs(graph, self.timing_frames[0])
        return list(
            CandidateGenerator(self.builder, step.plan, graph, costs, uses_bf16=self.latency.uses_bf16)
        )

    def _list_applicable_titles(self) -> set[str]:
        return {candidate.title for candidate in self._list_candidates()}

    def _should_retry(self, step: Step) -> bool:
        """Return whether `step` has a large speedup and failed only by the margin, or would now fit."""
        best_accuracy = self.accepted[-1][0].accuracy
        if not (step.accuracy and best_accuracy):
            return False
        if step.outcome == OVER_BUDGET and step.speedup >= FULL_BUDGET_SPEEDUP:
            margin = step.accuracy.search_bound - step.accuracy.estimate.points
            if best_accuracy.estimate.points + step.added_drop + margin <= self.max_drop:
                return True
        return step.accuracy.estimate.points <= self.max_drop and step.speedup >= RETRY_SPEEDUP

    def _is_exhausted(self, candidate: Candidate, step: Step) -> bool:
        """Return whether the parameter's next value must fail too: only int8's values get milder."""
        if candidate.parameter.startswith("int8"):
            return step.outcome == NOT_FASTER
        return step.accuracy is not None and step.accuracy.estimate.points > self.max_drop

    def _list_retries(self, *outcomes: str) -> list[tuple[Candidate, Step]]:
        """Return each parameter's first applicable rejection with one of `outcomes`, fastest first."""
        applicable_titles = self._list_applicable_titles()
        retries: dict[str, tuple[Candidate, Step]] = {}
        for candidate, step in self._rejected:
            if step.outcome in outcomes and candidate.title in applicable_titles:
                retries.setdefault(candidate.parameter, (candidate, step))
        return sorted(retries.values(), key=lambda retry: -retry[1].speedup)

    def _select_for_distillation(self, max_count: float) -> list[tuple[Candidate, Step]]:
        """Return the rejections with the least drop per gain: one, or up to `RECOVERABLE_BUDGETS`."""
        retries = self._list_retries(OVER_BUDGET, LOW_SPEEDUP, REVERTED)
        retries.sort(key=lambda retry: max(retry[1].added_drop, 0) / math.log(retry[1].speedup))
        selected, total_drop = list[tuple[Candidate, Step]](), 0.0
        for candidate, step in retries:
            if candidate.parameter not in UNTRAINABLE_PARAMETERS and len(selected) < max_count:
                total_drop += max(step.added_drop, 0)
                if not selected or total_drop <= RECOVERABLE_BUDGETS * self.max_drop:
                    selected.append((candidate, step))
        return selected

    def _may_gain_accuracy(self) -> bool:
        """Return whether the best model differs from the source, and has not been distilled."""
        return len(self.accepted) > 1 and not self.accepted[-1][0].plan.distilled

    def _try_candidates(
        self,
        candidates: Sequence[Candidate],
        *,
        may_defer: bool = False,
        distillation: tuple[float, str] | None = None,
    ) -> Step:
        """Time `candidates` together, evaluate them if they are faster, and record the step.

        `distillation` is the seconds and the device to train the result with.
        """
        start, best_step, changes_speed = time.monotonic(), self.accepted[-1][0], bool(candidates)
        assert best_step.accuracy
        changes = {candidate.parameter: candidate.value for candidate in candidates}
        plan = replace(best_step.plan, distilled=bool(distillation), **changes)
        title = ", ".join([candidate.title for candidate in candidates] + ["distilled"] * plan.distilled)
        seconds, speedup, outcome, accuracy, added_drop = best_step.seconds, 1.0, NOT_FASTER, None, 0.0
        try:
            if changes_speed:
                seconds = self.latency.time_candidate(self.builder.build_graph(plan, refit=False))
            if (speedup := best_step.seconds / seconds) >= MIN_SPEEDUP or not changes_speed:
                graph = self._distilled.pop(plan, None) or self.builder.build_graph(plan)
                if distillation:
                    self.builder.distill_graph(graph, plan, *distillation)
                    self._distilled = {plan: graph.copy()}
                accuracy = self.evaluator.evaluate_graph(graph)._replace(is_distilled=plan.distilled)
                added_drop = accuracy.estimate.points - best_step.accuracy.estimate.points
                outcome = self._decide_outcome(
                    accuracy, added_drop, speedup if changes_speed else None, may_defer
                )
                if not distillation:
                    self._trial_seconds = time.monotonic() - start
        except Exception as error:  # NumPy, torch and the backends share no base class.
            log.warning("Skipped %s: %s", title, get_first_line(error))
            outcome = FAILED

        step = Step(title, outcome, seconds, speedup, accuracy, plan, added_drop)
        if accuracy and outcome == ACCEPTED:
            self.accepted.append((step, graph))
            self._baselines.append(self.evaluator.baseline)
            # Later steps are built from the source, so a distilled model's gain would not carry over to them.
            if accuracy.contradicts_pseudo_labels and not distillation:
                self.evaluator.set_baseline(graph, accuracy.estimate)
            if changes_speed:
                self._candidates[plan] = candidates[0]
                self.latency.accept_candidate()
        elif not distillation:
            self._rejected.append((candidates[0], step))
        self.steps.append(step)
        self.on_step(step)
        return step

    def _decide_outcome(
        self, accuracy: AccuracyResult, added_drop: float, speedup: float | None, may_defer: bool
    ) -> str:
        """Return the outcome of an evaluated step. `speedup` is None for distillation alone."""
        if accuracy.search_bound > self.max_drop:
            return OVER_BUDGET
        if speedup is None:
            return NOT_IMPROVED if added_drop >= 0 else ACCEPTED
        budget_fraction = np.interp(speedup, (MIN_SPEEDUP, FULL_BUDGET_SPEEDUP), (MIN_BUDGET_FRACTION, 1))
        if added_drop > 0 and accuracy.search_bound > self.max_drop * budget_fraction:
            return LOW_SPEEDUP
        allowed_drop = self.max_drop * math.log(speedup) / BUDGET_LOG_SPEEDUP
        return DEFERRED if may_defer and added_drop - accuracy.estimate.error > allowed_drop else ACCEPTED
