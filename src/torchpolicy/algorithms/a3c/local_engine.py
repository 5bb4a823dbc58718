"""A3C's workers as processes of this machine: starts them, hears them, and notices failures."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from torchpolicy.algorithms.a3c.engine import Engine
from torchpolicy.algorithms.a3c.shared_memory import Shared, SharedMemoryServer, share
from torchpolicy.algorithms.a3c.worker import PUSH_TAGS, Worker
from torchpolicy.algorithms.base import Algorithm
from torchpolicy.errors import DivergedError, UserError
from torchpolicy.processes.children import Child
from torchpolicy.processes.signals import SECONDS_TO_WARN
from torchpolicy.runs import cadence

log = logging.getLogger(__name__)
SECONDS_TO_STOP = 3  # for a worker to finish its rollout once the run has been told to stop


class LocalEngine(Engine):
    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(algorithm)
        self._shared = share(self.policy, algorithm.steps)
        self._workers: dict[Any, Child] = {}
        self._indices: dict[Any, int] = {}
        self._turns_seen: dict[int, int] = {}
        self._turn_began: dict[int, float] = {}
        self._hung: set[Any] = set()
        self._longest_turn = 0.0
        new_worker = self.new_worker(algorithm.setup.device)
        try:
            for index in range(algorithm.settings.workers):
                child = Child(
                    f"A3C worker {index}", partial(_work, new_worker, index), self._shared
                )
                self._workers[child.connection], self._indices[child.connection] = child, index
            starting = set(self._workers)
            while starting:
                for connection in wait(starting):
                    self.mode = self._workers[connection].receive()
                    starting.remove(connection)
        except BaseException:
            self._kill()
            raise

    def advance(self) -> None:
        if self.attr_changes:
            self._shared.counters.messages += 1  # first, since a long one is sent as it is read
            for worker in self._workers.values():
                worker.send(self.attr_changes)
            self.attr_changes = []
        self._shared.counters.pause_at = self.algorithm.pause_at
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
                log.warning(message, index, self.env_name, now - since)

    def _receive(self, timeout: float) -> None:
        for connection in wait(self._workers, timeout):
            try:
                report = self._workers[connection].receive()
            except UserError as error:
                # A signal to the whole job may have ended a simulator that the worker's env uses.
                if isinstance(error, DivergedError) or not self.stop.signal:
                    raise
                report = None
            if report is None:
                self._workers.pop(connection).close(patience=SECONDS_TO_STOP)
            else:
                self.reports.append(report)
        self._read_counters()

    def _read_counters(self) -> None:
        counters = self._shared.counters
        self.algorithm.steps, self.policy.updater.updates = counters.steps, counters.updates

    @contextmanager
    def paused(self) -> Iterator[None]:
        locked, began = False, time.monotonic()
        while self._workers and not (locked := self._shared.lock.acquire(timeout=0.1)):
            self._receive(timeout=0)  # a worker may have died with the lock
            if self.stop.signal:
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
        while self._workers and not (self.stop.signal and time.monotonic() > deadline):
            self._receive(timeout=0.1)
            self._name_hung_workers()
            if self._workers.keys() <= self._hung:
                break
        for worker in self._workers.values():
            log.warning("%s is still inside %s, and is ended.", worker.name, self.env_name)
        self._kill()

    def close(self) -> None:
        self._shared.counters.finished = True
        self._kill(patience=0.5)

    def _kill(self, patience: float = 0) -> None:
        while self._workers:
            self._workers.popitem()[1].close(patience)
        self._read_counters()


def _work(
    new_worker: Callable[[int], Worker], index: int, connection: Connection, shared: Shared
) -> None:
    worker, heard = new_worker(index), 0

    def listen() -> None:
        nonlocal heard
        while heard < shared.counters.messages:
            worker.set_env_attrs(connection.recv())
            heard += 1

    def report() -> None:
        connection.send(worker.report())

    with closing(worker.rollout):
        server = SharedMemoryServer(shared, worker)
        connection.send(worker.learner.mode)
        while not (shared.counters.pause_at or shared.counters.finished):
            listen()
            time.sleep(0.001)
        reports = cadence.of_logs(worker.policy.config, server.timestep)
        while server.wait_for_turn(report, listen):
            worker.tally.add(
                PUSH_TAGS, server.push(worker.gradient(server.timestep, server.version))
            )
            shared.turns[index] += 1
            if reports.passed(server.timestep):
                report()
        report()
    connection.send(None)
