"""What a loss is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchpolicy.errors import UserError, suggest
from torchpolicy.spaces.columns import INFO, OUTCOMES

Batch = dict[str, Tensor]
Loss = tuple[Tensor, dict[str, Tensor]]  # the scalar to minimise, and statistics by tag
_OPTIONAL = (*OUTCOMES, "action", "episode_start", "next_obs", "noise")


@dataclass
class Output:
    """What the current weights make of a batch. `policy/output.py` adds heads and more."""

    logp: Tensor  # of the batch's actions
    entropy: Tensor
    value: Tensor
    logits: Tensor  # the model's outputs after masking, [B, num_outputs]
    overshoot: Tensor | None = None  # squared, of the mean action beyond its bounds


def needs[Function: Callable[..., Any]](*columns: str) -> Callable[[Function], Function]:
    """Names the columns that a loss or a post-processing step reads, beyond the usual ones."""
    for name in columns:
        if name not in _OPTIONAL and not name.startswith(INFO):
            raise UserError(f"{name} is not a column.\n{suggest(name, [*_OPTIONAL, 'info.KEY'])}")

    def mark(function: Any) -> Any:
        function.needs = frozenset(columns)
        return function

    return mark


def needs_of(function: object) -> frozenset[str]:
    return getattr(getattr(function, "func", function), "needs", frozenset())  # through a partial


class Columns(Batch):
    def __missing__(self, name: str) -> Tensor:
        raise UserError(
            f"batch['{name}'] is needed, but the batch has {', '.join(self)}.\n"
            "Name further columns with @torchpolicy.losses.needs."
        )
