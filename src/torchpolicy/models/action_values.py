"""The models of DQN, SAC and IQL. Each can `adopt` the actor of an `ActorCritic`."""

import math
from typing import Any

import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from torchpolicy.config.schema import ModelConfig, Section, Width
from torchpolicy.config.validation import parse_section
from torchpolicy.models.actor_critic import ActorCritic
from torchpolicy.models.base import Model
from torchpolicy.models.ensemble import NormedEnsemble
from torchpolicy.models.layers import Encoders, plain_mlp
from torchpolicy.spaces.encoded_actions import ActionEncoder
from torchpolicy.spaces.leaves import Leaves

FEW_FEATURES, MOST_ACTION_GAIN = 20, 8


class QSettings(Section):
    layer_norm: bool = True
    dueling: bool = True


class CriticSettings(Section):
    critic_hidden: tuple[Width, ...] = (128, 128)
    critic_layer_norm: bool = True
    critics: PositiveInt = Field(2, le=64)


class SoftSettings(CriticSettings):
    layer_norm: bool = True
    init_temperature: PositiveFloat = 0.003


class QNetwork(Model):
    """Its outputs are the actions' values, and those of independent choices add up. With
    `dueling`, each is the state's value plus an advantage (Wang et al. 2016)."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        num_outputs: int,
        config: ModelConfig,
    ) -> None:
        super().__init__(observation_space, action_space, num_outputs, config)
        own = parse_section(QSettings, "model", config.options)
        self.encoders, self._dueling = Encoders(observation_space), own.dueling
        sizes = [sum(self.encoders.sizes), *config.hidden, num_outputs + own.dueling]
        self.actor = plain_mlp(sizes, config.activation, own.layer_norm, output_gain=1.0)

    def encode(self, obs: Any) -> Tensor:
        return self.encoders.joined(obs)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        values = self.actor(features)
        if self._dueling:
            advantages, value = values[:, :-1], values[:, -1:]
            values = advantages + (value - advantages.mean(1, keepdim=True))
        return values, values[:, 0]  # the policy takes the value from the legal actions

    def adopt(self, weights: dict[str, Tensor]) -> None:
        _copy_into(self.encoders, weights, "encoders.")
        _copy_into(self.actor, weights, "actor.")


class Critic(nn.Module):
    """The image encoders, and several estimates of an action's value."""

    def __init__(self, observations: spaces.Space, actions: int, config: CriticSettings) -> None:
        super().__init__()
        self.encoders = Encoders(observations)
        sizes = [sum(self.encoders.sizes) + actions, *config.critic_hidden, 1]
        self.members = NormedEnsemble(config.critics, sizes, config.critic_layer_norm)
        # Among many observed numbers, the few of an action would hardly count.
        self._action_gain = min(max(sum(self.encoders.sizes) / FEW_FEATURES, 1), MOST_ACTION_GAIN)

    def encode(self, obs: Any) -> Tensor:
        return self.encoders.joined(obs)

    def values(self, features: Tensor, action: Tensor, learns: bool = True) -> Tensor:
        """[critics, B]. Unless it `learns`, gradients reach only the action."""
        action = action if self._action_gain == 1 else action * self._action_gain
        inputs = torch.cat([features if learns else features.detach(), action], dim=1)
        values: Tensor = self.members(inputs, learns)
        return values.squeeze(2)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.values(self.encode(obs), action)


class Temperature(nn.Module):
    def __init__(self, first: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(first)))


class SoftActorCritic(Model):
    """The actor uses the critic's encoders, and does not train them (Yarats et al. 2021)."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        num_outputs: int,
        config: ModelConfig,
    ) -> None:
        super().__init__(observation_space, action_space, num_outputs, config)
        own = parse_section(SoftSettings, "model", config.options)
        self._sizes = [math.prod(leaf.shape) for leaf in Leaves("action", action_space).values()]
        self.critic = Critic(observation_space, sum(self._sizes), own)
        sizes = [sum(self.critic.encoders.sizes), *config.hidden, num_outputs]
        self.actor = plain_mlp(sizes, config.activation, own.layer_norm, output_gain=0.01)
        self.temperature = Temperature(own.init_temperature)

    def encode(self, obs: Any) -> Tensor:
        return self.critic.encode(obs)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.actor(features.detach())
        distribution: Any = self.action_distribution
        with torch.no_grad():  # a graph leaves this out wherever the value is not asked for
            action = distribution.encode(distribution.choose(outputs, {}))
            return outputs, self.critic.values(features, action).mean(0)

    def adopt(self, weights: dict[str, Tensor]) -> None:
        _copy_into(self.critic.encoders, weights, "encoders.")
        # Each leaf's outputs are its means and then its deviations.
        means = torch.cat([torch.arange(2 * size) < size for size in self._sizes])
        _copy_into(self.actor, weights, "actor.", means)


class ImplicitActorCritic(ActorCritic):
    """The actor and the state's value, and beside them the values of actions of any kind."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        num_outputs: int,
        config: ModelConfig,
    ) -> None:
        super().__init__(observation_space, action_space, num_outputs, config)
        own = parse_section(CriticSettings, "model", config.options)
        size = ActionEncoder("action", action_space).size
        self.action_values = Critic(observation_space, size, own)

    def adopt(self, weights: dict[str, Tensor]) -> None:
        for name in ("encoders", "actor", "action_distribution"):
            _copy_into(self.get_submodule(name), weights, f"{name}.")


@torch.no_grad()
def _copy_into(
    module: nn.Module, weights: dict[str, Tensor], prefix: str, rows: Tensor | None = None
) -> None:
    """A last layer that has more outputs gets the weights in those `rows`, or its first."""
    for name, own in module.state_dict().items():
        theirs = weights[prefix + name]
        own[slice(len(theirs)) if rows is None or own.shape == theirs.shape else rows] = theirs
