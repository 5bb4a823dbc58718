"""The typed config. The YAML files in conf/ give the defaults and explain each key."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
)

from torchpolicy.config.references import resolved
from torchpolicy.schedules import Points, anneal, interpolate


def _sorted_points(points: Points) -> Points:
    if any(first[0] >= second[0] for first, second in pairwise(points)):
        raise ValueError("the steps of the (step, value) points must increase")
    return points


def _as_points(value: Any) -> Any:
    return value if isinstance(value, list) else [(0, value)]


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return name


def _named_target(value: Any) -> Any:
    return {"_target_": value} if isinstance(value, str) else value


Fraction = Annotated[float, Field(ge=0, le=1)]
SortedPoints = Annotated[
    list[tuple[NonNegativeFloat, float]], Field(min_length=1), AfterValidator(_sorted_points)
]
Scheduled = Annotated[SortedPoints, BeforeValidator(_as_points)]
FractionPoints = Annotated[
    list[tuple[NonNegativeFloat, Fraction]], Field(min_length=1), AfterValidator(_sorted_points)
]
Discount = Annotated[
    Annotated[Fraction, Tag("number")] | Annotated[FractionPoints, Tag("points")],
    Discriminator(lambda value: "points" if isinstance(value, list) else "number"),
]
Width = Annotated[PositiveInt, Field(le=16_384)]
SAMPLING = "torchpolicy.exploration.sample"


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Target(Section):
    """A class or function by its dotted name. Keys that are not declared are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")

    @property
    def options(self) -> dict[str, Any]:
        return {name: resolved(value) for name, value in (self.model_extra or {}).items()}


NamedTarget = Annotated[Target, BeforeValidator(_named_target)]


class EnvConfig(Section):
    id: str | None  # None: the env came from Python
    num_envs: PositiveInt = Field(le=65_536)
    kwargs: dict[str, Any] = {}
    wrappers: list[NamedTarget] = []
    backend: Literal["auto", "sync", "async", "tensor", "envpool"] = "auto"
    action_masks: bool = True
    reward_clip: PositiveFloat | None = None
    log_info: list[str] = []
    replay_on_resume: bool = True

    @property
    def arguments(self) -> dict[str, Any]:
        """`kwargs`, with the environment variables that they name read."""
        return {name: resolved(value) for name, value in self.kwargs.items()}

    def filled_from(self, other: dict[str, Any]) -> dict[str, Any]:
        """The values of the env that a dataset or an earlier run names, under those given here."""
        values = self.model_dump(mode="json", by_alias=True)
        return values | {
            "id": other["id"],
            "kwargs": other["kwargs"] | self.kwargs,
            "wrappers": values["wrappers"] or other["wrappers"],
        }


class ModelConfig(Target):
    encoder: Literal["auto", "mlp", "cnn"] = "auto"
    hidden: list[Width] = [64, 64]
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    normalize_observations: bool = True
    normalize_images: bool = True
    normalize_values: bool = True
    prev_action: bool = False
    prev_reward: bool = False
    init_log_std: float = 0.0
    learn_std: bool = True
    distribution: NamedTarget | None = None
    core: Literal["lstm", "gru"] | None = None
    core_size: PositiveInt = Field(64, le=16_384)
    sequence_length: PositiveInt | None = None


class LossConfig(Target):
    algorithm: Literal["a3c", "a2c", "ppo", "bc", "dyna"]
    gamma: Discount = 1.0
    gae_lambda: Discount = 1.0
    target_kl: PositiveFloat | None = None
    train_set_ratio: float = Field(1.0, gt=0, le=1)
    predict_reward: bool = True
    reward_function: NamedTarget | None = None
    termination_function: NamedTarget | None = None

    def discounts(self, step: int) -> list[float]:
        """`gamma` and `gae_lambda`."""
        return [interpolate(_as_points(value), step) for value in (self.gamma, self.gae_lambda)]


class OptimizerConfig(Target):
    lr: NonNegativeFloat = Field(le=1e30)


class ScheduleConfig(Section):
    kind: Literal["constant", "linear", "cosine", "piecewise"]
    final_factor: NonNegativeFloat = 0.0
    factors: SortedPoints = [(0, 1)]

    def factor(self, step: int, total_steps: int) -> float:
        if self.kind in ("constant", "piecewise"):
            return interpolate(self.factors, step)
        return anneal(self.kind, self.final_factor, step / total_steps)


class ExplorationConfig(Target):
    target: str = Field(SAMPLING, alias="_target_")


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

    def learning_rate(self, step: int) -> float:
        return self.optimizer.lr


class ImaginationConfig(Section):
    iterations: NonNegativeInt
    num_envs: PositiveInt = Field(le=65_536)
    horizon: Scheduled
    max_novelty: PositiveFloat | None
    curiosity: NonNegativeFloat


class DataConfig(Section):
    source: str | None
    validation_ratio: float = Field(0.0, ge=0, lt=1)
    patience: PositiveInt | None = None
    actions: Literal["auto", "discrete", "continuous"] = "auto"


class FineTuneConfig(Section):
    critic_steps: NonNegativeInt | None
    min_std: PositiveFloat
    trial_episodes: NonNegativeInt = 0


class EvalConfig(Section):
    every: NonNegativeInt | None
    episodes: NonNegativeInt
    max_steps: PositiveInt | None
    video: bool


class CheckpointConfig(Section):
    every: NonNegativeInt | None


def is_cloning(values: dict[str, Any]) -> bool:
    """`Config.clones`, for values that have not been parsed."""
    return bool(values["loss"].get("algorithm") == "bc")


class Config(Section):
    name: str
    seed: NonNegativeInt
    total_steps: PositiveInt
    resume: str | None
    init_from: str | None
    loss: LossConfig
    env: EnvConfig
    model: ModelConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    exploration: ExplorationConfig
    grad_clip: PositiveFloat | None
    data: DataConfig | None = None
    dynamics: DynamicsConfig | None = None
    imagination: ImaginationConfig | None = None
    fine_tune: FineTuneConfig | None
    rollout_length: PositiveInt = 1
    minibatch_size: PositiveInt | None = None
    epochs: PositiveInt = 1
    workers: PositiveInt = Field(1, le=256)
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log_every: PositiveInt | None
    device: Annotated[str, AfterValidator(_device)]
    threads: Annotated[PositiveInt, Field(le=1024)] | Literal["auto"]
    compile: bool | Literal["auto"]
    engine: Literal["local", "ray"]
    rank_timeout: PositiveFloat = 900
    hooks: NamedTarget | None

    @property
    def rollout_size(self) -> int:
        return (self.imagination or self.env).num_envs * self.rollout_length

    @property
    def clones(self) -> bool:
        return self.loss.algorithm == "bc"

    @property
    def has_dataset(self) -> bool:
        return self.data is not None and bool(self.data.source)

    @property
    def minibatches(self) -> int:
        return -(-self.rollout_size // (self.minibatch_size or self.rollout_size))

    @property
    def critic_steps(self) -> int:
        """For how many env steps the critic learns alone."""
        return (self.fine_tune.critic_steps or 0) if self.fine_tune else 0

    def learning_rate(self, step: int) -> float:
        rate = self.optimizer.lr * self.schedule.factor(step, self.total_steps)
        # The optimizer has seen no actor's gradient yet, so its first steps would be too long.
        ramping = self.critic_steps <= step < 2 * self.critic_steps
        return rate * (step / self.critic_steps - 1) if ramping else rate

    def to_dict(self) -> dict[str, Any]:
        """Only the keys that were given, so that the result passes validation again."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)
