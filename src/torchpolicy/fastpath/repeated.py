"""The fast path for callers who bring new arrays each time, and may change the module between."""

import math
from collections import OrderedDict
from collections.abc import Sized
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.devices import CPU
from torchpolicy.fastpath.modes import Mode
from torchpolicy.fastpath.program import Program
from torchpolicy.fastpath.tracing import Function, hook_tables
from torchpolicy.spaces.leaves import Arrays


@dataclass
class _Seen:
    calls: int = 0
    program: Program | None = None
    arrays: list[np.ndarray] | None = None
    outputs: Arrays | None = None  # views, if they are on the host


class Repeated:
    """A shape that keeps coming gets a `Program`. Its results are those of the calls before, to the
    last bit, unless it has more than `exact_rows` rows."""

    MAX_SHAPES = 8
    CALLS_BEFORE_TRACING = 100  # a few calls should not pay the second that tracing takes

    def __init__(
        self, function: Function, module: nn.Module, mode: Mode, exact_rows: float = math.inf
    ) -> None:
        self._function, self._module, self._mode = function, module, mode
        self._exact_rows = exact_rows
        self._patience = 0 if mode == Mode.COMPILE else self.CALLS_BEFORE_TRACING
        self._seen: OrderedDict[object, _Seen] = OrderedDict()
        self._layout = _Layout(module)

    def __call__(self, arrays: Arrays) -> Arrays:
        """Returns copies."""
        if self._layout.has_changed():
            self._seen, self._layout = OrderedDict(), _Layout(self._module)
        key = tuple([(name, array.shape, array.dtype) for name, array in arrays.items()])
        seen = self._seen.get(key) or self._seen.setdefault(key, _Seen())
        self._seen.move_to_end(key)
        if len(self._seen) > self.MAX_SHAPES:
            self._seen.popitem(last=False)
        if seen.program is None or seen.arrays is None:
            inputs = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
            seen.calls += 1
            if seen.calls <= self._patience or self._mode == Mode.EAGER:
                return _copies(self._function(inputs))
            exact = len(next(iter(arrays.values()))) <= self._exact_rows
            seen.program = Program(self._function, self._module, inputs, self._mode, exact)
            seen.arrays = [tensor.numpy() for tensor in inputs.values()]
            if all(tensor.device == CPU for tensor in seen.program.outputs.values()):
                seen.outputs = {name: x.numpy() for name, x in seen.program.outputs.items()}
        for target, array in zip(seen.arrays, arrays.values(), strict=True):
            target[...] = array
        seen.program.run()
        if seen.outputs is None:
            return _copies(seen.program.outputs)
        return {name: array.copy() for name, array in seen.outputs.items()}


def _copies(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}


class _Layout:
    """What a graph takes for granted of a module: its parts, their memory, and its hooks."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        parts = [x for each in modules for x in (each._modules, each._parameters, each._buffers)]
        self._parts = [table.values() for table in parts if table]
        self._tables: list[Sized] = [*hook_tables(module), *map(vars, modules)]
        self._parameters = list(module.parameters())
        self._tensors = [*self._parameters, *module.buffers()]
        self._first = self._read()

    def _read(self) -> tuple[object, ...]:
        return (
            [*map(id, chain.from_iterable(self._parts))],
            [*map(Tensor.data_ptr, self._tensors)],
            [bool(parameter._backward_hooks) for parameter in self._parameters],
            sum(map(len, self._tables)),
        )

    def has_changed(self) -> bool:
        return self._read() != self._first
