"""A run's trials and evaluations: when they are due, what they may cost, and what they found."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.experience.camera import Camera
from torchpolicy.experience.evaluation import Evaluation, Evaluator
from torchpolicy.runs import cadence, checkpoints
from torchpolicy.runs.board import Board
from torchpolicy.runs.record import Record
from torchpolicy.training.callbacks import Metrics

log = logging.getLogger(__name__)
Writer = Callable[[int, Metrics], None]


@dataclass
class Budget:
    """With `eval.every=null`, evaluation during a run takes fewer steps than its training."""

    spent: int = 0
    expected: int = 0  # of the next evaluation
    last_due: int = 0  # the step at which one was last made or skipped

    def allowance(self, steps: int, total_steps: int) -> float:
        """0 if the next evaluation is to be skipped. It leaves as much again for the final one."""
        allowance = min(steps - self.spent, (total_steps - self.spent - 1) // 2)
        return allowance if self.expected <= allowance else 0


@dataclass
class Assessment:
    path: Path
    algorithm: Algorithm
    evaluator: Evaluator
    trial_evaluator: Evaluator | None  # in training's env, if evaluation's is held out
    camera: Camera | None
    record: Record
    budget: Budget
    borrows_env: bool  # from training, between its episodes

    def __post_init__(self) -> None:
        self._policy, self._config = self.algorithm.policy, self.algorithm.config
        self._stop, self._trials = self.algorithm.setup.stop, self.algorithm.trials
        last = max(self.record.eval_at_step or 0, self.budget.last_due)
        self._evaluations = cadence.of_evaluations(self._config, last)
        self._plan()
        self.plays = bool(self._trials or self._config.eval.episodes)
        # The best checkpoint may be newer than the one that this resumes from.
        if (best := checkpoints.best_return(self.path)) is not None:
            self.record.best_eval_return = best

    @property
    def steps(self) -> int:
        """Taken in this process."""
        others = self.trial_evaluator, self.camera.evaluator if self.camera else None
        return self.evaluator.steps + sum(each.steps for each in others if each)

    def _plan(self) -> None:
        """`next` is the training step at which something is due."""
        self.next = min(
            self._evaluations.next, self._trials.next if self._trials else cadence.NEVER
        )

    def is_due(self) -> bool:
        return self.algorithm.steps >= self.next and not self.algorithm.busy

    def run(self, write: Writer, board: Board, final: bool) -> Metrics | None:
        """The evaluation's metrics, if there was one."""
        steps, metrics = self.algorithm.steps, None
        if self._trials is not None and (final or steps >= self._trials.next):
            self._trials.run(self.trial_evaluator or self.evaluator, steps, self._stop, write)
        if (final or self._evaluations.passed(steps)) and self._config.eval.episodes:
            metrics = self._evaluate(board, not final and self._config.eval.every is None)
        self._plan()
        if metrics is not None:
            write(steps, metrics)
        return metrics

    def reason_to_stop(self) -> str | None:
        """After an evaluation."""
        settings, mean = self._config.eval, self.record.eval_return_mean
        if settings.stop_at is not None and mean is not None and mean >= settings.stop_at:
            return "eval.stop_at"
        waited = self.record.evaluations_since_best
        return "eval.patience" if waited >= (settings.patience or math.inf) else None

    def _evaluate(self, board: Board, on_a_budget: bool) -> Metrics | None:
        config, steps, budget = self._config, self.algorithm.steps, self.budget
        allowance = budget.allowance(steps, config.total_steps) if on_a_budget else math.inf
        evaluation, metrics, before = None, None, self.evaluator.steps
        if allowance:
            with self._policy.using(self.algorithm.released()):
                evaluation = self.evaluator.run(config.eval.episodes, self._stop, budget=allowance)
                if evaluation is not None:
                    metrics = self._report(board, evaluation)
        # A resume makes a stopped one again, unless that would reset training's env once more.
        if evaluation is None and self._stop.signal and not self.borrows_env:
            return None
        budget.last_due, used = steps, self.evaluator.steps - before
        if on_a_budget and allowance:
            budget.spent += used
            likely = self.evaluator.likely_cost(config.eval.episodes)
            budget.expected = used if evaluation else max(2 * used, likely)
        return metrics

    def _report(self, board: Board, evaluation: Evaluation) -> Metrics:
        record, steps = self.record, self.algorithm.steps
        if evaluation.cut:
            log.warning("%d episodes were cut at eval.max_steps.", evaluation.cut)
        mean, length = evaluation.mean, float(np.mean(evaluation.lengths))
        record.eval_at_step, record.eval_return_mean = steps, mean
        record.eval_return_std = evaluation.std
        record.eval_episodes, record.eval_episodes_cut = len(evaluation.returns), evaluation.cut
        if self.camera is not None:
            board.clip(steps, "eval/video", *self.camera.clip())
        is_better = record.best_eval_return is None or mean > record.best_eval_return
        record.evaluations_since_best = 0 if is_better else record.evaluations_since_best + 1
        if record.best_eval_return is None or mean >= record.best_eval_return:
            record.best_eval_return = mean
            if not self.algorithm.validates:
                best = self._policy.state() | {"eval_return": mean}
                checkpoints.write(checkpoints.path_in(self.path, "best"), best)
        return {"eval/return": mean, "eval/length": length}
