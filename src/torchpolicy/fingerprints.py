"""Notices that an object's Python state has changed, without copying it."""

import random
import sys
import zlib
from collections import deque
from numbers import Number
from typing import Any

import numpy as np

# Anything deeper or larger is data or machinery far more often than it is changing state.
DEPTH, MOST_ITEMS, MOST_BYTES = 3, 256, 2**20


def fingerprints(attributes: dict[str, Any]) -> dict[str, int]:
    """A checksum of the numbers in each attribute, which is the same in any process.

    Text is left out, since it is mostly names and paths; and so is None, which marks a cache.
    """
    summaries = {name: _summary(value, DEPTH) for name, value in attributes.items()}
    return {name: zlib.crc32(repr(x).encode()) for name, x in summaries.items() if x is not None}


def first_change(before: dict[str, int], after: dict[str, int]) -> str | None:
    """The name of an attribute that was there before, and now has another fingerprint."""
    return min((name for name in before if before[name] != after.get(name)), default=None)


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, Number | np.bool_):
        return value
    if isinstance(value, np.ndarray):
        is_small = value.nbytes <= MOST_BYTES and not value.dtype.hasobject
        return zlib.crc32(value.tobytes()) if is_small else value.shape
    if isinstance(value, np.random.Generator):
        return _summary(value.bit_generator.state, DEPTH)
    if isinstance(value, np.random.RandomState):
        return _summary(value.get_state(), DEPTH)
    if isinstance(value, random.Random):
        return hash(value.getstate()[1])
    if isinstance(value, set | frozenset):
        return len(value)
    if isinstance(value, dict | list | tuple | deque):
        if len(value) > MOST_ITEMS or not depth:
            return len(value)
        items = value.values() if isinstance(value, dict) else value
        return [_summary(item, depth - 1) for item in items]
    if depth and _is_plain_object(value):
        return _summary(vars(value), depth)
    return None


def _is_plain_object(value: Any) -> bool:
    """Not a space or a wrapped env, and none of Python's own, such as a logger or a file."""
    package = type(value).__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names - {"types"} or package == "gymnasium"
    return hasattr(value, "__dict__") and not (
        is_library or callable(value) or hasattr(value, "unwrapped")
    )
