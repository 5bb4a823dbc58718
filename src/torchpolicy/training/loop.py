"""The one training loop: advance the algorithm, and log, evaluate and save when it is time."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any

from torchpolicy import plain
from torchpolicy.algorithms.base import Algorithm
from torchpolicy.config.composition import Job
from torchpolicy.config.flat import flatten, typed_values
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import DivergedError, UserError
from torchpolicy.runs import cadence, checkpoints
from torchpolicy.runs.board import Board
from torchpolicy.runs.progress import Progress
from torchpolicy.runs.record import Record
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.training.assessment import Assessment
from torchpolicy.training.callbacks import Callback, Run
from torchpolicy.training.trend import Points

log = logging.getLogger(__name__)
MOST_IDLE_CALLS = 1000


@dataclass
class Loop:
    job: Job
    algorithm: Algorithm
    assessment: Assessment | None  # there may be no env
    shared_env: SyncEnvs | None  # training's, if evaluation must borrow it
    record: Record
    began: float  # the clock's reading when this process started on the run
    callbacks: Sequence[Callback]
    callback_state: dict[str, Any]
    quiet: bool

    def __post_init__(self) -> None:
        algorithm, start = self.algorithm, self.algorithm.steps
        self._policy, self._config = algorithm.policy, algorithm.config
        self._stop, source = algorithm.setup.stop, algorithm.setup.source
        self._wall_origin = self.began - self.record.wall_seconds
        self._earlier_eval_steps = self.record.eval_env_steps
        self._in_advance = False  # stays true if that fails
        self._final_state: dict[str, Any] | None = None
        self._logged_at = start - 1 if algorithm.busy else start
        self._env_attrs = source.attrs if source else {}
        self._delayed_attrs: dict[str, Any] = {}
        self._last_weights: Arrays | None = None  # those of an evaluation that stopped the run
        self.returns: defaultdict[str, Points] = defaultdict(list)  # of this process, by tag
        self._saved_state = plain.encode(self.callback_state, "run.state")
        self.view = Run(self, self.callback_state)

    def open_board(self) -> Board:
        first_step = self._logged_at + 1 if self.algorithm.steps else 0
        self._board = Board(self.job.path, first_step)
        return self._board

    def run(self) -> None:
        algorithm, record, start = self.algorithm, self.record, self.algorithm.steps
        self._logs = cadence.of_logs(self._config, self._logged_at)
        if not start:
            self._describe()
        if record.stopped_by:  # to resume it is to ask for more
            record.stopped_by, record.evaluations_since_best = None, 0
        self._call("on_start")
        progress = Progress(start, self._config.total_steps, algorithm.traits.unit, self.quiet)
        with closing(progress) as self._progress:
            self.save()
            self._clock, self._logged_seconds = time.perf_counter(), record.train_seconds
            self._train()
            self._count_time()  # before the workers take their time to exit
            algorithm.finish()
            if self._last_weights is not None:  # updates that were under way have arrived since
                self._policy.set_weights(self._last_weights)
            self._clock = time.perf_counter()
            self._log()
            is_evaluated = record.eval_at_step == algorithm.steps or self._last_weights is not None
            if self.assessment and not is_evaluated and not self._stop.signal:
                if self.shared_env is not None:  # evaluation is about to end its episode
                    self._final_state = algorithm.state()
                self.save()  # a failing evaluation must not cost the training
                self._assess(final=True)
            if algorithm.steps >= self._config.total_steps:
                record.stopped_by = None
            self._show_progress()
            self.save()

    def _train(self) -> None:
        algorithm, total, idle = self.algorithm, self._config.total_steps, 0
        saves, assessment = cadence.of_checkpoints(self._config, algorithm.steps), self.assessment
        if self.shared_env is not None:
            self.shared_env.between_episodes, assessment = self._assess_between_episodes, None
        while (algorithm.steps < total or algorithm.busy) and not self._must_end():
            if (assessment and assessment.is_due()) or saves.due(algorithm.steps):
                with algorithm.paused():
                    self._log()
                    if assessment and assessment.is_due():
                        self._assess()
                    if saves.passed(algorithm.steps):
                        self.save()
                self._show_progress()
                if self._must_end():  # a resume must find what was cut short still due
                    return
            elif self._logs.due(algorithm.steps) and not algorithm.busy:
                self._log()
                if not (self.assessment and self.assessment.is_due()):
                    self._show_progress()
                if self.record.stopped_by:
                    return
            algorithm.pause_at = min(total, saves.next, assessment.next if assessment else total)
            self._in_advance, before = True, algorithm.steps
            algorithm.advance()
            self._in_advance = False
            while self._delayed_attrs:
                self.set_env_attr(*self._delayed_attrs.popitem())
            idle = 0 if algorithm.steps > before or algorithm.busy else idle + 1
            if idle == MOST_IDLE_CALLS and not algorithm.traits.has_workers:
                raise UserError(
                    f"{type(algorithm).__name__}.advance does not add to self.steps.\n"
                    "Add what it collects, or make `busy` true while it only learns."
                )

    def _must_end(self) -> bool:
        return bool(self._stop.signal or self.record.stopped_by or self.algorithm.stopped_early)

    def stop_early(self, reason: str) -> None:
        self.record.stopped_by = self.record.stopped_by or reason

    @property
    def env_attrs(self) -> dict[str, Any]:
        return self._env_attrs | self._delayed_attrs

    def set_env_attr(self, name: str, value: Any) -> None:
        if self._in_advance:  # evaluation has borrowed the env in the middle of its step
            self._delayed_attrs[name] = value
        else:
            self.algorithm.set_env_attr(name, value)

    def write(self, steps: int, values: dict[str, float]) -> None:
        self._board.scalars(steps, values)
        for tag in values.keys() & {"episode/return", "eval/return"}:
            self.returns[tag].append((steps, values[tag]))
        self._call("on_scalars", steps, values)

    def _call(self, method: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, method)(self.view, *map(copy.copy, arguments))
            # Now, so that a value that cannot be saved is the callback's error, and not a save's.
            self._saved_state = plain.encode(self.callback_state, "run.state")

    def _assess(self, final: bool = False) -> None:
        assert self.assessment is not None
        with self.shared_env.lent() if self.shared_env else nullcontext():
            metrics = self.assessment.run(self.write, self._board, final)
        if metrics is None:
            return
        with self._policy.using(self.algorithm.released() if self.callbacks else None):
            self._call("on_evaluation", metrics)
        if reason := self.assessment.reason_to_stop():
            self.stop_early(reason)
        if self.record.stopped_by:
            self._last_weights = self._policy.get_weights()

    def _assess_between_episodes(self) -> bool:
        """Whether the env may have been used."""
        if self.assessment is None or not self.assessment.is_due() or self.record.stopped_by:
            return False
        self._count_time()
        self._assess()
        self._show_progress()
        return self.assessment.plays

    def _describe(self) -> None:
        path, flat = self.job.path, flatten(self._config.to_dict())
        always = ["env.id", "optimizer.lr", "seed", f"loss={self._config.loss.algorithm}"]
        values = typed_values([*always, *self.job.overrides], flat)
        self._board.settings(f"{path.name} in {path.parent.name}", values)

    def _show_progress(self) -> None:
        """Also restarts the clock, so that what came before does not count as training."""
        if self.record.eval_return_mean is not None:
            self._progress.scores["eval"] = self.record.eval_return_mean
        self._progress.update(self.algorithm.steps, self.record.rate, self._must_end())
        self._clock = time.perf_counter()

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.record.train_seconds += now - self._clock
        self._clock = now

    def _log(self) -> None:
        policy, config, record = self._policy, self._config, self.record
        steps = self.algorithm.steps
        self._count_time()
        if steps == self._logged_at or self.algorithm.busy:
            return
        seconds = record.train_seconds - self._logged_seconds
        values = self.algorithm.statistics()
        values["time/steps_per_second"] = (steps - max(self._logged_at, 0)) / seconds
        values["model/var_norm"] = policy.updater.flat.norm().item()
        values["schedule/lr"] = policy.updater.rate(steps, config.optimizer.lr)
        values |= {f"schedule/{k}": v for k, v in policy.objective.arguments.at(steps).items()}
        if policy.hooks is not None:
            values |= {tag: float(x) for tag, x in policy.hooks.statistics(policy).items()}
            policy.updater.follow_parameters()
        if "episode/return" in values and "return" not in self._progress.scores:
            for key in config.env.log_info:
                if f"episode/{key}" not in values:
                    log.warning("env.log_info names %s, but the first episodes lacked it.", key)
        self.write(steps, values)
        self._logs.mark(steps)
        self._logged_at, self._logged_seconds, record.steps = steps, record.train_seconds, steps
        for tag, name in (("episode/return", "return"), ("validation/loss", "validation")):
            if tag in values:
                self._progress.scores[name] = values[tag]
        self._count_time()
        self._call("on_log", values)
        if self.callbacks:
            policy.updater.follow_parameters()
            self._clock = time.perf_counter()

    def save_after(self, error: BaseException) -> None:
        """Saves what an error has left, if that is worth more than the last checkpoint."""
        self._policy.take_back_weights()
        if self.algorithm.recover(error, self._in_advance):
            with suppress(DivergedError):
                self.save()

    def save(self) -> None:
        record, algorithm, path = self.record, self.algorithm, self.job.path
        self._refuse_diverged_weights()
        record.steps, record.updates = algorithm.steps, algorithm.updates
        record.wall_seconds = time.perf_counter() - self._wall_origin
        training: dict[str, Any] = {"choices": self.job.choices}
        training["callbacks"] = {
            "names": [type(each).__name__ for each in self.callbacks],
            "state": self._saved_state,
            "env_attrs": plain.encode(self._env_attrs, "an env attribute"),
        }
        if self.assessment is not None:
            record.eval_env_steps = self._earlier_eval_steps + self.assessment.steps
            training["evaluation"] = asdict(self.assessment.budget)
        training |= {"record": asdict(record), "algorithm": self._final_state or algorithm.state()}
        state, released = self._policy.state(), algorithm.released()
        if algorithm.traits.validates and not algorithm.validates:  # evaluation writes its best
            training["default"] = "best" if record.best_eval_return is not None else None
        elif released is not None and algorithm.validates:
            best = state | {"weights": released, "optimizer": {}}
            checkpoints.write(checkpoints.path_in(path, "best"), best)
            training["default"] = "best"
        elif released is not None:
            state["weights"], training["newest"] = released, state["weights"]
        checkpoints.write(checkpoints.path_in(path, "latest"), state | {"training": training})

    def _refuse_diverged_weights(self) -> None:
        scales = [each.shift.abs().max() for each in self._policy.network.normalizers.values()]
        if not all(x.isfinite() for x in (self._policy.updater.flat.norm(), *scales)):
            raise DivergedError(
                f"the weights have diverged by step {self.algorithm.steps:,}, so the last "
                "checkpoint was kept.\nLower optimizer.lr, or set grad_clip."
            )
