"""The actor-critic losses. Every tensor is [B]; coefficients are scalar tensors.

`batch["returns"]`, `batch["advantages"]` and `output.value` are in the critic's normalised units.
"""

import torch
from torch import Tensor

from torchpolicy.losses.advantages import standardize
from torchpolicy.losses.interface import Batch, Loss, Output


def actor_critic(
    output: Output,
    batch: Batch,
    *,
    value_coeff: Tensor,
    entropy_coeff: Tensor,
    normalize_advantages: bool,
    bounds_coeff: Tensor | float = 0.0,
) -> Loss:
    """The loss of A3C and A2C (Mnih et al. 2016)."""
    advantages = standardize(batch["advantages"]) if normalize_advantages else batch["advantages"]
    policy_loss = -(output.logp * advantages).mean()
    total, stats = _with_critic_and_entropy(policy_loss, output, batch, value_coeff, entropy_coeff)
    # Far beyond a bound, every sample is clipped alike, and nothing else would bring a mean back.
    if (overshoot := output.overshoot) is not None:
        stats["loss/bounds"] = overshoot.mean()
        total = total + bounds_coeff * stats["loss/bounds"]
    return total, stats


def ppo(
    output: Output,
    batch: Batch,
    *,
    clip: Tensor,
    value_coeff: Tensor,
    entropy_coeff: Tensor,
    normalize_advantages: bool,
) -> Loss:
    """PPO's clipped objective (Schulman et al. 2017, eq. 9)."""
    advantages = standardize(batch["advantages"]) if normalize_advantages else batch["advantages"]
    log_ratio = _log_ratio(output, batch)
    ratio = log_ratio.exp()
    # The same as min(ratio * A, clipped ratio * A), with a cheaper backward pass.
    clipped = ratio.detach().clamp(1 - clip, 1 + clip)
    surrogate, bound = ratio * advantages, clipped * advantages
    policy_loss = -torch.where(bound < surrogate, bound, surrogate).mean()
    total, stats = _with_critic_and_entropy(policy_loss, output, batch, value_coeff, entropy_coeff)
    stats["policy/kl"] = _kl(ratio, log_ratio)
    stats["policy/clip_fraction"] = (clipped != ratio).float().mean()
    return total, stats


def kl_from_actor(output: Output, batch: Batch) -> Tensor:
    """An estimate of how far the policy has moved since it took the batch's actions."""
    log_ratio = _log_ratio(output, batch)
    return _kl(log_ratio.exp(), log_ratio)


def _kl(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    return (ratio - 1 - log_ratio).mean()


def _log_ratio(output: Output, batch: Batch) -> Tensor:
    return (output.logp - batch["logp"]).clamp(-20.0, 20.0)  # exp must stay finite


def _with_critic_and_entropy(
    policy_loss: Tensor, output: Output, batch: Batch, value_coeff: Tensor, entropy_coeff: Tensor
) -> Loss:
    value_loss = (output.value - batch["returns"]).square().mean()
    entropy = output.entropy.mean()
    total = policy_loss + value_coeff * value_loss - entropy_coeff * entropy
    return total, {"loss/policy": policy_loss, "loss/value": value_loss, "loss/entropy": entropy}
