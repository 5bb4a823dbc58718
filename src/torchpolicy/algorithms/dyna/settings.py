"""DYNA's keys. conf/loss/dyna.yaml explains them."""

import inspect
import math
from itertools import pairwise
from typing import Any, ClassVar, Literal

from omegaconf import OmegaConf
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from torchpolicy.algorithms.minibatches import EpochLoss, EpochSettings
from torchpolicy.config.composition import CONF
from torchpolicy.config.flat import flatten
from torchpolicy.config.schema import (
    Config,
    NamedTarget,
    OptimizerConfig,
    Scheduled,
    Section,
    Width,
)
from torchpolicy.config.settings import Settings, Workload, fill_nulls
from torchpolicy.config.targets import locate
from torchpolicy.data.settings import DataSource
from torchpolicy.errors import UserError

FEWEST_ROUNDS, ROUND_LENGTHS = 10, (50, 250)
# What a null stands for: with real steps, and with none.
NULLS: dict[str, tuple[Any, Any]] = {
    "loss.gamma": (0.98, 0.99),
    "loss.train_set_ratio": (0.97, 0.9),
    "loss.entropy_coeff": (0.05, 0.0),
    "dynamics.updates": (500, 3000),
    "dynamics.batch_size": (64, 128),
    "dynamics.hidden": ([64, 64, 64], [128, 128, 128]),
    "imagination.iterations": (30, 300),
    "imagination.horizon": (16, 32),
    "imagination.max_novelty": (None, 3),
    "optimizer.lr": (6e-3, 1e-3),
}
_OF_PPO = (
    "loss",
    "dynamics",
    "imagination",
    "rollout_length",
    "minibatch_size",
    "epochs",
    "postprocess",
)
_OF_ALL = "loss.gamma", "loss.algorithm", "loss.train_set_ratio", "dynamics.every"
_OF_COUNTS_TOO = *_OF_ALL, "imagination.pessimism"
_OF_SAC_TOO = (
    *_OF_ALL,
    *("dynamics", "imagination.num_envs", "imagination.horizon"),
    *("loss.predict_reward", "loss.reward_function", "loss.termination_function"),
)


class ModelLoss(Section):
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

    @property
    def weights(self) -> int:
        return self.members * sum(a * b for a, b in pairwise(self.hidden))


class ImaginationConfig(Section):
    num_envs: PositiveInt = Field(le=65_536)
    horizon: Scheduled


class ModelSettings(Settings):
    """Of any algorithm that learns a model."""

    loss: ModelLoss
    dynamics: DynamicsConfig
    imagination: ImaginationConfig

    may_change: ClassVar[tuple[str, ...]] = (
        *("imagination", "dynamics.every", "dynamics.updates", "dynamics.batch_size"),
        "dynamics.optimizer.lr",
    )
    fixed: ClassVar[tuple[str, ...]] = ("loss.predict_reward",)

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


class DynaLoss(ModelLoss, EpochLoss):
    pass


class PpoImagination(ImaginationConfig):
    iterations: NonNegativeInt
    max_novelty: PositiveFloat | None
    curiosity: NonNegativeFloat
    pessimism: NonNegativeFloat = 0


class DynaSettings(ModelSettings, EpochSettings):
    loss: DynaLoss
    imagination: PpoImagination
    data: DataSource
    planner: Literal["auto", "counts", "ppo"] = "ppo"

    may_change: ClassVar[tuple[str, ...]] = *ModelSettings.may_change, *EpochSettings.may_change
    fixed: ClassVar[tuple[str, ...]] = *ModelSettings.fixed, *EpochSettings.fixed
    unused: ClassVar[tuple[str, ...]] = ("workers",)

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        if is_offline := total_steps == 0:
            if not (values.get("data") or {}).get("source"):
                raise UserError(
                    "total_steps=0 learns from logs alone.\nAdd data.source=FILE, or give some "
                    "real steps."
                )
            values["loss"]["algorithm"], values["total_steps"] = "dyna_offline", 1
        low, high = ROUND_LENGTHS
        every = min(max(total_steps // FEWEST_ROUNDS, low), high)
        pairs = NULLS | {"dynamics.every": (every, high)}
        fill_nulls(values, {key: pair[is_offline] for key, pair in pairs.items()})
        super().fill(values, total_steps)

    def check(self, config: Config) -> None:
        super().check(config)
        if self.planner == "counts" and (key := ensemble_key(config)):
            raise UserError(f"{key} has no effect with planner=counts. Remove one of them.")

    def rollout_size(self, config: Config) -> int:
        return self.imagination.num_envs * self.rollout_length

    def workload(self, config: Config) -> Workload:
        work, dynamics = super().workload(config), self.dynamics
        imagined = self.imagination.iterations * work.rollout_rows / dynamics.every  # a real step
        return work._replace(updates=work.updates * imagined, other_weights=dynamics.weights)


def _changed(config: Config, ignored: tuple[str, ...]) -> str | None:
    """A key of the PPO planner that differs from its default, but for the `ignored`."""
    defaults: Any = OmegaConf.to_container(OmegaConf.load(CONF / "loss/dyna.yaml"))
    usual = flatten(defaults)
    for key, value in flatten(config.to_dict()).items():
        is_ppos = key.partition(".")[0] in _OF_PPO and not key.startswith(ignored)
        if is_ppos and value not in NULLS.get(key, [usual.get(key)]):
            return key
    return None


def ensemble_key(config: Config) -> str | None:
    """A key that has been set, and that counts have no use for."""
    return _changed(config, _OF_COUNTS_TOO)


def ppo_key(config: Config) -> str | None:
    """A key that has been set, and that SAC has no use for."""
    return _changed(config, _OF_SAC_TOO)
