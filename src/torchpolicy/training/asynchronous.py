"""A3C as the loop sees it: start the workers, gather their reports, notice their failures."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import DivergedError, UserError
from torchpolicy.policy import TorchPolicy
from torchpolicy.processes import Child
from torchpolicy.training import cadence
from torchpolicy.training.a3c_worker import PUSH_TAGS, Worker, Workers
from torchpolicy.training.shared_memory import Shared, SharedMemoryServer, share
from torchpolicy.training.signals import SECONDS_TO_WARN, StopRequest

log = logging.getLogger(__name__)
SECONDS_TO_STOP = 3  # for a worker to finish its rollout once the run has been told to stop


class Asynchronous(Workers):
    def __init__(
        self,
        policy: TorchPolicy,
        source: EnvSource,
        device: torch.device,
        stop: StopRequest,
        steps: int,
        updates: int,
    ) -> None:
        super().__init__(stop, steps, updates)
        self._shared = share(policy, steps, updates)
        self._workers: dict[Any, Child] = {}
        self._env_name = source.batches[0].name
        self._indices: dict[Any, int] = {}
        self._turns_seen: dict[int, int] = {}
        self._turn_began: dict[int, float] = {}
        self._hung: set[Any] = set()
        self._longest_turn = 0.0
        hire = partial(Worker, policy.state(), source, torch.get_num_threads(), device, steps)
        try:
            for index in range(policy.config.workers):
                child = Child(f"A3C worker {index}", partial(_work, hire, index), self._shared)
                self._workers[child.connection], self._indices[child.connection] = child, index
            starting = set(self._workers)
            while starting:
                for connection in wait(starting):
                    self._mode = self._workers[connection].receive()
                    starting.remove(connection)
        except BaseException:
            self._kill()
            raise

    def advance(self, pause_at: int) -> None:
        self._shared.counters.pause_at = pause_at
        self._receive(timeout=0.1)
        self._name_hung_workers()

    def _name_hung_workers(self) -> None:
        """Those whose rollout is taking far longer than any before it."""
        now, patience = time.monotonic(), max(SECONDS_TO_WARN, 5 * self._longest_turn)
        for connection, index in self._indices.items():
            turns, since = self._shared.turns[index], self._turn_began.setdefault(index, now)
            if turns != self._turns_seen.get(index, 0):
                self._longest_turn = max(self._longest_turn, now - since)
                self._turns_seen[index], self._turn_began[index] = turns, now
                self._hung.discard(connection)
            elif now - since > patience and connection in self._workers.keys() - self._hung:
                self._hung.add(connection)
                message = "A3C worker %d has not finished a rollout of %s for %d s."
                log.warning(message, index, self._env_name, now - since)

    def _receive(self, timeout: float) -> None:
        for connection in wait(self._workers, timeout):
            try:
                report = self._workers[connection].receive()
            except UserError as error:
                # A signal to the whole job may have ended a simulator that the worker's env uses.
                if isinstance(error, DivergedError) or not self._stop.signal:
                    raise
                report = None
            if report is None:
                self._workers.pop(connection).close(patience=SECONDS_TO_STOP)
            else:
                self._reports.append(report)
        self._read_counters()

    def _read_counters(self) -> None:
        self.steps, self.updates = self._shared.counters.steps, self._shared.counters.updates

    @contextmanager
    def paused(self) -> Iterator[None]:
        locked, began = False, time.monotonic()
        while self._workers and not (locked := self._shared.lock.acquire(timeout=0.1)):
            self._receive(timeout=0)  # a worker may have died with the lock
            if self._stop.signal:
                self.finish()
        try:
            self._read_counters()
            yield
        finally:
            if locked:
                self._shared.lock.release()
            waited = time.monotonic() - began
            self._turn_began = {index: at + waited for index, at in self._turn_began.items()}

    def finish(self) -> None:
        self._shared.counters.finished = True
        deadline = time.monotonic() + SECONDS_TO_STOP
        while self._workers and not (self._stop.signal and time.monotonic() > deadline):
            self._receive(timeout=0.1)
            self._name_hung_workers()
            if self._workers.keys() <= self._hung:
                break
        for worker in self._workers.values():
            log.warning("%s is still inside %s, and is ended.", worker.name, self._env_name)
        self._kill()

    def salvage(self, error: BaseException) -> bool:
        self.close()
        return super().salvage(error)

    def close(self) -> None:
        self._shared.counters.finished = True
        self._kill(patience=0.5)

    def _kill(self, patience: float = 0) -> None:
        while self._workers:
            self._workers.popitem()[1].close(patience)
        self._read_counters()


def _work(
    hire: Callable[[int], Worker], index: int, connection: Connection, shared: Shared
) -> None:
    worker = hire(index)

    def report() -> None:
        connection.send(worker.report())

    with closing(worker.collector.env):
        server = SharedMemoryServer(shared, worker.policy, worker.collector.rollout)
        connection.send(worker.collector.mode)
        while not (shared.counters.pause_at or shared.counters.finished):
            time.sleep(0.001)
        reports = cadence.of_logs(worker.policy.config, server.timestep)
        while server.wait_for_turn(report):
            worker.tally.add(PUSH_TAGS, server.push(worker.gradient(server.timestep)))
            shared.turns[index] += 1
            if reports.passed(server.timestep):
                report()
        report()
    connection.send(None)
