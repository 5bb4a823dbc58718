"""Finds values that would otherwise be trained on or acted on in silence."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from torchpolicy.spaces.leaves import Leaves, categories


class Fault(NamedTuple):
    name: str
    row: int
    what: str


class Checker:
    """Checks [B, *shape] arrays of `leaves`. Quick enough for every step."""

    def __init__(self, leaves: Leaves) -> None:
        self._floats = [name for name, leaf in leaves.items() if leaf.dtype.kind == "f"]
        self._ranges = []
        for name, leaf in leaves.items():
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
                counts, low = (array.reshape(leaf.shape) for array in categories(leaf.space))
                self._ranges.append((name, leaf.space, low, low + counts))
        self.has_ranges = bool(self._ranges)

    def first_fault(self, arrays: Mapping[str, np.ndarray]) -> Fault | None:
        for name in self._floats:
            if fault := first_non_finite(name, arrays[name]):
                return fault
        for name, space, low, end in self._ranges:
            outside = (arrays[name] < low) | (arrays[name] >= end)
            if np.count_nonzero(outside):
                where = tuple(np.argwhere(outside)[0])
                return Fault(name, int(where[0]), f"{arrays[name][where]} (outside {space})")
        return None


def first_non_finite(name: str, array: np.ndarray) -> Fault | None:
    # The dot product is the quickest look at every element, but large values overflow it too.
    if math.isfinite(np.vdot(array, array)) or np.isfinite(array).all():
        return None
    where = tuple(np.argwhere(~np.isfinite(array))[0])
    return Fault(name, int(where[0]), "NaN" if np.isnan(array[where]) else str(array[where]))
