"""The one training loop: advance the algorithm, and log, evaluate and save when it is time."""

import logging
import math
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from torchpolicy.config.composition import Job
from torchpolicy.config.flat import flatten, typed_values
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import DivergedError, UserError
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs import checkpoints
from torchpolicy.runs.board import Board
from torchpolicy.runs.progress import Progress
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.training import cadence
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.evaluation import Budget, Evaluation, Evaluator
from torchpolicy.training.filming import Camera
from torchpolicy.training.gate import Gate, using
from torchpolicy.training.signals import StopRequest

log = logging.getLogger(__name__)


@dataclass
class Record:
    """What a run has done so far. It is saved with each checkpoint, and ends up in result.json."""

    steps: int = 0  # env steps, or samples
    updates: int = 0
    eval_env_steps: int = 0
    resume_env_steps: int = 0
    eval_at_step: int | None = None
    eval_return_mean: float | None = None
    eval_return_std: float | None = None
    eval_episodes: int = 0
    eval_episodes_cut: int = 0  # of those, how many had not ended at `eval.max_steps`
    best_eval_return: float | None = None
    train_seconds: float = 0.0  # collection, learning and logging
    wall_seconds: float = 0.0

    @property
    def rate(self) -> float:
        return self.steps / self.train_seconds if self.train_seconds else 0.0


