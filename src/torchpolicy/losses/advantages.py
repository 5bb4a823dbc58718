"""Advantage estimates."""

import torch
from torch import Tensor


def gae(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float | Tensor,
    gae_lambda: float | Tensor,
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016), [T, N].

    `values` is [T + 1, N] and the rest [T, N]. Where a time limit cut an episode, the next row of
    `values` belongs to a new one, so `final_values`, the value of the last observation, stands in.
    """
    following = bootstrap_values(values, final_values, terminated, truncated)
    advantages = rewards - values[:-1] + gamma * following
    decay = (~(terminated | truncated)).to(rewards.dtype) * (gamma * gae_lambda)
    # A[t] += decay[t] * A[t + 1], in log2(T) passes: each doubles the steps that a row has summed.
    span = 1
    while span < len(rewards):
        head = torch.addcmul(advantages[:-span], decay[:-span], advantages[span:])
        advantages = torch.cat([head, advantages[-span:]])
        decay = torch.cat([decay[:-span] * decay[span:], decay[-span:]])
        span *= 2
    return advantages


def bootstrap_values(
    values: Tensor, final_values: Tensor, terminated: Tensor, truncated: Tensor
) -> Tensor:
    """The value of each step's next observation, [T, N], which is 0 after a termination."""
    return torch.where(truncated, final_values, values[1:]) * ~terminated


def standardize(advantages: Tensor) -> Tensor:
    if len(advantages) == 1:  # one row has no spread
        return advantages
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
