"""Running mean and variance."""

import torch
from torch import Tensor, nn


class Normalizer(nn.Module):
    """Standardises the last axis. Only `merge` changes the statistics; a call never does."""

    count: Tensor
    mean: Tensor
    var: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.ones(size, dtype=torch.float64))
        # Derived from the above, so that each step of a rollout costs two operations.
        self.register_buffer("shift", torch.zeros(size, dtype=dtype))
        self.register_buffer("scale", torch.ones(size, dtype=dtype))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.shift) * self.scale

    def invert(self, normalized: Tensor) -> Tensor:
        return torch.addcdiv(self.shift, normalized, self.scale)

    def measure(self, rows: Tensor) -> Tensor:
        """The mean and variance of `rows` as [2, size], for `merge` here or in another process."""
        rows = rows.reshape(-1, len(self.mean)).double()
        mean = rows.mean(0)
        return torch.stack([mean, (rows - mean).square().mean(0)])

    def merge(self, moments: Tensor, rows: int) -> None:
        """Adds `rows` rows with these moments (Chan et al. 1979)."""
        self.count.add_(rows)
        weight = self.count.reciprocal() * rows
        delta = moments[0] - self.mean
        self.mean.addcmul_(delta, weight)
        self.var.lerp_(torch.addcmul(moments[1], delta, moments[0] - self.mean), weight)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.var + 1e-8).rsqrt())
