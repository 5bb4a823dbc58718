"""The defaults of A3C, A2C and PPO that follow from the env, or from the policy that they start
with."""

import math
from collections.abc import Collection
from typing import Any

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.spaces.observations import is_image

CAUTIOUS_RATE = 3e-4  # a higher one can kill a CNN's units, or undo what a policy has learned
LEAST_FIRST_STD = 0.35
SHORT_RUN = 200_000  # steps


class PolicyGradient(Algorithm):
    @classmethod
    def suit(cls, values: dict[str, Any], nulls: Collection[str], env: BatchedEnv) -> None:
        model = values["model"]
        has_images = any(is_image(x, model.get("encoder", "auto")) for x in env.obs.values())
        if "optimizer.lr" in nulls and (has_images or values["init_from"]):
            values["optimizer"]["lr"] = CAUTIOUS_RATE
        size = sum(math.prod(leaf.shape) for leaf in env.actions.values() if leaf.is_box)
        if "loss.gamma" in nulls and size:
            values["loss"]["gamma"] = 0.99
        # ReLU ends higher with discrete actions. But under a cost for each step, it and a scale
        # that forgets both take far longer to explore.
        is_short = not size and values["total_steps"] < SHORT_RUN
        if "model.activation" in nulls and (size or is_short) and not values["init_from"]:
            model["activation"] = "tanh"
        if "forgetting.returns" in nulls and is_short:
            values["forgetting"]["returns"] = 0
        is_ours = values["loss"]["_target_"] == "torchpolicy.losses.actor_critic"
        if "loss.bounds_coeff" in nulls and size and is_ours:
            values["loss"]["bounds_coeff"] = 0.02
        # A discrete policy that has solved its task would be unsettled by noise that is scaled up.
        if "loss.normalize_advantages" in nulls and "normalize_advantages" in values["loss"]:
            values["loss"]["normalize_advantages"] = size > 0
        if "model.init_log_std" in nulls and size > 1:
            # Noise of the same length for any number of actions: more throws a body over.
            model["init_log_std"] = round(math.log(max(size**-0.5, LEAST_FIRST_STD)), 2)
