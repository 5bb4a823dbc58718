"""Finds values that would otherwise be trained on or acted on in silence."""

import math
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from torchpolicy.spaces.leaves import Leaves, categories


class Fault(NamedTuple):
    name: str
    row: int
    what: str


class UnreadableError(Exception):
    """Says what is wrong with a value, for a caller that knows where it came from."""


def numbers(value: Any) -> np.ndarray:
    """Of an array, a list, a number or a tensor."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # a list of tensors that need the above
        return numbers([numbers(each) for each in value])
    except ValueError:
        raise UnreadableError("its rows have different lengths") from None
    if array.dtype == object and all(isinstance(x, Real | Decimal | np.bool_) for x in array.flat):
        with suppress(OverflowError):  # such as a row of a table whose columns differ in type
            array = array.astype(float)
    if array.dtype.kind not in "biuf":
        raise UnreadableError(f"it must be numbers, not {value!r:.60}")
    return array


@np.errstate(all="ignore")
def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may be rounded. Nothing else may change."""
    result = array.astype(dtype, copy=False)
    if dtype.kind != "f" and result is not array:
        wrong = (result != array) | ((result < 0) != (array < 0))
        if array.dtype.kind == "f":
            wrong |= np.abs(array) >= 2.0**53  # where floats no longer hold every whole number
        if wrong.any():
            value = array[wrong][0]
            if dtype.kind == "b":
                reason = "a flag is true or false, 1 or 0"
            elif np.isfinite(value) and value % 1:
                reason = f"{dtype} takes no fractions"
            else:
                reason = f"{dtype} cannot"
            raise UnreadableError(f"it holds {'NaN' if value != value else value}, and {reason}")
    return result


def exactly(value: Any, shape: tuple[int, ...], dtype: np.dtype, name: str) -> np.ndarray:
    """Axes of length 1 may be added or missing. Nothing is broadcast or rearranged."""
    array = numbers(value)
    if array.shape != shape and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        wanted = f"its observation space says {shape}" if "obs" in name else "must be one value"
        raise UnreadableError(f"it has shape {array.shape}, but {wanted}")
    return cast(array, dtype).reshape(shape)


class Checker:
    """Checks [B, *shape] arrays of `leaves`. Quick enough for every step."""

    def __init__(self, leaves: Leaves) -> None:
        self._floats = [name for name, leaf in leaves.items() if leaf.dtype.kind == "f"]
        self._ranges = []
        for name, leaf in leaves.items():
            if not leaf.is_box:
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
