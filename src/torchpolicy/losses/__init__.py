"""Pure functions of tensors: `loss(output, batch, **coefficients) -> (scalar, statistics)`."""

from torchpolicy.losses.advantages import gae
from torchpolicy.losses.cloning import behaviour_cloning
from torchpolicy.losses.interface import Output, needs
from torchpolicy.losses.policy_gradient import actor_critic, ppo
from torchpolicy.losses.temporal_difference import dqn, iql, sac

__all__ = [
    "Output",
    "actor_critic",
    "behaviour_cloning",
    "dqn",
    "gae",
    "iql",
    "needs",
    "ppo",
    "sac",
]
