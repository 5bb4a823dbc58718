"""The built-in model of the on-policy methods and of cloning."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.config.schema import ModelConfig
from torchpolicy.models.base import Model
from torchpolicy.models.layers import Encoders, mlp
from torchpolicy.spaces.columns import matching


class ActorCritic(Model):
    """A CNN for each image, an optional LSTM or GRU, then one MLP to act and one to value."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        num_outputs: int,
        config: ModelConfig,
    ) -> None:
        super().__init__(observation_space, action_space, num_outputs, config)
        space: Any = observation_space
        self.encoders = Encoders(space)
        names = [*space] if isinstance(space, spaces.Dict) else ["obs"]
        self._is_private = [name in matching(names, config.critic_only) for name in names]
        # The critic's own features come last, and bypass the recurrent core.
        self._private = int(np.dot(self.encoders.sizes, self._is_private))
        size = sum(self.encoders.sizes) - self._private
        if config.core is not None:
            cell, states = (nn.LSTMCell, 2) if config.core == "lstm" else (nn.GRUCell, 1)
            self.core = cell(size, config.core_size)
            for name, parameter in self.core.named_parameters():
                (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(parameter)
            size = config.core_size
            self.state_sizes = (size,) * states
        # A small last layer starts the policy near uniform.
        self.actor = mlp([size, *config.hidden, num_outputs], config.activation, output_gain=0.01)
        self.critic = mlp(
            [size + self._private, *config.hidden, 1], config.activation, output_gain=1.0
        )

    def encode(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        return self.encoders.joined(obs, np.argsort(self._is_private, kind="stable").tolist())

    def step(self, features: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        public = self._public(features)
        if isinstance(self.core, nn.LSTMCell):
            state = list(self.core(public, tuple(state)))
        else:
            state = [self.core(public, state[0])]
        if self._private:
            return torch.cat([state[0], features[:, -self._private :]], dim=1), state
        return state[0], state

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(self._public(features)), self.critic(features).squeeze(-1)

    def _public(self, features: Tensor) -> Tensor:
        return features[:, : -self._private] if self._private else features
