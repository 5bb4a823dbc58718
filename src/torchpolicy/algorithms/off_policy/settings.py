"""The keys of SAC and DQN. conf/loss/sac.yaml and dqn.yaml explain them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from torchpolicy.config.arguments import loss_of
from torchpolicy.config.schema import Config, Fraction, Section
from torchpolicy.config.settings import Settings, Workload, fill_nulls
from torchpolicy.config.targets import is_built_in, locate
from torchpolicy.data.settings import DataSource
from torchpolicy.errors import UserError
from torchpolicy.experience.advantages import Discount
from torchpolicy.models import SoftActorCritic
from torchpolicy.schedules import Points

HINDSIGHT = 4  # relabelled steps for each real one
SHORT_RUN, LONG_RUN = 10_000, 50_000
# Within bounds, no distribution has the entropy of a Gaussian wider than 0.48.
_RANGES = {"huber": (1e-6, 1e30), "pessimism": (0, 1), "target_std": (0.01, 0.45)}
_RANGES |= {"expectile": (0.01, 0.99), "beta": (0, 20), "max_weight": (1, 1e6)}
ROWS_FOR_EACH_ENV = 40  # at the least: a stack's older frames, and a few steps


def _ratio(value: Any) -> Any:
    return HINDSIGHT * value if isinstance(value, bool) else value


class Returns(Section):
    gamma: Discount
    n_step: PositiveInt = Field(le=100)


class ReplaySettings(Section):
    capacity: PositiveInt
    start: NonNegativeInt
    updates_per_step: float = Field(gt=0, le=1000)
    recency: float = Field(ge=1, le=100)
    hindsight: Annotated[NonNegativeFloat, BeforeValidator(_ratio)] | Literal["auto"]


class Data(DataSource):
    share: Fraction


class SamplingSettings(Settings):
    """Of any algorithm that learns from steps drawn one by one."""

    loss: Returns
    minibatch_size: PositiveInt
    least_spread: Fraction

    def check(self, config: Config) -> None:
        model = config.model
        if model.core or model.prev_action or model.prev_reward:
            raise no_memory(config)
        if is_built_in(config.loss):
            _check_coefficients(loss_of(config)[1].scheduled)


class OffPolicySettings(SamplingSettings):
    replay: ReplaySettings
    data: Data
    rollout_length: PositiveInt

    may_change: ClassVar[tuple[str, ...]] = "replay", "minibatch_size", "data.share"
    most_random_steps: ClassVar[int] = 2000
    first_action_cost: ClassVar[float] = 0.1

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        super().fill(values, total_steps)
        first_cost = cls.first_action_cost if values.get("init_from") is None else 0
        defaults = {
            "replay.start": min(total_steps // 10, cls.most_random_steps),
            "replay.updates_per_step": cls.updates_per_step_for(total_steps),
            "loss.gamma": cls.gamma_for(total_steps),
            "loss.action_cost": [[0, first_cost], [max(total_steps * 3 // 10, 1), 0]],
        }
        fill_nulls(values, defaults)

    @staticmethod
    def gamma_for(total_steps: float) -> float:
        return 0.99

    @staticmethod
    def updates_per_step_for(total_steps: float) -> float:
        return 2 if total_steps < SHORT_RUN else 1

    def check(self, config: Config) -> None:
        super().check(config)
        model = config.model
        given = {"critic_only": model.critic_only, "init_log_std": model.init_log_std}
        for key, value in (given | {"learn_std": not model.learn_std}).items():
            if value:
                raise UserError(
                    f"model.{key} has no effect with loss={config.loss.algorithm}. Remove it."
                )
        if self.replay.capacity < (least := ROWS_FOR_EACH_ENV * config.env.num_envs):
            raise UserError(
                f"replay.capacity={self.replay.capacity} is too small for "
                f"{config.env.num_envs} envs.\nGive at least {least}."
            )
        if self.replay.start >= config.total_steps:
            raise UserError(
                f"replay.start={self.replay.start} leaves nothing of total_steps="
                f"{config.total_steps} to learn in.\nLower it."
            )

    def workload(self, config: Config) -> Workload:
        # Compiling saves about as much on ten steps of acting as on one update.
        each = self.replay.updates_per_step + 0.1 / config.env.num_envs
        return Workload(config.total_steps * each, self.minibatch_size)


class SacSettings(OffPolicySettings):
    @staticmethod
    def gamma_for(total_steps: float) -> float:
        return 0.995 if total_steps >= LONG_RUN else 0.99

    def check(self, config: Config) -> None:
        super().check(config)
        if is_built_in(config.loss):
            locate("model", config.model, SoftActorCritic)
            if config.model.distribution is None:
                raise UserError("loss=sac needs its model.distribution. Leave it as it is.")


def _check_coefficients(scheduled: dict[str, Points]) -> None:
    for name, (low, high) in _RANGES.items():
        if not all(low <= value <= high for _, value in scheduled.get(name, ())):
            raise UserError(f"loss.{name} must be from {low:g} to {high:g}.")


def no_memory(config: Config) -> UserError:
    return UserError(
        f"loss={config.loss.algorithm} learns from single steps, so it cannot train a recurrent "
        "model or use model.prev_action or model.prev_reward.\nUse model=auto, with "
        "gymnasium.wrappers.FrameStackObservation if the state is hidden; or use loss=ppo."
    )
