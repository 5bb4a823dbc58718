"""Going on from a cloned policy by reinforcement learning, without wrecking it first.

A clone's critic is untrained, so the first advantages are noise; and its Gaussian is so narrow that
an ordinary step moves the policy many deviations. So the critic learns alone at first, the Gaussian
is widened, and the learning rate then rises from zero (see `Config.learning_rate`). The observation
statistics stay those of the demonstrations, since moving them would move the policy.
"""

import math

import torch
from torch import Tensor

from torchpolicy.policy import TorchPolicy
from torchpolicy.spaces.distributions import Gaussian
from torchpolicy.spaces.leaves import Tensors

FINE_TUNING_KL = 0.02  # PPO's `target_kl`, unless one is given


def widen(policy: TorchPolicy, min_std: float) -> None:
    for part in policy.network.distribution.parts:
        if isinstance(part, Gaussian):
            part.log_std.detach().clamp_(min=math.log(min_std))


def critic_mask(policy: TorchPolicy, batch: Tensors) -> Tensor:
    """A flat tensor that is 1 for the parameters that actions do not depend on, and 0 elsewhere."""
    network, parameters = policy.network, list(policy.updater.parameters.values())
    names = [*network.env_inputs, *network.state_inputs]
    with torch.backends.cudnn.flags(enabled=False):  # its RNNs have no gradient in eval mode
        logits, _, _ = network({name: batch[name][:1] for name in names if name in batch})
    acting = logits.sum() + sum(p.sum() for p in network.distribution.parameters())
    gradients = torch.autograd.grad(acting, parameters, allow_unused=True)
    pairs = zip(parameters, gradients, strict=True)
    return torch.cat([p.new_full((p.numel(),), float(gradient is None)) for p, gradient in pairs])