@dataclass
class Loop:
    job: Job
    policy: TorchPolicy
    algorithm: Algorithm
    evaluator: Evaluator | None  # cloning may have no env
    camera: Camera | None
    gate: Gate | None
    shared_env: SyncEnvs | None  # training's, if evaluation must borrow it
    record: Record
    budget: Budget
    stop: StopRequest
    began: float  # the clock's reading when this process started on the run

    def __post_init__(self) -> None:
        self.path = self.job.path
        self._wall_origin = self.began - self.record.wall_seconds
        self._earlier_eval_steps = self.record.eval_env_steps
        self._other_weights = ExitStack()  # in use while the released ones are evaluated
        self._final_state: dict[str, Any] | None = None

    def run(self) -> None:
        config, algorithm, record = self.policy.config, self.algorithm, self.record
        start = algorithm.steps
        self._logged_at = start - algorithm.busy
        self._logs = cadence.of_logs(config, self._logged_at)
        last_due = max(record.eval_at_step or 0, self.budget.last_due)
        self._evaluations = cadence.of_evaluations(config, last_due)
        self._trials = cadence.of_trials(config, self.gate.tried_at if self.gate else 0)
        # The best checkpoint may be newer than the one that this resumes from.
        with suppress(UserError, KeyError):
            best = checkpoints.read(checkpoints.find(self.path, "best"))
            record.best_eval_return = best["eval_return"]
        first_step = self._logged_at + 1 if start else 0
        with ExitStack() as stack:
            self._board = stack.enter_context(closing(Board(self.path, first_step)))
            if not start:
                self._describe()
            progress = Progress(start, config.total_steps, algorithm.unit)
            self._progress = stack.enter_context(closing(progress))
            self.save()
            self._clock, self._logged_seconds = time.perf_counter(), record.train_seconds
            self._train()
            self._count_time()  # before the workers take their time to exit
            algorithm.finish()
            self._clock = time.perf_counter()
            self._log()
            if record.eval_at_step != algorithm.steps and not self.stop.signal:
                if self.shared_env is not None:  # evaluation is about to end its episode
                    self._final_state = algorithm.state()
                self.save()  # a failing evaluation must not cost the training
                if self.gate is not None and self.gate.tried_at != algorithm.steps:
                    self._try()
                self._evaluate(self.gate.weights if self.gate else algorithm.best_weights)
            self._progress.update(algorithm.steps, record.rate)
            self.save()

    def _train(self) -> None:
        config, algorithm = self.policy.config, self.algorithm
        saves = cadence.of_checkpoints(config, algorithm.steps)
        pauses = [saves]
        if self.shared_env is None:
            pauses += [self._evaluations, self._trials]
        else:
            self.shared_env.between_episodes = self._assess_between_episodes
        while (algorithm.steps < config.total_steps or algorithm.busy) and not (
            algorithm.stopped_early or self.stop.signal
        ):
            assesses = self.shared_env is None and self._assessment_is_due()
            if assesses or saves.due(algorithm.steps):
                with algorithm.paused():
                    self._log()
                    if assesses:
                        self._assess()
                    if saves.passed(algorithm.steps):
                        self.save()
                self._progress.update(algorithm.steps, self.record.rate)
                self._clock = time.perf_counter()
                if self.stop.signal:  # a resume must find what was cut short still due
                    return
            elif self._logs.due(algorithm.steps) and not algorithm.busy:
                self._log()
                if self.shared_env is None or not self._assessment_is_due():
                    self._progress.update(algorithm.steps, self.record.rate)
            algorithm.advance(min([config.total_steps, *(each.next for each in pauses)]))

    def _assessment_is_due(self) -> bool:
        steps = self.algorithm.steps
        evaluates = self._evaluations.due(steps) and not self.algorithm.busy
        return evaluates or self._trials.due(steps) or self._needs_a_bar()

    def _assess(self) -> None:
        steps = self.algorithm.steps
        self._set_the_bar()
        if self._trials.passed(steps):
            self._try()
        if not self.algorithm.busy and self._evaluations.passed(steps):
            released = self.gate.weights if self.gate else None
            self._evaluate(released, on_a_budget=self.policy.config.eval.every is None)

    def _assess_between_episodes(self) -> bool:
        """Whether the env may have been used."""
        if self.evaluator is None or not self._assessment_is_due():
            return False
        self._count_time()
        self._assess()
        self._progress.update(self.algorithm.steps, self.record.rate)
        self._clock = time.perf_counter()
        return self._trial_episodes > 0 or self.policy.config.eval.episodes > 0

    def _describe(self) -> None:
        config = self.policy.config
        flat = flatten(config.to_dict())
        always = ["env.id", "optimizer.lr", "seed", f"loss={config.loss.algorithm}"]
        name = f"{self.path.name} in {self.path.parent.name}"
        self._board.settings(name, typed_values([*always, *self.job.overrides], flat))

    def _needs_a_bar(self) -> bool:
        return self.gate is not None and self.gate.bar is None and self._trial_episodes > 0

    @property
    def _trial_episodes(self) -> int:
        settings = self.policy.config.fine_tune
        return settings.trial_episodes if settings else 0

    def _set_the_bar(self) -> None:
        """The clone's own trial."""
        if self.gate is not None and self._needs_a_bar():
            with self._other_weights:
                self._other_weights.enter_context(using(self.policy, self.gate.weights))
                self._play_a_trial(0)

    def _try(self) -> None:
        self._set_the_bar()
        self._play_a_trial(self.algorithm.steps)

    def _play_a_trial(self, steps: int) -> None:
        """Fine-tuning's, on other episodes than evaluation's."""
        if not self._trial_episodes or self.gate is None or self.evaluator is None:
            return
        seed = derive_seed(self.policy.config.seed, Stream.TRIALS)
        if trial := self.evaluator.run(self._trial_episodes, self.stop, seed=seed):
            score = float(np.mean(trial.returns))
            self._board.scalars(steps, {"fine_tune/trial_return": score})
            self.gate.judge(score, steps)

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.record.train_seconds += now - self._clock
        self._clock = now

    def _log(self) -> None:
        policy, record, steps = self.policy, self.record, self.algorithm.steps
        self._count_time()
        if steps == self._logged_at or self.algorithm.busy:
            return
        seconds = record.train_seconds - self._logged_seconds
        values = self.algorithm.statistics()
        values["time/steps_per_second"] = (steps - max(self._logged_at, 0)) / seconds
        values["model/var_norm"] = policy.updater.flat.norm().item()
        values["schedule/lr"] = policy.config.learning_rate(steps)
        values |= {f"schedule/{k}": v for k, v in policy.objective.coefficients(steps).items()}
        if policy.hooks is not None:
            values |= {tag: float(x) for tag, x in policy.hooks.statistics(policy).items()}
            policy.updater.follow_parameters()
        if "episode/return" in values and "return" not in self._progress.scores:
            for key in policy.config.env.log_info:
                if f"episode/{key}" not in values:
                    log.warning("env.log_info names %s, but the first episodes lacked it.", key)
        self._board.scalars(steps, values)
        self._logs.mark(steps)
        self._logged_at, self._logged_seconds = steps, record.train_seconds
        record.steps = steps
        for tag, name in (("episode/return", "return"), ("validation/loss", "validation")):
            self._progress.scores |= {name: values[tag]} if tag in values else {}
        self._count_time()

    def _evaluate(self, weights: Arrays | None, on_a_budget: bool = False) -> None:
        config, steps, evaluator = self.policy.config, self.algorithm.steps, self.evaluator
        if evaluator is None or not config.eval.episodes:
            return
        allowance = self.budget.allowance(steps, config.total_steps) if on_a_budget else math.inf
        evaluation, before = None, evaluator.steps
        with self._other_weights:
            self._other_weights.enter_context(using(self.policy, weights))
            if allowance:
                evaluation = evaluator.run(config.eval.episodes, self.stop, budget=allowance)
            if evaluation is not None:
                self._report(evaluation)
        # One that was stopped on a shared env is not made again, since that would reset the env.
        if evaluation is not None or not self.stop.signal or self.shared_env is not None:
            self.budget.last_due = steps
        if on_a_budget and self.budget.last_due == steps:
            used = evaluator.steps - before
            if evaluation is not None:
                self.budget.charge(used, needs=used)
            elif allowance:
                self.budget.charge(used, needs=max(2 * used, evaluator.likely_cost()))

    def _report(self, evaluation: Evaluation) -> None:
        record, steps = self.record, self.algorithm.steps
        if evaluation.cut:
            log.warning("%d episodes were cut at eval.max_steps.", evaluation.cut)
        mean, length = float(np.mean(evaluation.returns)), float(np.mean(evaluation.lengths))
        record.eval_at_step, record.eval_return_mean = steps, mean
        record.eval_return_std = float(np.std(evaluation.returns))
        record.eval_episodes, record.eval_episodes_cut = len(evaluation.returns), evaluation.cut
        self._progress.scores["eval"] = mean
        self._board.scalars(steps, {"eval/return": mean, "eval/length": length})
        if self.camera is not None:
            self._board.clip(steps, "eval/video", *self.camera.clip())
        if record.best_eval_return is None or mean >= record.best_eval_return:
            record.best_eval_return = mean
            if self.algorithm.best_weights is None:
                best = self.policy.state() | {"eval_return": mean}
                checkpoints.write(checkpoints.path_in(self.path, "best"), best)

    def salvage(self, error: BaseException) -> None:
        """Saves what an error has left, if that is worth more than the last checkpoint."""
        self._other_weights.close()
        if self.algorithm.salvage(error):
            with suppress(DivergedError):
                self.save()

    def save(self) -> None:
        record, algorithm = self.record, self.algorithm
        self._refuse_diverged_weights()
        record.steps, record.updates = algorithm.steps, algorithm.updates
        evaluators = self.evaluator, self.camera and self.camera.evaluator
        record.eval_env_steps = self._earlier_eval_steps + sum(x.steps for x in evaluators if x)
        record.wall_seconds = time.perf_counter() - self._wall_origin
        training: dict[str, Any] = {"record": asdict(record), "choices": self.job.choices}
        training["evaluation"] = asdict(self.budget)
        training["algorithm"] = self._final_state or algorithm.state()
        state = self.policy.state()
        if self.gate is not None:
            state["weights"], training["gate"] = self.gate.weights, self.gate.state()
        if algorithm.best_weights is not None:
            best = state | {"weights": algorithm.best_weights, "optimizer": {}}
            checkpoints.write(checkpoints.path_in(self.path, "best"), best)
        checkpoints.write(checkpoints.path_in(self.path, "latest"), state | {"training": training})

    def _refuse_diverged_weights(self) -> None:
        scales = [each.shift.abs().max() for each in self.policy.network.normalizers.values()]
        if not all(x.isfinite() for x in (self.policy.updater.flat.norm(), *scales)):
            raise DivergedError(
                f"the weights have diverged by step {self.algorithm.steps:,}, so the last "
                "checkpoint was kept.\nLower optimizer.lr, or set grad_clip."
            )
