"""Refuses networks and rollouts that cannot fit, before memory is taken for them."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchpolicy.config.schema import Config
from torchpolicy.config.targets import is_built_in
from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Leaves, Spaces, categories
from torchpolicy.spaces.observations import is_image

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


def check_memory(config: Config, env: Spaces) -> None:
    """By a low estimate of what training takes, so that nothing that would fit is refused."""
    model, leaves = config.model, Leaves("obs", env.observation).values()
    flat = [x for x in leaves if not is_image(x, model.encoder)]
    inputs = sum(
        math.prod(x.shape) if x.is_box else int(categories(x.space)[0].sum()) for x in flat
    )
    sizes = [inputs, *(model.hidden if is_built_in(model) else ())]
    weights = 2 * sum(a * b for a, b in pairwise(sizes))
    weights += 3 * model.core_size**2 if model.core else 0
    if config.dynamics is not None:
        weights += config.dynamics.members * sum(a * b for a, b in pairwise(config.dynamics.hidden))
    rollout = 0 if config.clones else config.rollout_size
    rows = min(config.minibatch_size or rollout, rollout)
    needs = {
        # With their gradient, the optimizer's state, and copies of those to save.
        "the networks": (7 * 4 * weights, "model.hidden"),
        "a rollout": (
            rollout * sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves),
            "rollout_length or env.num_envs",
        ),
        "an update": (2 * 4 * rows * sum(sizes), "minibatch_size or rollout_length"),
    }
    total = sum(size for size, _ in needs.values()) * (
        config.workers if config.engine == "local" else 1
    )
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if total > memory:
        part = max(needs, key=needs.__getitem__)
        raise UserError(
            f"this run needs at least {total / 2**30:,.0f} GiB of memory, most of it for {part}, "
            f"but the machine has {memory / 2**30:,.0f}.\nLower {needs[part][1]}."
        )
