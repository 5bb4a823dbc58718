"""Networks from encoded observations to distribution parameters and values."""

from torchpolicy.models.action_values import ImplicitActorCritic, QNetwork, SoftActorCritic
from torchpolicy.models.actor_critic import ActorCritic
from torchpolicy.models.base import Model

__all__ = ["ActorCritic", "ImplicitActorCritic", "Model", "QNetwork", "SoftActorCritic"]
