"""Invalid-action masks: one flag for each value of each discrete choice, in the space's order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from torchpolicy.errors import UserError
from torchpolicy.spaces.checks import UnreadableError, cast, numbers
from torchpolicy.spaces.leaves import Leaves, categories

MASK = "action_mask"


class MaskLayout:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self._actions = Leaves("action", action_space)
        self._discrete = [leaf for leaf in self._actions.values() if not leaf.is_box]
        counts = [count for leaf in self._discrete for count in categories(leaf.space)[0]]
        self.size = int(sum(counts))
        self._starts = np.cumsum([0, *counts[:-1]])
        observed = Leaves("obs", observation_space).items() if self.size else ()
        entries = {name: leaf for name, leaf in observed if leaf.path[:1] == (MASK,)}
        # The leaves of the observation that hold the mask, if it travels there.
        self.observed = list(entries)
        self._observed_size = sum(int(np.prod(leaf.shape)) for leaf in entries.values())
        paths = [leaf.path for leaf in self._discrete]
        by_path = {leaf.path[1:]: name for name, leaf in entries.items()}
        if set(by_path) == set(paths):  # the same keys, perhaps in another order
            self.observed = [by_path[path] for path in paths]

    def check_observed(self) -> None:
        if self.observed and self._observed_size != self.size:
            raise self._wrong_size(self._observed_size)

    def flatten(self, mask: Any, *leading: int) -> np.ndarray:
        """Takes a flat mask, or one nested as Gymnasium's `space.sample(mask)` takes it."""
        if isinstance(mask, tuple) and len(leading) == 1 and _first_rank(mask) <= 1:
            mask = np.stack([self.flatten(row) for row in mask])  # from a vector env's `call`
        if isinstance(mask, Mapping):
            try:
                mask = tuple(leaf.pick(mask) for leaf in self._discrete)
            except (KeyError, IndexError, TypeError):
                raise UserError(f"the action mask lacks a part of {self._actions.space}.") from None
        flat = _concatenate(mask, leading)
        if flat.shape[-1] != self.size:
            raise self._wrong_size(flat.shape[-1])
        return flat

    def first_empty_row(self, arrays: Mapping[str, np.ndarray]) -> int | None:
        """The first row whose mask leaves some choice without a legal value."""
        parts = [MASK] if MASK in arrays else self.observed
        if not parts:
            return None
        flat = _concatenate(tuple(arrays[name] for name in parts), arrays[parts[0]].shape[:1])
        possible = np.logical_or.reduceat(flat, self._starts, axis=1)
        return None if possible.all() else int(possible.all(axis=1).argmin())

    def _wrong_size(self, size: int) -> UserError:
        return UserError(
            f"the action mask has {size} entries, but {self._actions.space} needs {self.size}.\n"
            "Give one flag for each value of each discrete choice (two for a MultiBinary entry), "
            "or set env.action_masks=false."
        )


def _first_rank(mask: Any) -> int:
    if isinstance(mask, tuple | Mapping):
        parts = mask.values() if isinstance(mask, Mapping) else mask
        return _first_rank(next(part for part in parts if part is not None))
    return np.ndim(mask)


def _concatenate(mask: Any, leading: tuple[int, ...]) -> np.ndarray:
    if isinstance(mask, tuple) or (
        isinstance(mask, list) and not leading and mask and np.ndim(mask[0])
    ):
        parts = [_concatenate(part, leading) for part in mask if part is not None]
        return np.concatenate(parts, axis=-1)
    try:
        flags = cast(numbers(mask), np.dtype(bool))
    except UnreadableError as error:
        raise UserError(f"an action mask holds flags, with 1 for legal, but {error}.") from None
    if flags.shape[: len(leading)] != leading:
        raise UserError(f"action_mask has shape {flags.shape}, but must start with {leading}.")
    return flags.reshape(*leading, -1)
