"""Keeps the policy's normalisers up to date with the steps that enter a replay."""

from typing import Any

import torch
from torch import Tensor, nn

from torchpolicy.devices import moved
from torchpolicy.experience.hindsight import ACHIEVED, DESIRED
from torchpolicy.policy.network import Network
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.leaves import Tensors


class Scales(nn.Module, Stateful):
    """Rewards are scaled by the spread of the discounted return so far, and never shifted, since
    that would change what an ending is worth."""

    returns: Tensor
    least_reward: Tensor

    def __init__(self, network: Network, envs: int, least_spread: float, relabels: bool) -> None:
        """If a replay `relabels`, achieved goals will be given to the network as desired ones."""
        super().__init__()
        self.normalizers = nn.ModuleList(network.normalizers.values())
        self._least_spread, self._relabels = least_spread, relabels
        self._of_returns = [x for k, x in network.normalizers.items() if k == "returns"]
        self._observed = {k: x for k, x in network.normalizers.items() if k != "returns"}
        self.register_buffer("returns", torch.zeros(envs, dtype=torch.float64))
        self.register_buffer("least_reward", torch.zeros(()))
        for index, normalizer in enumerate(self._observed.values()):
            # The highest value of each entry, and minus the lowest.
            size = len(normalizer.mean)
            self.register_buffer(f"bounds_{index}", torch.full((2, size), -torch.inf))
            # The range that an earlier run or a dataset has shown is known only by its scale.
            self.register_buffer(
                f"cap_{index}", normalizer.scale.where(normalizer.count > 0, torch.inf)
            )
        self.to(network.device)

    @torch.no_grad()
    def forward(self, steps: Tensors) -> Tensors:
        """Takes [T, envs, ...] columns, `gamma`, and `least_reward`: the size of rewards that the
        replay will give though no real step may have yet."""
        steps = moved(steps, self.returns.device)
        rows = steps["rewards"].numel()
        for index, (name, normalizer) in enumerate(self._observed.items()):
            values, bounds = steps[name].reshape(rows, -1), self.get_buffer(f"bounds_{index}")
            if name == DESIRED and self._relabels:
                values = torch.cat([values, steps[ACHIEVED].reshape(rows, -1).to(values.dtype)])
            normalizer.merge(normalizer.measure(values), len(values))
            # An entry that is nearly always the same, as a contact force is, would be blown up.
            highest, lowest = values.amax(0).float(), values.amin(0).float()
            bounds.copy_(bounds.maximum(torch.stack([highest, -lowest])))
            limit = (self._least_spread * bounds.sum(0)).reciprocal()
            normalizer.scale.copy_(
                normalizer.scale.minimum(limit).minimum(self.get_buffer(f"cap_{index}"))
            )
        self.least_reward.copy_(self.least_reward.maximum(steps["least_reward"]))
        for normalizer in self._of_returns:  # none with `model.normalize_values=false`
            normalizer.merge(normalizer.measure(self._discounted(steps)), rows)
            least = (normalizer.mean.abs() / 10).maximum(self.least_reward.double() / 4)
            spread = normalizer.var.sqrt().maximum(least)
            normalizer.scale.copy_(spread.where(spread > 0, 1.0).clamp(min=1e-36).reciprocal())
            normalizer.shift.zero_()
        return {}

    def _discounted(self, steps: Tensors) -> Tensor:
        """Each step's sum of its episode's rewards so far, the older ones discounted."""
        returns, decay = steps["rewards"].double(), steps["gamma"] * ~steps["episode_start"]
        span = 1
        while span < len(returns):  # each pass doubles the steps that a row has summed
            returns = torch.cat([returns[:span], returns[span:] + decay[span:] * returns[:-span]])
            decay = torch.cat([decay[:span], decay[span:] * decay[:-span]])
            span *= 2
        returns = returns + decay * self.returns
        self.returns.copy_(returns[-1])
        return returns

    def state(self) -> Any:
        return dict(self.named_buffers(recurse=False))

    def load_state(self, state: Any) -> None:
        for name, saved in state.items():
            self.get_buffer(name).copy_(torch.tensor(saved))
