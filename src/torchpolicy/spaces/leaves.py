"""A nested space as a flat set of named leaves: `obs`, or `obs.arm.0`, `obs.camera` and so on."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from torchpolicy.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Arrays = dict[str, np.ndarray]
Tensors = dict[str, "Tensor"]
LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Spaces(NamedTuple):
    """All that a policy needs to know of its env."""

    observation: spaces.Space
    action: spaces.Space
    masked: bool = False  # the env gives an action mask beside its observation


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype  # as stored: the space's own, unless torch cannot index it

    @property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


class Leaves(dict[str, Leaf]):
    """The leaves of `space`, by names that start with `prefix`."""

    def __init__(self, prefix: str, space: spaces.Space) -> None:
        self.space = space
        for path, leaf in _walk(space, ()):
            name = ".".join([prefix, *map(str, path)])
            if not isinstance(leaf, LEAF_TYPES):
                raise _unsupported(prefix, name, leaf)
            if name in self:
                raise UserError(f"two entries of the space are both named {name}. Rename one.")
            dtype = np.dtype(leaf.dtype)
            wide = dtype.kind == "u" and dtype.itemsize > 1
            self[name] = Leaf(path, leaf, leaf.shape or (), np.dtype(np.int64) if wide else dtype)
        if not self:
            raise UserError(f"the {prefix} space {space} is empty. Give it at least one entry.")

    def zeros(self, *leading: int) -> Arrays:
        return {name: np.zeros(leading + leaf.shape, leaf.dtype) for name, leaf in self.items()}

    def nest(self, values: Mapping[str, Any]) -> Any:
        """Puts one value per leaf back into the shape of the space."""
        return _nest(self.space, (values[name] for name in self))


def as_tensors(arrays: Mapping[str, np.ndarray]) -> Tensors:
    """Views of the same memory."""
    import torch  # not sooner: an env's own process never needs it

    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def nearest_zero(leaves: Mapping[str, Leaf], rows: int) -> Arrays:
    """A batch of legal values."""
    arrays = {}
    for name, leaf in leaves.items():
        if leaf.is_box:
            low, high = leaf.space.low, leaf.space.high
        else:
            counts, low = (array.reshape(leaf.shape) for array in categories(leaf.space))
            high = low + counts - 1
        arrays[name] = np.full((rows, *leaf.shape), np.clip(0, low, high), leaf.dtype)
    return arrays


def categories(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """For each choice in a discrete leaf: how many values it has, and the first of them."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64), np.array([space.start], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.int64).ravel(), space.start.astype(np.int64).ravel()
    size = int(np.prod(space.shape or ()))
    return np.full(size, 2), np.zeros(size, np.int64)


def _walk(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _walk(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _walk(child, (*path, index))
    else:
        yield path, space


def _nest(space: spaces.Space, values: Iterator[Any]) -> Any:
    if isinstance(space, LEAF_TYPES):
        return next(values)
    if isinstance(space, spaces.Dict):
        return {key: _nest(child, values) for key, child in space.spaces.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(_nest(child, values) for child in space.spaces)


def _unsupported(prefix: str, name: str, space: object) -> UserError:
    if prefix != "obs":
        fix = "Map a supported space onto it with gymnasium.wrappers.TransformAction"
    elif name == prefix:
        fix = "Turn it into fixed-size arrays with gymnasium.wrappers.TransformObservation"
    else:
        fix = "Drop it with gymnasium.wrappers.FilterObservation or encode it with "
        fix += "TransformObservation"
    return UserError(
        f"{name} is a {type(space).__name__} space; the supported ones are Box, Discrete, "
        f"MultiDiscrete, MultiBinary, Dict and Tuple.\n{fix}, in env.wrappers."
    )
