"""A function bound to fixed input and output tensors, run eagerly, replayed or compiled."""

import logging
from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch import Tensor, nn

from torchpolicy.devices import CPU, moved
from torchpolicy.errors import first_line
from torchpolicy.fastpath import inductor
from torchpolicy.fastpath.agreement import agree, undone
from torchpolicy.fastpath.cuda_graph import capture
from torchpolicy.fastpath.modes import Mode
from torchpolicy.fastpath.replay import fits, replay
from torchpolicy.fastpath.rewrites import rewrites
from torchpolicy.fastpath.tracing import Function, Trace, is_our_own, python_state, trace
from torchpolicy.fingerprints import first_change
from torchpolicy.spaces.leaves import Tensors

log = logging.getLogger(__name__)

# The most runs between two checks against eager mode. Users' code may read a global that changes.
LONGEST_UNCHECKED, LONGEST_UNCHECKED_FOR_USERS = 65_536, 256
SMALL_BYTES = 2**20


class Program:
    """Write to `inputs` in place, call `run()`, and read `outputs` before the next run.

    A fast mode gives eager mode's result, or is not used. It is compared with eager mode on the
    first run, and then ever more rarely; a difference or an exception ends it for good.

    `mode` is the fastest mode to try, and `self.mode` the one in use. The outputs are on the host,
    unless the module and some inputs are on a GPU. Only then is there a faster mode on a GPU,
    which is a CUDA graph.
    """

    def __init__(
        self,
        function: Function,
        module: nn.Module,
        inputs: Tensors,
        mode: Mode,
        exact: bool = False,
        changes: Callable[[], list[Tensor]] = list,
    ) -> None:
        """An `exact` replay keeps to eager mode's kernels, and so to its rounding. `changes` gives
        the parts of the inputs that the next run will write to."""
        self.inputs, self.mode = inputs, Mode.EAGER
        self._function, self._module, self._changes = function, module, changes
        self._device = device = next(chain(module.buffers(), module.parameters()), _HOST).device
        on_host = [name for name, tensor in inputs.items() if tensor.device == CPU]
        resident = device != CPU and len(on_host) < len(inputs)
        self._bound = moved(inputs, device) if resident else inputs
        self._uploads = [(self._bound[name], inputs[name]) for name in on_host if resident]
        self._fast: Callable[[], object] | None = None
        self._unchecked, self._interval = 0, 1
        is_own = is_our_own(function, module)
        self._longest = LONGEST_UNCHECKED if is_own else LONGEST_UNCHECKED_FOR_USERS
        self._growth = 256 if is_own else 4

        # Trial runs must leave statistics and random streams alone, or resuming would differ.
        saved = {name: buffer.clone() for name, buffer in module.named_buffers()}
        versions = {name: buffer._version for name, buffer in module.named_buffers()}
        state = {} if is_own else python_state(module)
        with undone(changes(), device):
            self.outputs = {
                name: x.detach().to(
                    x.device if resident or name == "gradient" else CPU,  # the optimizer's input
                    copy=True,
                    memory_format=torch.contiguous_format,
                )
                for name, x in function(self._bound).items()
            }
        # A large buffer that stays as it is, such as a table of prices, need not be compared.
        self._buffers = [
            buffer
            for name, buffer in module.named_buffers()
            if buffer.nbytes <= SMALL_BYTES or buffer._version != versions.get(name)
        ]
        if mode > Mode.EAGER and (resident or (device == CPU and len(on_host) == len(inputs))):
            if state and (changed := first_change(state, python_state(module))):
                self._give_up(f"this code cannot be traced: it changes {changed}")
            else:
                self._accelerate(mode, exact)
        for name, buffer in module.named_buffers():
            buffer.detach().copy_(saved.get(name, buffer))

    def _accelerate(self, mode: Mode, exact: bool) -> None:
        device = self._device
        try:
            with undone(self._changes(), device):
                rules = {} if exact else rewrites(replayed=mode == Mode.REPLAY)
                traced = trace(self._function, self._module, self._bound, rules)
            with undone(self._changes(), device):
                if device != CPU:
                    self._fast, self.mode = capture(traced, [*self.outputs.values()]), Mode.REPLAY
                elif not (mode == Mode.COMPILE and self._compile(traced)) and fits(traced):
                    self._fast, outputs = replay(traced, exact)
                    self.outputs = dict(zip(self.outputs, outputs, strict=True))
                    self.mode = Mode.REPLAY
        except Exception as error:  # eager mode has just run the same code, so it is not at fault
            self._give_up(f"this code cannot be traced: {first_line(error)}")

    def _compile(self, traced: Trace) -> bool:
        try:
            self._fast = inductor.build(traced, list(self.outputs.values()))
        except Exception as error:  # often, no compiler
            log.warning(
                "Could not compile, so the trace is replayed instead: %s", first_line(error)
            )
            return False
        self.mode = Mode.COMPILE
        return True

    def run(self) -> None:
        for there, here in self._uploads:
            there.copy_(here)
        if self._fast is not None:
            try:
                if self._unchecked or self._check():
                    self._unchecked -= 1
                    self._fast()
                    return
                self._give_up("the traced code gave another result than eager mode")
            except Exception as error:  # if the inputs are at fault, eager mode will say so
                self._give_up(f"the traced code failed: {first_line(error)}")
        for name, fresh in self._function(self._bound).items():
            self.outputs[name].copy_(fresh.detach())

    def _check(self) -> bool:
        def fast() -> Iterable[Tensor]:
            assert self._fast is not None
            self._fast()
            return self.outputs.values()

        def eager() -> Iterable[Tensor]:
            return self._function(self._bound).values()

        self._unchecked = self._interval = min(self._growth * self._interval, self._longest)
        read = [*self._module.parameters(), *self._buffers, *self._bound.values()]
        return agree(fast, eager, read, [*self._buffers, *self._changes()], self._device)

    def _give_up(self, reason: str) -> None:
        self._fast, self.mode = None, Mode.EAGER
        log.warning("Running eagerly, since %s", reason)


_HOST = torch.empty(0, device=CPU)
