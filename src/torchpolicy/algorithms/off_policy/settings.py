"""The keys of SAC and DQN. conf/loss/sac.yaml and dqn.yaml explain them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from torchpolicy.config.schema import Config, Fraction, Section
from torchpolicy.config.settings import Settings, Workload
from torchpolicy.errors import UserError
from torchpolicy.experience.advantages import Discount

HINDSIGHT = 4  # relabelled steps for each real one
MOST_RANDOM_STEPS, LONG_RUN, FIRST_ACTION_COST = 2000, 50_000, 0.1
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


class Data(Section):
    source: str | None
    share: Fraction


class OffPolicySettings(Settings):
    loss: Returns
    replay: ReplaySettings
    data: Data
    rollout_length: PositiveInt
    minibatch_size: PositiveInt
    least_spread: Fraction

    may_change: ClassVar[tuple[str, ...]] = "replay", "minibatch_size", "data.share"

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        super().fill(values, total_steps)
        if isinstance(replay := values.get("replay"), dict) and replay.get("start", 0) is None:
            replay["start"] = min(total_steps // 10, MOST_RANDOM_STEPS)
        if values["loss"].get("gamma", 0) is None:
            values["loss"]["gamma"] = 0.995 if total_steps >= LONG_RUN else 0.99
        if values["loss"].get("action_cost", 0) is None:
            first = FIRST_ACTION_COST if values.get("init_from") is None else 0
            values["loss"]["action_cost"] = [[0, first], [max(total_steps * 3 // 10, 1), 0]]

    def check(self, config: Config) -> None:
        model = config.model
        if model.core or model.prev_action or model.prev_reward:
            raise no_memory(config)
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


def no_memory(config: Config) -> UserError:
    return UserError(
        f"loss={config.loss.algorithm} learns from single steps, so it cannot train a recurrent "
        "model or use model.prev_action or model.prev_reward.\nUse model=auto, with "
        "gymnasium.wrappers.FrameStackObservation if the state is hidden; or use loss=ppo."
    )
