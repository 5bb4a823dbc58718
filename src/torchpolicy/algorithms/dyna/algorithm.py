"""DYNA (Sutton 1991): take real steps, fit a model to them, and train the policy in the model."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.dyna.dynamics import refuse_what_has_no_model
from torchpolicy.algorithms.dyna.on_policy import PpoPlanner
from torchpolicy.algorithms.dyna.real_steps import RealSteps, steps_spent
from torchpolicy.algorithms.dyna.settings import NULLS, DynaSettings, ppo_key
from torchpolicy.algorithms.dyna.tabular import CountPlanner, tries_counts
from torchpolicy.algorithms.gate import Gate
from torchpolicy.config.flat import assign, flatten
from torchpolicy.config.schema import SAMPLING, Config
from torchpolicy.config.settings import Traits
from torchpolicy.errors import UserError
from torchpolicy.experience.explorer import Explorer
from torchpolicy.runs import checkpoints
from torchpolicy.runs.stateful import Attributes, Stateful
from torchpolicy.seeding import Stream
from torchpolicy.spaces.leaves import Leaves, Spaces

TRIAL_EPISODES = 16
CURIOUS_SHARE = 0.5  # of the run
LARGE_BODY = 3  # continuous actions, from which on SAC does better than PPO


class Dyna(Algorithm):
    """A round is `dynamics.every` real steps, one fit, and the planner's iterations."""

    Settings = DynaSettings
    traits = Traits(costly_steps=True, explores=True)
    settings: DynaSettings
    gate: Gate

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        if "fine_tune.trial_episodes" in typed:
            raise UserError("fine_tune.trial_episodes has no effect: DYNA's trials are imagined.")
        values["fine_tune"]["trial_episodes"] = 0

    @classmethod
    def go_on_from(cls, values: dict[str, Any], nulls: Collection[str], start: Config) -> None:
        if start.loss.algorithm == "dyna_offline":
            theirs = flatten(start.to_dict())
            kept = (NULLS.keys() & {*nulls}) - {"dynamics.updates", "imagination.iterations"}
            assign(values, {key: theirs[key] for key in kept})
            if values["fine_tune"] and "fine_tune.critic_steps" in nulls:
                values["fine_tune"]["critic_steps"] = 0  # the offline run has trained it

    @classmethod
    def rather(cls, config: Config, spaces: Spaces, start: Config | None) -> str | None:
        if config.settings.planner != "auto" or ppo_key(config):
            return None
        if start is not None:
            return "dyna_sac" if start.loss.algorithm in ("sac", "dyna_sac") else None
        boxes = [leaf.space for leaf in Leaves("action", spaces.action).values() if leaf.is_box]
        return "dyna_sac" if sum(math.prod(box.shape) for box in boxes) >= LARGE_BODY else None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy, config = self.policy, self.config
        refuse_what_has_no_model(policy)
        self._real = RealSteps(self, config.env.num_envs)
        self._replay, self.gate = self._real.replay, Gate(policy)
        kind = CountPlanner if tries_counts(setup) else PpoPlanner
        self._planner: CountPlanner | PpoPlanner = kind(self, self._replay, TRIAL_EPISODES)

        assert setup.source is not None
        env = setup.source.open_for_training(config.env.num_envs, partial(self.seed, Stream.ENVS))
        self._explorer = Explorer(
            policy, env, 1, setup.modes.acting, self.seed(Stream.ACTIONS), self.tally, setup.stop
        )
        self._explorer.is_finished = self.steps >= config.total_steps
        self._round_start = self.steps
        self._undo: Callable[[], None] | None = None
        self._iteration = 0 if self._replay.size else None  # 0 is the fit; None: taking real steps
        self._time_limit = 0  # the longest real episode that was truncated

    def parts(self) -> dict[str, Stateful]:
        return {
            "replay": self._replay,
            **self._planner.parts(),
            "explorer": self._explorer,
            "position": Attributes(self, "_round_start", "_iteration", "_time_limit"),
            "episodes": self._real,
        }

    @property
    def busy(self) -> bool:
        return self._iteration is not None

    def advance(self) -> None:
        if self._iteration is None:
            return self._take_real_step()
        planner = self._planner
        if isinstance(planner, CountPlanner):
            budget = self._replay.size + max(self.config.total_steps - self.steps, 0)
            if not planner.suffices(budget):  # states seldom recur, or they are too many
                self._planner = planner = PpoPlanner(self, self._replay, TRIAL_EPISODES)
        self._undo = self._undo or self._remember()
        if isinstance(planner, CountPlanner):
            self.tally.add_each(planner.improve(0, is_last=self.steps >= self.config.total_steps))
            self.tally.add_each({"dynamics/imagined_return": self._imagined_return()})
            self.gate.release(self.steps)
        elif not self._plan(planner, self._iteration):
            return None
        self._iteration, self._round_start, self._undo = None, self.steps, None
        return None

    def _plan(self, planner: PpoPlanner, iteration: int) -> bool:
        """True at the round's end."""
        last = self.settings.imagination.iterations
        if iteration == 0:
            self.tally.add_each(planner.fit())
            if planner.fitter.is_behind:
                return False
        elif iteration <= last:  # a resume may have lowered it
            # For schedules, a round's iterations are spread over its real steps.
            ahead = (iteration - 1) * (self.steps - self._round_start) // last
            planner.improve(self._round_start + ahead, self._curiosity(planner))
        self._iteration = iteration + 1
        if iteration < last:
            return False
        gate, score = self.gate, self._imagined_return()
        self.tally.add_each({"dynamics/imagined_return": score})
        with self.policy.using(gate.weights):  # again, since the model has changed
            gate.bar = self._imagined_return()
        gate.consider(score, self.steps)
        return True

    def _remember(self) -> Callable[[], None]:
        """A way back to this point, so that weights that diverge are not what a failure saves."""
        policy, position = self.policy, (self._iteration, self.updates)
        model = self._planner.parts()["dynamics"]
        saved, fitted = policy.state(), checkpoints.snapshot(model.state())

        def undo() -> None:
            policy.set_weights(saved["weights"])
            policy.updater.load_state(saved["optimizer"])
            model.load_state(fitted)
            self._iteration, policy.updater.updates = position

        return undo

    def _take_real_step(self) -> None:
        planner, steps, every = self._planner, self._explorer.steps, self.settings.dynamics.every
        if isinstance(planner, CountPlanner) and self.config.exploration.target == SAMPLING:
            self._explorer.collect(self.steps, choose=planner.explore)
        else:
            self._explorer.collect(self.steps)
        self._real.add(steps)
        cut = self._real.lengths[steps["truncated"][0]]
        self._time_limit = int(cut.max(initial=self._time_limit))
        self.steps += self._explorer.env.num_envs
        if (
            self.steps // every > self._round_start // every
            or self.steps >= self.config.total_steps
        ):
            self._iteration = 0

    def _curiosity(self, planner: PpoPlanner) -> float:
        """It fades, unless every reward has been the same; and stops once endings show the way."""
        model, config = planner.fitter.model, self.config
        # A policy from elsewhere may already be avoiding every ending.
        if model.endings_matter() or config.init_from:
            return 0.0
        if not model.rewards_differ():
            return self.settings.imagination.curiosity
        left = 1 - self._round_start / (CURIOUS_SHARE * config.total_steps)
        is_over = left <= 0 or self.steps >= config.total_steps
        return 0.0 if is_over else self.settings.imagination.curiosity * left

    def _imagined_return(self) -> float:
        planner, penalty = self._planner, math.inf
        if isinstance(planner, PpoPlanner) and not self._curiosity(planner):
            penalty = planner.penalty(self.steps)
        return float(np.mean(planner.trials.run(self._time_limit, penalty).returns))

    def recover(self, error: BaseException, in_advance: bool) -> bool:
        if self._undo is not None:
            self._undo()
        return True  # whatever the error, since real steps are costly

    def results(self) -> dict[str, Any]:
        return super().results() | self._planner.results()

    def summary(self, result: dict[str, Any]) -> list[str]:
        gated = super().summary(result) if isinstance(self._planner, PpoPlanner) else []
        return [*gated, *self._planner.summary(), steps_spent(result)]
