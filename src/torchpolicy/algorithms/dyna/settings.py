"""DYNA's keys. conf/loss/dyna.yaml explains them."""

import inspect
import math
from itertools import pairwise
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from torchpolicy.algorithms.minibatches import EpochLoss, EpochSettings
from torchpolicy.config.schema import (
    Config,
    NamedTarget,
    OptimizerConfig,
    Scheduled,
    Section,
    Width,
)
from torchpolicy.config.settings import Workload
from torchpolicy.config.targets import locate
from torchpolicy.errors import UserError


class DynaLoss(EpochLoss):
    train_set_ratio: float = Field(1.0, gt=0, le=1)
    predict_reward: bool = True
    reward_function: NamedTarget | None = None
    termination_function: NamedTarget | None = None


class DynamicsConfig(Section):
    every: PositiveInt
    updates: PositiveInt
    batch_size: PositiveInt = Field(le=65_536)
    members: PositiveInt = Field(le=64)
    elites: PositiveInt | None
    hidden: list[Width]
    objective: Literal["norm", "mse", "gaussian"]
    optimizer: OptimizerConfig
    grad_clip: PositiveFloat | None


class ImaginationConfig(Section):
    iterations: NonNegativeInt
    num_envs: PositiveInt = Field(le=65_536)
    horizon: Scheduled
    max_novelty: PositiveFloat | None
    curiosity: NonNegativeFloat


class Data(Section):
    source: str | None


class DynaSettings(EpochSettings):
    loss: DynaLoss
    dynamics: DynamicsConfig
    imagination: ImaginationConfig
    data: Data

    may_change: ClassVar[tuple[str, ...]] = (
        *(*EpochSettings.may_change, "imagination", "dynamics.every", "dynamics.updates"),
        *("dynamics.batch_size", "dynamics.optimizer.lr"),
    )
    fixed: ClassVar[tuple[str, ...]] = (*EpochSettings.fixed, "loss.predict_reward")

    def rollout_size(self, config: Config) -> int:
        return self.imagination.num_envs * self.rollout_length

    def workload(self, config: Config) -> Workload:
        work, dynamics = super().workload(config), self.dynamics
        imagined = self.imagination.iterations * work.rollout_rows / dynamics.every  # a real step
        weights = dynamics.members * sum(a * b for a, b in pairwise(dynamics.hidden))
        return work._replace(updates=work.updates * imagined, other_weights=weights)

    def check(self, config: Config) -> None:
        super().check(config)
        loss, dynamics = self.loss, self.dynamics
        if not loss.predict_reward and loss.reward_function is None:
            raise UserError(
                "loss.predict_reward=false needs a reward function.\n"
                "Add loss.reward_function=MODULE.NAME, which takes (obs, action, next_obs)."
            )
        if loss.predict_reward and loss.reward_function is not None:
            raise UserError(
                "loss.reward_function has no effect while the model predicts the reward.\n"
                "Add loss.predict_reward=false."
            )
        for name in ("reward_function", "termination_function"):
            if (target := getattr(loss, name)) is not None:
                function = locate(f"loss.{name}", target)
                try:
                    inspect.signature(function).bind("obs", "action", "next_obs", **target.options)
                except TypeError as error:
                    raise UserError(
                        f"{target.target} must take (obs, action, next_obs): {error}."
                    ) from None
        if dynamics.elites and loss.train_set_ratio == 1:
            raise UserError(
                "dynamics.elites are picked on held-out steps. Lower loss.train_set_ratio."
            )
        if (dynamics.elites or 0) > dynamics.members:
            raise UserError(f"dynamics.elites must be at most dynamics.members={dynamics.members}.")
        if any(not 1 <= steps < math.inf for _, steps in self.imagination.horizon):
            raise UserError("imagination.horizon must be at least 1.")
