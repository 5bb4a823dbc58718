"""What a policy needs of a model."""

from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.config.schema import ModelConfig


class Model(nn.Module):
    """Implement `forward`. A recurrent model also sets `state_sizes` and implements `step`.

    `observation_space` describes what the model receives, which is already encoded: a float32 Box,
    or a flat Dict of them where there are several inputs. Every tensor starts with a batch axis.
    """

    state_sizes: tuple[int, ...] = ()  # each state tensor is [B, size], and starts at zero

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        num_outputs: int,
        config: ModelConfig,
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.action_space = action_space
        self.num_outputs = num_outputs
        self.config = config

    def encode(self, obs: Any) -> Any:
        """Optional work before the recurrence, done for all time steps at once."""
        return obs

    def step(self, features: Any, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One time step. The policy unrolls it, and resets the state when an episode starts."""
        raise NotImplementedError(f"{type(self).__name__} has state_sizes, so it needs `step`")

    def forward(self, features: Any) -> tuple[Tensor, Tensor]:
        """The distribution's parameters, [B, num_outputs], and the value, [B]."""
        raise NotImplementedError(f"{type(self).__name__} needs `forward`")

    def variables(self, as_dict: bool = False) -> list[nn.Parameter] | dict[str, nn.Parameter]:
        named = dict(self.named_parameters())
        return named if as_dict else list(named.values())

    def trainable_variables(
        self, as_dict: bool = False
    ) -> list[nn.Parameter] | dict[str, nn.Parameter]:
        named = {name: p for name, p in self.named_parameters() if p.requires_grad}
        return named if as_dict else list(named.values())
