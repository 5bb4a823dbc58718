"""The defaults of A3C, A2C and PPO that follow from the env, or from the policy that they start
with."""

import math
from collections.abc import Collection
from typing import Any

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.config.flat import assign
from torchpolicy.config.schema import Target
from torchpolicy.config.targets import takes
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.spaces.observations import is_image

CAUTIOUS_RATE = 3e-4  # a higher one can kill a CNN's units, or undo what a policy has learned
LEAST_FIRST_STD, SUM_OF_FIRST_STDS = 0.35, 2.45
SHORT_RUN = 200_000  # steps
FEWEST_IMAGES = 1024  # in a rollout; a CNN would learn fewer by heart


class PolicyGradient(Algorithm):
    @classmethod
    def suit(cls, values: dict[str, Any], nulls: Collection[str], env: BatchedEnv) -> None:
        size = sum(math.prod(leaf.shape) for leaf in env.actions.values() if leaf.is_box)
        is_short = values["total_steps"] < SHORT_RUN
        chosen = _for_continuous(size) if size else {}
        if is_short and not size:
            # ReLU ends higher. But where every step costs, it and forgetting explore far later.
            chosen |= {"model.activation": "tanh", "forgetting.returns": 0}
        if any(is_image(x, values["model"].get("encoder", "auto")) for x in env.obs.values()):
            length, envs = values["rollout_length"], values["env"]["num_envs"]
            chosen["rollout_length"] = length * math.ceil(FEWEST_IMAGES / (length * envs))
            chosen["optimizer.lr"] = 1e-3 if is_short else CAUTIOUS_RATE
            chosen["loss.entropy_coeff"] = 0.0 if size else 0.01
        if values["init_from"]:
            chosen["optimizer.lr"] = CAUTIOUS_RATE
            chosen.pop("model.activation", None)
        if size and "loss.bounds_coeff" in nulls and _can_weigh_bounds(values):
            chosen["loss.bounds_coeff"] = 0.02
        if not size and values["loss"].get("bounds_coeff"):
            raise UserError(
                "loss.bounds_coeff has no effect without continuous actions. Remove it."
            )
        assign(values, {key: chosen[key] for key in chosen.keys() & nulls})


def _can_weigh_bounds(values: dict[str, Any]) -> bool:
    """A user's distribution may keep to its bounds in another way."""
    taken, _ = takes("loss", Target.model_validate(values["loss"]))
    return "bounds_coeff" in taken and values["model"].get("distribution") is None


def _for_continuous(size: int) -> dict[str, Any]:
    # Little noise settles on the first way that it finds, but much in many actions fells a body.
    std = min(max(SUM_OF_FIRST_STDS / size, LEAST_FIRST_STD), 1)
    return {
        "loss.gamma": 0.99,
        # A discrete policy that has solved its task would be unsettled by noise that is scaled up.
        "loss.normalize_advantages": True,
        "model.activation": "tanh",
        "model.init_log_std": round(math.log(std), 2),
    }
