"""Spaces as plain data, for checkpoints."""

from typing import Any

import numpy as np
from gymnasium import spaces

from torchpolicy.errors import UserError

_ARGUMENTS = {
    "Box": {"low", "high", "dtype"},
    "Discrete": {"n", "start", "dtype"},
    "MultiDiscrete": {"nvec", "start", "dtype"},
    "MultiBinary": {"n"},
}


def describe(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, describe(v)] for k, v in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [describe(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high, "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": dtype}
    assert isinstance(space, spaces.Discrete)
    return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}


def rebuild(description: dict[str, Any]) -> spaces.Space:
    arguments = dict(description)
    kind = arguments.pop("type")
    if kind == "Dict":  # from pairs, which Gymnasium does not sort
        return spaces.Dict([(key, rebuild(child)) for key, child in arguments["items"]])
    if kind == "Tuple":
        return spaces.Tuple(rebuild(child) for child in arguments["items"])
    if kind == "Discrete" and arguments["dtype"] == "int64":
        del arguments["dtype"]  # the default, and not an argument before Gymnasium 1.2.2
    if (
        kind not in _ARGUMENTS
        or not arguments.keys() <= _ARGUMENTS[kind]
        or np.prod(arguments.get("n", 1), dtype=float) > 2**26
    ):
        raise UserError(f"the checkpoint describes a space that no run can have, a {kind}.")
    leaf: spaces.Space = getattr(spaces, kind)(**arguments)
    return leaf
