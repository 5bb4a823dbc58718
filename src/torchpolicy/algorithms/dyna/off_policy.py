"""DYNA for larger bodies: SAC on real steps and on short imagined ones (Janner et al. 2019)."""

import math
from collections.abc import Collection
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from torchpolicy.algorithms.base import Setup
from torchpolicy.algorithms.dyna.dynamics import Dynamics, refuse_what_has_no_model
from torchpolicy.algorithms.dyna.fitting import ModelFitter
from torchpolicy.algorithms.dyna.imagination import ImaginedEnvs, Rules
from torchpolicy.algorithms.dyna.real_steps import RealSteps, steps_spent
from torchpolicy.algorithms.dyna.settings import ImaginationConfig, ModelLoss, ModelSettings
from torchpolicy.algorithms.off_policy.algorithm import SAC
from torchpolicy.algorithms.off_policy.sampling import Share
from torchpolicy.algorithms.off_policy.settings import ROWS_FOR_EACH_ENV, Returns, SacSettings
from torchpolicy.config.schema import SAMPLING, Config, Fraction
from torchpolicy.config.settings import Traits, Workload, fill_nulls
from torchpolicy.errors import UserError
from torchpolicy.experience.actor import Actor
from torchpolicy.experience.ring import Ring
from torchpolicy.runs.stateful import Attributes, Stateful
from torchpolicy.schedules import interpolate
from torchpolicy.seeding import Stream

# A run takes about as long whatever its budget, so the fewer real steps, the more each is used.
UPDATES, MOST_UPDATES_PER_STEP = 100_000, 8
FITS, ROUND_LENGTHS = 60, (100, 1000)
FIT_RECENCY = 2  # the newest steps are where the policy is going
EARLY_STEPS = 100


class SacModelLoss(ModelLoss, Returns):
    pass


class SacImagination(ImaginationConfig):
    share: Fraction
    capacity: PositiveInt


