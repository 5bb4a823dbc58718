"""The typed config. The YAML files in conf/ give the defaults and explain each key."""

import re
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from torchpolicy.config.flat import merged
from torchpolicy.config.references import resolved
from torchpolicy.schedules import Points, anneal, interpolate

if TYPE_CHECKING:
    from torchpolicy.config.settings import Traits


def sorted_points(points: Points) -> Points:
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
    list[tuple[NonNegativeFloat, float]], Field(min_length=1), AfterValidator(sorted_points)
]
Scheduled = Annotated[SortedPoints, BeforeValidator(_as_points)]
Width = Annotated[PositiveInt, Field(le=16_384)]
SAMPLING, ACTOR_CRITIC = "torchpolicy.exploration.sample", "torchpolicy.models.ActorCritic"


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        ser_json_inf_nan="constants",  # or an argument for a user's code would become None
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
    processes: PositiveInt | Literal["auto"] | None = None  # None: one for each env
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
            "kwargs": merged(other["kwargs"], self.kwargs),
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
    critic_only: list[str] = []
    outputs_are_values: bool = False  # of discrete actions; a state's is then its best legal one's
    init_log_std: float = 0.0
    learn_std: bool = True
    components: PositiveInt = Field(1, le=64)
    distribution: NamedTarget | None = None
    core: Literal["lstm", "gru"] | None = None
    core_size: PositiveInt = Field(64, le=16_384)
    sequence_length: PositiveInt | None = None


class LossConfig(Target):
    """Its other keys are the algorithm's settings and the function's arguments."""

    algorithm: str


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


class GroupConfig(Section):
    """What is not given is the run's. Other keys are the optimizer's, such as `weight_decay`."""

    model_config = ConfigDict(extra="allow")
    lr: NonNegativeFloat | None = None
    grad_clip: PositiveFloat | None = None
    every: PositiveInt = 1  # updates
    target_rate: Fraction | None = None


class Forgetting(Section):
    observations: NonNegativeFloat = Field(default=0, le=1000)
    returns: NonNegativeFloat = Field(default=0, le=1000)


class FineTuneConfig(Section):
    critic_steps: NonNegativeInt | None
    min_std: PositiveFloat
    trial_episodes: NonNegativeInt = 0


class EvalEnvConfig(Section):
    id: str | None = None
    kwargs: dict[str, Any] = {}
    wrappers: list[NamedTarget] | None = None
    from_python: bool = False

    @property
    def is_held_out(self) -> bool:
        return bool(self.id or self.kwargs or self.wrappers is not None or self.from_python)

    def over(self, env: EnvConfig) -> EnvConfig:
        """What is not given here is that of `env`, but another env inherits no kwargs."""
        if not self.is_held_out:
            return env
        name = None if self.from_python else self.id or env.id
        return env.model_copy(
            update={
                "id": name,
                "kwargs": merged(env.kwargs if name == env.id else {}, self.kwargs),
                "wrappers": env.wrappers if self.wrappers is None else self.wrappers,
                "backend": "async" if env.backend == "async" else "auto",
                "processes": env.processes if name == env.id else "auto",
                "log_info": [],
            }
        )


class EvalConfig(Section):
    every: NonNegativeInt | None
    episodes: NonNegativeInt
    max_steps: PositiveInt | None
    video: bool
    env: EvalEnvConfig = EvalEnvConfig()
    stop_at: float | None = None
    patience: PositiveInt | None = None

    def asks_for(self, key: str) -> bool:
        value = getattr(self, key)
        return self.env.is_held_out if key == "env" else value is not None and value is not False


class CheckpointConfig(Section):
    every: NonNegativeInt | None


class Config(Section):
    """The keys of every run. The others are its algorithm's, and `settings` gives them typed."""

    model_config = ConfigDict(extra="allow")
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
    groups: dict[str, GroupConfig] = {}
    fine_tune: FineTuneConfig | None
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log_every: PositiveInt | None
    device: Annotated[str, AfterValidator(_device)]
    threads: Annotated[PositiveInt, Field(le=1024)] | Literal["auto"]
    compile: bool | Literal["auto"]
    engine: Literal["local", "ray"]
    rank_timeout: PositiveFloat = 900
    hooks: NamedTarget | None
    callbacks: list[NamedTarget] = []
    tracker: Target | None = None

    # These three import the algorithm, which acting does without.

    @cached_property
    def algorithm(self) -> Any:
        from torchpolicy.config.settings import algorithm_named

        return algorithm_named(self.loss.algorithm)

    @cached_property
    def settings(self) -> Any:
        from torchpolicy.config.validation import settings_of

        return settings_of(self)

    @property
    def traits(self) -> "Traits":
        traits: Traits = self.algorithm.traits
        return traits

    @property
    def critic_steps(self) -> int:
        """For how many env steps the critic learns alone."""
        return (self.fine_tune.critic_steps or 0) if self.fine_tune else 0

    def learning_rate(self, step: int, configured: float) -> float:
        rate = configured * self.schedule.factor(step, self.total_steps)
        # The optimizer has seen no actor's gradient yet, so its first steps would be too long.
        start = self.critic_steps
        return rate * (step / start - 1) if start <= step < 2 * start else rate

    def to_dict(self) -> dict[str, Any]:
        """Only the keys that were given, so that the result passes validation again."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)
