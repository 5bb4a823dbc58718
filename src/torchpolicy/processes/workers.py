"""Ranks on one machine that divide one run's work, and meet in shared memory."""

import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpolicy.processes import children, shared_arrays
from torchpolicy.processes.children import Child
from torchpolicy.processes.ranks import Ranks
from torchpolicy.processes.shared_arrays import Arrays

# Waking from sleep takes as long as a small update, so a worker first spins for about that long.
SECONDS_TO_SPIN, SECONDS_BETWEEN_CHECKS = 2e-4, 0.2
MOST_SKIPPED_SPINS = 64


class Workers(Ranks):
    """Rank 0 has started the others. Sums are taken in the order of the ranks, so all get the same
    bits, and a run repeats."""

    def __init__(
        self,
        rank: int,
        arrivals: Sequence[Any],
        others: Sequence[Child] = (),
        leader: Connection | None = None,
    ) -> None:
        super().__init__(rank, len(arrivals))
        self.workers, self.replicas = self.size, 1
        self._others, self._leader = list(others), leader
        self._own_arrivals = arrivals[rank]
        self._their_arrivals = [x for other, x in enumerate(arrivals) if other != rank]
        self._slots: dict[object, np.ndarray] = {}
        self._skipped_spins = self._backoff = 0
        # What `StopRequest` watches, so that a hung env in another worker is not waited for.
        self.steps = 0
        self.waiting_for: int | None = None

    @classmethod
    @contextmanager
    def started(cls, count: int, work: Callable[["Workers"], None]) -> Iterator["Workers"]:
        """The other workers each call `work`."""
        arrivals = [children.CONTEXT.Semaphore(0) for _ in range(count)]
        others: list[Child] = []
        try:
            for rank in range(1, count):
                others.append(Child(f"worker {rank}", partial(_work, work, rank), *arrivals))
            yield cls(0, arrivals, others)
        finally:
            children.close_all(others, patience=10)

    def describe(self, row: int) -> str:
        return "another worker, or one of its envs,"

    def configure(self, device: torch.device, seconds: float) -> None:
        return None

    def shared(self, like: Arrays) -> Arrays:
        """Zeros of the same shapes and types, which all the workers see."""
        if self._leader is None:
            return shared_arrays.share(like, self._others)
        return shared_arrays.attach(self._leader)

    def meet(self) -> None:
        """Returns once every worker has called it, and sees what they wrote before."""
        self._connected = False  # unless this succeeds
        for arrivals in self._their_arrivals:
            arrivals.release()
        for _ in self._their_arrivals:
            if not (self._own_arrivals.acquire(False) or self._spin()):
                self._sleep()
        self._connected = True

    def _spin(self) -> bool:
        """Less and less often while it fails, since the other may be waiting for this core."""
        if self._skipped_spins:
            self._skipped_spins -= 1
            return False
        deadline, acquire = time.perf_counter() + SECONDS_TO_SPIN, self._own_arrivals.acquire
        while time.perf_counter() < deadline:
            if acquire(False):
                self._backoff //= 4
                return True
        self._skipped_spins = self._backoff // 2
        self._backoff = min(2 * self._backoff + 1, 2 * MOST_SKIPPED_SPINS)
        return False

    def _sleep(self) -> None:
        self.steps, self.waiting_for = self.steps + 1, 0
        while not self._own_arrivals.acquire(timeout=SECONDS_BETWEEN_CHECKS):
            if self._leader is not None and _is_closed(self._leader):
                raise EOFError
            # Rank 0 is told first of each arrival, so a message before that is a failure.
            failed = [other for other in self._others if other.connection.poll()]
            if self._own_arrivals.acquire(False):
                break
            for other in failed:
                other.receive()
        self.waiting_for = None

    def add_up(self, tensor: Tensor) -> Tensor:
        if not self._connected:
            return tensor
        own = tensor.numpy()
        if (slots := self._slots.get(key := (own.shape, own.dtype))) is None:
            slots = self.shared({"": np.empty((2, self.size, *own.shape), own.dtype)})[""]
        # Two sets take turns, so that one can be written while a slower worker reads the other.
        self._slots[key], parts = slots[::-1], slots[0]
        parts[self.rank] = own
        self.meet()
        np.add(parts[0], parts[1], out=own)
        for part in parts[2:]:
            own += part
        return tensor

    def gather[T](self, value: T) -> list[T]:
        if not self._connected:
            return [value]
        self.meet()
        if self._leader is not None:
            self._leader.send(value)
        self._connected = False
        values = [value, *(other.receive() for other in self._others)]
        self._connected = True
        return self.broadcast(values)

    def broadcast[T](self, value: T) -> T:
        if not self._connected:
            return value
        for other in self._others:
            other.send(value)
        return value if self._leader is None else self._leader.recv()


class Joined:
    """Arrays of [steps, envs, ...], of which each worker has filled its `own` envs' part."""

    def __init__(self, workers: Workers, own: Arrays, envs: slice, total: int) -> None:
        # A copy for each worker, since checking a graph against eager mode nudges its inputs.
        self.arrays = {k: np.zeros((len(x), total, *x.shape[2:]), x.dtype) for k, x in own.items()}
        self._workers, shared = workers, workers.shared(self.arrays)
        self._given = [(shared[name][:, envs], array) for name, array in own.items()]
        self._taken = [(array, shared[name]) for name, array in self.arrays.items()]

    def fill(self) -> None:
        """The workers must meet again before the next call."""
        for target, source in self._given:
            target[...] = source
        self._workers.meet()
        for target, source in self._taken:
            target[...] = source


def _is_closed(connection: Connection) -> bool:
    """Without reading, since a message may be waiting."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(0))


def _work(work: Callable[[Workers], None], rank: int, leader: Connection, *arrivals: Any) -> None:
    work(Workers(rank, arrivals, leader=leader))
