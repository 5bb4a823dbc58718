"""The one training loop: advance the algorithm, and log, evaluate and save when it is time."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from torchpolicy.config.composition import Job
from torchpolicy.config.flat import flatten, typed_values
from torchpolicy.errors import UserError
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs import checkpoints
from torchpolicy.runs.board import Board
from torchpolicy.runs.progress import Progress
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.training import cadence
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.evaluation import Evaluator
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
    record: Record
    stop: StopRequest
    began: float  # the clock's reading when this process started on the run

    def run(self) -> None:
        config, algorithm, record = self.policy.config, self.algorithm, self.record
        self.path, self._wall_origin = self.job.path, self.began - record.wall_seconds
        start = algorithm.steps
        self._logged_at = start - algorithm.busy
        self._logs = cadence.of_logs(config, self._logged_at)
        evaluations = cadence.of_evaluations(config, record.eval_at_step or 0)
        trials = cadence.of_trials(config, self.gate.tried_at if self.gate else 0)
        saves = cadence.of_checkpoints(config, start)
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
            if self.gate is not None and self.gate.bar is None:
                self._try()
            self._clock, self._logged_seconds = time.perf_counter(), record.train_seconds
            while (algorithm.steps < config.total_steps or algorithm.busy) and not (
                algorithm.stopped_early or self.stop.signal
            ):
                evaluates = evaluations.due(algorithm.steps) and not algorithm.busy
                if evaluates or trials.due(algorithm.steps) or saves.due(algorithm.steps):
                    with algorithm.paused():
                        self._log()
                        if trials.passed(algorithm.steps):
                            self._try()
                        if not algorithm.busy and evaluations.passed(algorithm.steps):
                            with using(self.policy, self.gate.weights if self.gate else None):
                                self._evaluate()
                        if saves.passed(algorithm.steps):
                            self.save()
                    self._clock = time.perf_counter()
                elif self._logs.due(algorithm.steps):
                    self._log()
                algorithm.advance(
                    min(evaluations.next, trials.next, saves.next, config.total_steps)
                )
            self._count_time()  # before the workers take their time to exit
            algorithm.finish()
            self._clock = time.perf_counter()
            self._log()
            if record.eval_at_step != algorithm.steps and not self.stop.signal:
                self.save()  # a failing evaluation must not cost the training
                if self.gate is not None and self.gate.tried_at != algorithm.steps:
                    self._try()
                with using(self.policy, self.gate.weights if self.gate else algorithm.best_weights):
                    self._evaluate()
            self.save()

    def _describe(self) -> None:
        config = self.policy.config
        flat = flatten(config.to_dict())
        always = ["env.id", "optimizer.lr", "seed", f"loss={config.loss.algorithm}"]
        name = f"{self.path.name} in {self.path.parent.name}"
        self._board.settings(name, typed_values([*always, *self.job.overrides], flat))

    def _try(self) -> None:
        """Fine-tuning's trial, on other episodes than evaluation's. The clone's sets the bar."""
        config, steps = self.policy.config, self.algorithm.steps
        episodes = config.fine_tune.trial_episodes if config.fine_tune else 0
        if not episodes or self.gate is None or self.evaluator is None:
            return
        seed = derive_seed(config.seed, Stream.TRIALS)
        if trial := self.evaluator.run(episodes, config.eval.max_steps, self.stop, seed=seed):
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
        self._progress.update(steps, record.rate)
        self._count_time()

    def _evaluate(self) -> None:
        record, steps = self.record, self.algorithm.steps
        settings = self.policy.config.eval
        if self.evaluator is None or not settings.episodes:
            return
        evaluation = self.evaluator.run(settings.episodes, settings.max_steps, self.stop)
        if evaluation is None:
            return
        if evaluation.cut:
            log.warning("%d episodes were cut at eval.max_steps.", evaluation.cut)
        mean, length = float(np.mean(evaluation.returns)), float(np.mean(evaluation.lengths))
        record.eval_at_step, record.eval_return_mean = steps, mean
        record.eval_return_std = float(np.std(evaluation.returns))
        self._progress.scores["eval"] = mean
        self._board.scalars(steps, {"eval/return": mean, "eval/length": length})
        if self.camera is not None:
            self._board.clip(steps, "eval/video", *self.camera.clip())
        if record.best_eval_return is None or mean >= record.best_eval_return:
            record.best_eval_return = mean
            if self.algorithm.best_weights is None:
                best = self.policy.state() | {"eval_return": mean}
                checkpoints.write(checkpoints.path_in(self.path, "best"), best)

    def save(self) -> None:
        record, algorithm = self.record, self.algorithm
        record.steps, record.updates = algorithm.steps, algorithm.updates
        for evaluator in (self.evaluator, self.camera and self.camera.evaluator):
            record.eval_env_steps += evaluator.take_steps() if evaluator else 0
        record.wall_seconds = time.perf_counter() - self._wall_origin
        training: dict[str, Any] = {"record": asdict(record), "choices": self.job.choices}
        training["algorithm"] = algorithm.state()
        state = self.policy.state()
        if self.gate is not None:
            state["weights"], training["gate"] = self.gate.weights, self.gate.state()
        if algorithm.best_weights is not None:
            best = state | {"weights": algorithm.best_weights, "optimizer": {}}
            checkpoints.write(checkpoints.path_in(self.path, "best"), best)
        checkpoints.write(checkpoints.path_in(self.path, "latest"), state | {"training": training})
