"""The off-policy losses. Values are in the critic's normalised units, and tensors are [B].

`batch["rewards"]` is the discounted sum over `batch["n_steps"]` steps, or one step's reward.
"""

from typing import Any

import torch
from torch import Tensor

from torchpolicy.losses.interface import Batch, Loss, needs


def td_target(output: Any, batch: Batch, gamma: Tensor, next_value: Tensor) -> Tensor:
    """It bootstraps at a time limit, and not at a termination."""
    discount = gamma ** batch["n_steps"] if "n_steps" in batch else gamma
    return batch["rewards"] * output.reward_scale + discount * next_value * ~batch["terminated"]


def pessimistic(values: Tensor, pessimism: Tensor) -> Tensor:
    """From the mean of [critics, B] at a pessimism of 0, to their minimum at 1."""
    return torch.lerp(values.mean(0), values.amin(0), pessimism)


@needs("rewards", "terminated", "next_obs")
def dqn(output: Any, batch: Batch, *, gamma: Tensor, huber: Tensor, double: bool) -> Loss:
    """Q-learning (Mnih et al. 2015). If `double`, the newest weights choose the next action and
    the target values it (van Hasselt et al. 2016). Either way, it is a legal one."""
    with torch.no_grad():
        next_values = output.target("model", output.next.obs)[0]
        best = output.next.greedy(output.next.logits if double else next_values)
        target = td_target(output, batch, gamma, (next_values * best).sum(1))
    value = (output.logits * output.action).sum(1)
    error = (value - target).abs()
    within = error.detach().minimum(huber)
    loss = (within * (error - within / 2)).mean()
    return loss, {"loss/value": loss, "value/mean": value.mean() / output.reward_scale}


@needs("rewards", "terminated", "next_obs", "noise")
def sac(
    output: Any,
    batch: Batch,
    *,
    gamma: Tensor,
    pessimism: Tensor,
    target_std: Tensor,
    action_cost: Tensor,
) -> Loss:
    """Soft actor-critic with a learned temperature (Haarnoja et al. 2018). Each of its three terms
    reaches only its own weights."""
    critic, log_temperature = output.model.critic, output.model.temperature.log
    temperature = log_temperature.detach().exp()
    with torch.no_grad():
        next_action, next_logp = output.next.resample()
        next_values = output.target("critic", output.next.obs, next_action)
        soft_value = pessimistic(next_values, pessimism) - temperature * next_logp
        target = td_target(output, batch, gamma, soft_value)
    values = critic.values(output.features, output.action)
    value_loss = (values - target).square().mean(1).sum() / 2
    statistics = {"loss/value": value_loss, "value/mean": values.mean() / output.reward_scale}
    if not (output.is_due("actor") or output.is_due("temperature")):
        return value_loss, statistics

    action, logp = output.resample()
    worth = pessimistic(critic.values(output.features, action, learns=False), pessimism)
    policy_loss = (temperature * logp - worth + action_cost * action.square().mean(1)).mean()

    # The entropy of a Gaussian of that deviation, where the bounds are -1 and 1.
    wanted, entropy = action.shape[1] * (target_std.log() + 1.4189385), -logp.detach().mean()
    temperature_loss = log_temperature * (entropy - wanted)
    return value_loss + policy_loss + temperature_loss, statistics | {
        "loss/policy": policy_loss,
        "loss/entropy": entropy,
        "sac/temperature": temperature / output.reward_scale,
    }


@needs("rewards", "terminated", "next_obs")
def iql(
    output: Any, batch: Batch, *, gamma: Tensor, expectile: Tensor, beta: Tensor, max_weight: Tensor
) -> Loss:
    """Implicit Q-learning (Kostrikov et al. 2022), which values only the actions in the data. The
    advantages are in units of their own spread, so `beta` suits rewards of any scale."""
    with torch.no_grad():
        worth = output.target("action_values", output.obs, output.action).amin(0)
        target = td_target(output, batch, gamma, output.next.value)
    values = output.model.action_values(output.obs, output.action)
    action_value_loss = (values - target).square().mean(1).sum() / 2

    advantage = worth - output.value
    value_loss = (torch.where(advantage > 0, expectile, 1 - expectile) * advantage.square()).mean()

    spread = advantage.detach().square().mean().sqrt() + 1e-8
    weights = (beta * advantage.detach() / spread).exp().minimum(max_weight)
    policy_loss = -(weights * output.logp).sum() / weights.sum()
    return action_value_loss + value_loss + policy_loss, {
        "loss/policy": policy_loss,
        "loss/value": value_loss,
        "loss/action_value": action_value_loss,
        "value/mean": output.value.mean() / output.reward_scale,
        "iql/effective_share": weights.mean().square() / weights.square().mean(),
    }
