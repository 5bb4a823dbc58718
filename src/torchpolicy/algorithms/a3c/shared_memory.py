"""A3C's parameter server on one machine: shared memory, which each worker updates itself.

No process sits between the workers and the weights, so N workers need only N cores.
"""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchpolicy.algorithms.a3c.worker import Worker, pulled
from torchpolicy.devices import CPU
from torchpolicy.fastpath import Program
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.children import CONTEXT


class Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64) for name in ("steps", "updates", "pause_at", "finished", "messages")
    ]


class Shared(NamedTuple):
    memory: Any
    counters: Counters
    lock: Any  # held for one optimizer step, so that no step is lost or read half done
    turns: Any  # how many rollouts each worker has finished


def share(policy: TorchPolicy, steps: int) -> Shared:
    """Moves the policy's weights and optimizer state into memory that workers can be given."""
    memory = CONTEXT.RawArray("b", sum(map(_padded_size, _tensors(policy))))
    _attach(policy, memory, fill=True)
    counters = CONTEXT.RawValue(Counters, steps, policy.learner.updates)
    turns = CONTEXT.RawArray("q", policy.config.settings.workers)
    return Shared(memory, counters, CONTEXT.Lock(), turns)


class SharedMemoryServer:
    """One worker's access to it."""

    def __init__(self, shared: Shared, worker: Worker) -> None:
        local, rollout = worker.policy, worker.rollout
        self._counters, self._lock, self._rows = shared.counters, shared.lock, rollout.size
        self._central = central = TorchPolicy.from_state(local.state())
        _attach(central, shared.memory, fill=False)
        network, forgetting = central.network, local.config.settings.forgetting
        merge = partial(network.merge, rows=rollout.size, forgetting=forgetting)
        with self._lock:  # its trial run touches the shared statistics, and then puts them back
            mode = worker.modes.of(users_code=False, hot=False)
            self._merge = Program(merge, network, rollout.moments, mode).run

        def pairs(tensors: Callable[[TorchPolicy], list[Tensor]]) -> list[tuple[Any, Any]]:
            both = zip(tensors(local), tensors(central), strict=True)
            if local.device != CPU:
                return list(both)
            return [(mine.numpy(), theirs.numpy()) for mine, theirs in both]  # quicker to copy

        self._pulled = pairs(pulled)
        self._pushed = pairs(TorchPolicy.model_buffers)  # each worker keeps its own
        self.timestep, self.version = 0, 0
        with self._lock:
            self._pull()

    def wait_for_turn(self, before_waiting: Callable[[], None], listen: Callable[[], None]) -> bool:
        """Returns at once unless the run is evaluating or saving. False when the run is over."""
        counters = self._counters
        if counters.steps >= counters.pause_at:
            before_waiting()
            while counters.steps >= counters.pause_at and not counters.finished:
                listen()
                time.sleep(0.001)
        listen()
        return not counters.finished

    def push(self, gradient: Tensor) -> tuple[float, int]:
        """Applies the gradient and the rollout's moments, then loads the newest weights into the
        worker's policy. Returns the gradient's norm, and how many updates old its weights were."""
        counters = self._counters
        with self._lock:
            staleness = counters.updates - self.version
            self._central.updater.updates = counters.updates
            norm = self._central.updater.apply(gradient, counters.steps)
            self._merge()
            for mine, theirs in self._pushed:
                theirs[...] = mine
            counters.steps += self._rows
            counters.updates += 1
            self._pull()
        return norm, staleness

    def _pull(self) -> None:
        for mine, theirs in self._pulled:
            mine[...] = theirs
        self.timestep, self.version = self._counters.steps, self._counters.updates


def _tensors(policy: TorchPolicy) -> list[Tensor]:
    return [*pulled(policy), *policy.model_buffers(), *policy.updater.shareable_state()]


def _attach(policy: TorchPolicy, memory: Any, fill: bool) -> None:
    raw, start = torch.frombuffer(memory, dtype=torch.uint8), 0
    for tensor in _tensors(policy):
        view = raw[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        tensor.data = view.copy_(tensor) if fill else view
        start += _padded_size(tensor)
    policy.updater.link_parameters()


def _padded_size(tensor: Tensor) -> int:
    return -(-tensor.nbytes // 64) * 64
