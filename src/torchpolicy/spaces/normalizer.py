"""Running mean and variance."""

import torch
from torch import Tensor, nn

# Numbers that are widened to float64 at a time: over 32 MiB, which malloc gives back when freed.
CHUNK = 5_000_000


class Normalizer(nn.Module):
    """Standardises the last axis. Only `merge` changes the statistics; a call never does.

    No threshold here is absolute, so the result does not depend on the units.
    """

    count: Tensor
    mean: Tensor
    var: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(
        self, size: int, dtype: torch.dtype = torch.float32, constant_gain: float = 1.0
    ) -> None:
        """An entry that has never varied is scaled by `constant_gain` over its own size."""
        super().__init__()
        self._constant_gain = constant_gain
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.ones(size, dtype=torch.float64))
        # Derived from the above, so that each step of a rollout costs two operations.
        self.register_buffer("shift", torch.zeros(size, dtype=dtype))
        self.register_buffer("scale", torch.ones(size, dtype=dtype))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.shift).mul_(self.scale)

    def invert(self, normalized: Tensor) -> Tensor:
        return torch.addcdiv(self.shift, normalized, self.scale)

    def knows_units(self) -> Tensor:
        """Whether it has seen anything but zeros."""
        return self.count * (self.var + self.mean.abs()) > 0

    def measure(self, rows: Tensor) -> Tensor:
        """The mean and variance of `rows` as [2, size], for `merge` here or in another process."""
        rows = rows.reshape(-1, len(self.mean))
        if rows.numel() <= CHUNK:
            return _moments(rows)
        return torch.cat([_moments(x) for x in rows.split(CHUNK // len(rows) + 1, dim=1)], dim=1)

    def merge(self, moments: Tensor, rows: int, forgetting: float = 0) -> None:
        """Adds `rows` rows with these moments (Chan et al. 1979). The n-th row weighs about n to
        the power of `forgetting`."""
        total = self.count + rows
        # Exactly 0 at first, so nothing is left of the initial values.
        kept = self.count / (total + forgetting * rows if forgetting else total)
        delta = self.mean - moments[0]
        self.var.copy_(
            self.var * kept + torch.addcmul(moments[1], delta * delta, kept) * (1 - kept)
        )
        self.mean.copy_(torch.addcmul(moments[0], delta, kept))
        self.count.copy_(total)
        std, size = self.var.sqrt(), self.mean.abs()
        # Summing leaves a constant with a spread of about 1e-16 times its size.
        varies, size = std > 1e-13 * size, size + (size == 0).double()
        spread = torch.where(varies, std, size / self._constant_gain)
        self.shift.copy_(self.mean)
        self.scale.copy_(spread.clamp(min=1e-36).reciprocal())


def _moments(rows: Tensor) -> Tensor:
    rows = rows.double()
    mean = rows.mean(0)
    return torch.stack([mean, (rows - mean).square().mean(0)])