class DynaSacSettings(ModelSettings, SacSettings):
    loss: SacModelLoss
    imagination: SacImagination
    planner: Literal["auto"]

    may_change: ClassVar[tuple[str, ...]] = *ModelSettings.may_change, *SacSettings.may_change
    fixed: ClassVar[tuple[str, ...]] = *ModelSettings.fixed, "imagination.num_envs"
    # It learns so fast that it would keep whatever posture wild first steps threw it into.
    most_random_steps: ClassVar[int] = 330
    first_action_cost: ClassVar[float] = 0.3

    @staticmethod
    def updates_per_step_for(total_steps: float) -> float:
        return min(max(UPDATES / max(total_steps, 1), 1), MOST_UPDATES_PER_STEP)

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        if total_steps == 0:
            raise UserError("loss=dyna_sac needs real steps.\nFor logs alone, use loss=dyna.")
        super().fill(values, total_steps)
        low, high = ROUND_LENGTHS
        fill_nulls(values, {"dynamics.every": min(max(total_steps // FITS, low), high)})

    def check(self, config: Config) -> None:
        super().check(config)
        if self.imagination.capacity < (least := ROWS_FOR_EACH_ENV * self.imagination.num_envs):
            raise UserError(f"imagination.capacity must be at least {least} for so many envs.")
        if self.replay.hindsight != 0:
            raise UserError("imagined steps are not relabelled.\nFor hindsight, use loss=sac.")

    def workload(self, config: Config) -> Workload:
        return super().workload(config)._replace(other_weights=self.dynamics.weights)


class DynaSac(SAC):
    Settings = DynaSacSettings
    traits = Traits(costly_steps=True, explores=True, values_actions=True)
    settings: DynaSacSettings

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        super().fine_tune(values, typed)
        if "fine_tune.trial_episodes" not in typed:  # they would take real steps
            values["fine_tune"]["trial_episodes"] = 0

    def __init__(self, setup: Setup) -> None:
        refuse_what_has_no_model(setup.policy)
        super().__init__(setup)
        settings, modes = self.settings.imagination, setup.modes
        self._real = RealSteps(self, self._steps_at_once)
        saved = setup.saved["dynamics"]["weights"] if setup.saved else None
        dynamics = Dynamics.of_ensemble(self.policy.spaces, self.config, saved, self.policy.device)
        self._fitter = ModelFitter(dynamics, self._real.replay, modes.of(users_code=False))
        self._envs = envs = ImaginedEnvs(dynamics, self._real.replay, settings.num_envs, modes)
        self._actor = Actor(self.policy, envs, modes.acting, samples=True)
        frame = {name: envs.frame[name] for name in self.policy.network.env_inputs}
        actions = {name: self._actor.outputs[name] for name in envs.actions}
        self._imagined = Ring("imagined", frame, actions, settings.capacity, settings.capacity)
        self._fitted_at = -1
        self._has_imagined = True  # since the last real steps

    def parts(self) -> dict[str, Stateful]:
        return super().parts() | {
            "dynamics": self._fitter,
            "steps": self._real.replay,
            "episodes": self._real,
            "imagined": self._imagined,
            "rounds": Attributes(self, "_fitted_at", "_has_imagined"),
        }

    def _acts_at_random(self) -> bool:
        """Also until something has paid: with nothing to learn, SAC's actions only narrow."""
        model, config = self._fitter.model, self.config
        has_a_lead = model.rewards_differ() or model.endings_matter() or config.init_from
        return super()._acts_at_random() or (
            not has_a_lead and config.exploration.target == SAMPLING
        )

    def _collect(self, gamma: float) -> None:
        before = self.steps
        try:
            super()._collect(gamma)
        except Exception:  # the model will learn from the steps before it, after a resume
            self._real.add({k: x[: self._explorer.taken] for k, x in self._explorer.steps.items()})
            raise
        if self.steps > before:
            self._real.add(self._explorer.steps)
            self._has_imagined = False

    def _shares(self) -> list[Share]:
        share = self.settings.imagination.share
        real = [each._replace(share=each.share * (1 - share)) for each in super()._shares()]
        return [*real, Share(self._imagined, share)]

    def _learn(self, gamma: float) -> None:
        every = self.settings.dynamics.every
        if self._fitted_at // every < self.steps // every:
            rng = np.random.default_rng(self.seed(Stream.DYNAMICS, self._fitter.learner.updates))
            self.tally.add_each(self._fitter.fit(rng, self.steps, FIT_RECENCY))
            self._fitted_at = self._fitted_at if self._fitter.is_behind else self.steps
            return
        if not (self._has_imagined and len(self._imagined)):
            self._imagine()
        super()._learn(gamma)

    def _imagine(self) -> None:
        horizon = round(interpolate(self.settings.imagination.horizon, self.steps))
        rules = Rules(horizon, reward_clip=self.config.env.reward_clip or math.inf)
        seed = self.seed(Stream.IMAGINATION, self.steps)
        self._envs.imagined.follow(self._starts(np.random.default_rng(seed + 1)), rules)
        self._envs.reset([seed])
        steps = [self._actor.transition(self._envs.rng)[0] for _ in range(horizon)]
        self._imagined.add({name: np.stack([x[name] for x in steps]) for name in steps[0]})
        self._has_imagined = True

    def _starts(self, rng: np.random.Generator) -> np.ndarray:
        """Half are recent, and half early in an episode: a body that has spent its steps on its
        back must still learn to stay on its feet."""
        replay, count = self._real.replay, self._envs.num_envs
        recent = rng.power(self.settings.replay.recency, count) * replay.size
        later = rng.geometric(1 / EARLY_STEPS, count) - 1
        early = (
            rng.choice(replay.where("episode_start"), count) + later * self._explorer.env.num_envs
        )
        return np.concatenate([recent.astype(int), early[early < replay.size]])

    def results(self) -> dict[str, Any]:
        own = {"planner": "sac", "dynamics_updates": self._fitter.learner.updates}
        return super().results() | own

    def summary(self, result: dict[str, Any]) -> list[str]:
        return [*super().summary(result), steps_spent(result)]
