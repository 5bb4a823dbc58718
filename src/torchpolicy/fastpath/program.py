"""A function bound to fixed input and output tensors, run eagerly, replayed or compiled."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.devices import CPU, moved
from torchpolicy.errors import first_line
from torchpolicy.fastpath import inductor
from torchpolicy.fastpath.cuda_graph import capture
from torchpolicy.fastpath.replay import fits, replay
from torchpolicy.fastpath.rewrites import rewrites
from torchpolicy.fastpath.tracing import Function, Trace, UntraceableError, trace
from torchpolicy.spaces.leaves import Tensors

log = logging.getLogger(__name__)


class Mode(IntEnum):
    EAGER = 0
    REPLAY = 1
    COMPILE = 2


class Program:
    """Write to `inputs` in place, call `run()`, and read `outputs` before the next run.

    `mode` is a wish: `self.mode` is the fastest one up to it that computes the right thing here.
    The outputs are on the host, unless the module and some inputs are on a GPU. Only then is
    there a faster mode on a GPU, which is a CUDA graph.
    """

    def __init__(
        self,
        function: Function,
        module: nn.Module,
        inputs: Tensors,
        mode: Mode,
        exact: bool = False,
    ) -> None:
        """An `exact` replay keeps to eager mode's kernels, and so to its rounding."""
        self.inputs, self.mode, self._exact = inputs, Mode.EAGER, exact
        self.run: Callable[[], object]
        device = next(chain(module.buffers(), module.parameters()), torch.empty(0)).device
        on_host = [name for name, tensor in inputs.items() if tensor.device == CPU]
        resident = device != CPU and len(on_host) < len(inputs)
        bound = moved(inputs, device) if resident else inputs
        with _without_effects(module):
            self.outputs = {
                name: x.detach().to(
                    x.device if resident or name == "gradient" else CPU,  # the optimizer's input
                    copy=True,
                    memory_format=torch.contiguous_format,
                )
                for name, x in function(bound).items()
            }
            self.run = partial(_run_eagerly, function, bound, self.outputs)
            if mode > Mode.EAGER and (resident or (device == CPU and len(on_host) == len(inputs))):
                try:
                    rules = {} if exact else rewrites(replayed=mode == Mode.REPLAY)
                    traced = trace(function, module, bound, rules)
                    self._capture(traced) if resident else self._accelerate(traced, mode)
                except UntraceableError as error:
                    log.warning("Running eagerly, since this code cannot be traced: %s", error)
        if resident and on_host:
            uploads = [(bound[name], inputs[name]) for name in on_host]
            self.run = partial(_upload_and_run, uploads, self.run)

    def _accelerate(self, traced: Trace, mode: Mode) -> None:
        if mode == Mode.COMPILE:
            try:
                self.run = inductor.build(traced, list(self.outputs.values()))
                self.mode = Mode.COMPILE
                return
            except (RuntimeError, OSError, ImportError, KeyError) as error:  # often, no compiler
                reason = first_line(error)
                log.warning("Could not compile, so the trace is replayed instead: %s", reason)
        if fits(traced):
            self.run, outputs = replay(traced, self._exact)
            self.outputs = dict(zip(self.outputs, outputs, strict=True))
            self.mode = Mode.REPLAY

    def _capture(self, traced: Trace) -> None:
        try:
            self.run, self.mode = capture(traced, list(self.outputs.values())), Mode.REPLAY
        except RuntimeError as error:
            log.warning("Running eagerly, since a CUDA graph failed: %s", first_line(error))


def _upload_and_run(uploads: list[tuple[Tensor, Tensor]], run: Callable[[], object]) -> None:
    for there, here in uploads:
        there.copy_(here)
    run()


def _run_eagerly(function: Function, inputs: Tensors, outputs: Tensors) -> None:
    for name, fresh in function(inputs).items():
        outputs[name].copy_(fresh.detach())


@contextmanager
def _without_effects(module: nn.Module) -> Iterator[None]:
    """Trial runs must leave statistics and random streams alone, or resuming would differ."""
    saved = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for name, buffer in module.named_buffers():
                buffer.detach().copy_(saved[name])


@dataclass
class _Seen:
    calls: int = 0
    program: Program | None = None
    arrays: list[np.ndarray] | None = None
    outputs: dict[str, np.ndarray] | None = None


class Repeated:
    """For callers who bring new arrays each time: a shape that keeps coming gets a `Program`,
    whose results are those of the calls before it."""

    MAX_SHAPES = 8

    def __init__(self, function: Function, module: nn.Module, mode: Mode, patience: int) -> None:
        self._function, self._module, self._mode, self._patience = function, module, mode, patience
        self._seen: OrderedDict[object, _Seen] = OrderedDict()

    def __call__(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns copies."""
        key = tuple([(name, array.shape, array.dtype) for name, array in arrays.items()])
        seen = self._seen.get(key) or self._seen.setdefault(key, _Seen())
        self._seen.move_to_end(key)
        if len(self._seen) > self.MAX_SHAPES:
            self._seen.popitem(last=False)
        if seen.program is None or seen.arrays is None or seen.outputs is None:
            inputs = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
            seen.calls += 1
            if seen.calls <= self._patience or self._mode == Mode.EAGER:
                return {k: x.numpy(force=True).copy() for k, x in self._function(inputs).items()}
            seen.program = Program(self._function, self._module, inputs, self._mode, exact=True)
            seen.arrays = [tensor.numpy() for tensor in inputs.values()]
            seen.outputs = {name: x.numpy() for name, x in seen.program.outputs.items()}
        for target, array in zip(seen.arrays, arrays.values(), strict=True):
            target[...] = array
        seen.program.run()
        return {name: array.copy() for name, array in seen.outputs.items()}
