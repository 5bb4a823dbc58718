"""Builds modules in float32, and no larger than the checkpoint that they are for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchpolicy.config.schema import Config
from torchpolicy.config.targets import is_built_in
from torchpolicy.errors import UserError

_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn
# Numbers that a constructor may make and not keep. A user's may build a backbone and drop most.
SPARE, SPARE_FOR_USERS = 2**20, 2**28


@contextmanager
def building(config: Config, weights: dict[str, np.ndarray] | None) -> Iterator[None]:
    """Modules that are made inside are float32, whatever torch's default. With the `weights` of a
    checkpoint, they cannot be much larger than those."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        if weights is None:
            yield
        else:
            spare = SPARE if is_built_in(config.model) else SPARE_FOR_USERS
            with _Budget(4 * sum(np.size(array) for array in weights.values()) + spare):
                yield
    finally:
        torch.set_default_dtype(default)


class _Budget(TorchFunctionMode):
    def __init__(self, numbers: int) -> None:
        super().__init__()
        self._left = numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args:
            self._left -= math.prod(args if isinstance(args[0], int) else args[0])
            if self._left < 0:
                raise UserError(
                    "the checkpoint's config describes a far larger network than its tensors hold."
                    "\nIt has been altered; restore it from a copy."
                )
        return func(*args, **(kwargs or {}))
