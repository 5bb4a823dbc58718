"""What to subclass for an env that is written in torch."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.errors import UserError


class TensorEnv(nn.Module):
    """A batch of envs as functions of their state: a tensor, or a dict of them, with one row each.

    With `compile=true`, all methods but `reset` and `noise` are traced into a graph, unless they
    branch on data or keep anything in Python.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    max_episode_steps: int | None = None
    float_type: type | None = np.float32  # of states and noise; None keeps each array's own
    pays_from = 8  # with fewer envs, `env.backend=auto` keeps to the Gymnasium original

    def __init__(self) -> None:  # so that its signature takes no arguments, unlike a module's
        super().__init__()

    def reset(self, rng: np.random.Generator, count: int) -> Any:
        """The first states of `count` episodes, as arrays."""
        raise UserError(f"{type(self).__name__} needs a method reset(rng, count).")

    def noise(self, rng: np.random.Generator, count: int) -> Any:
        """All the randomness of `count` steps: an array, a dict of them, or None."""
        return None

    def step(self, state: Any, action: Any, noise: Any) -> tuple[Any, Tensor, Tensor]:
        """The next state, the reward, [B], and whether the episode has terminated, [B]."""
        raise UserError(f"{type(self).__name__} needs a method step(state, action, noise).")

    def observe(self, state: Any) -> Any:
        """Nested like the observation space."""
        return state

    def action_masks(self, state: Any) -> Tensor | None:
        """The legal actions, [B, flags], if only some are."""
        return None

    def truncated(self, state: Any, steps: Tensor) -> Tensor:
        """Whether to cut the episodes that have come to `state` in so many steps."""
        limit = self.max_episode_steps
        return torch.zeros_like(steps, dtype=torch.bool) if limit is None else steps >= limit
