"""A3C with Ray actors as its workers. This process holds the weights and applies the gradients."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchpolicy.algorithms.a3c.engine import Engine
from torchpolicy.algorithms.a3c.worker import PUSH_TAGS, Worker, pulled
from torchpolicy.algorithms.base import Algorithm
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.processes import ray_session
from torchpolicy.runs.metrics import Totals
from torchpolicy.spaces.leaves import Arrays, as_tensors

log = logging.getLogger(__name__)
MOST_FAILED_STARTS = 3  # in a row, of one worker, before a single gradient
SECONDS_BETWEEN_WARNINGS = 60


class _Actor:
    def start(self, new_worker: Callable[[int], Worker], index: int) -> Mode:
        self._worker = new_worker(index)
        return self._worker.learner.mode

    def turn(
        self, weights: list[np.ndarray], timestep: int, updates: int, attrs: dict[str, Any]
    ) -> tuple[Any, ...]:
        worker = self._worker
        worker.set_env_attrs(attrs.items())
        for tensor, array in zip(pulled(worker.policy), weights, strict=True):
            tensor.copy_(torch.tensor(array))
        gradient = worker.gradient(timestep, updates).cpu().numpy()
        moments = {name: x.cpu().numpy() for name, x in worker.rollout.moments.items()}
        buffers = [buffer.cpu().numpy() for buffer in worker.policy.model_buffers()]
        return gradient, moments, buffers, worker.report()

    def close(self) -> None:
        self._worker.rollout.close()


@dataclass
class _Slot:
    index: int
    actor: Any
    failed_starts: int
    version: int | None = None  # of the weights that it is working from; None while it starts
    attrs: dict[str, Any] = field(default_factory=dict)  # to send with its next turn


class RayEngine(Engine):
    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__(algorithm)
        self._device = device = algorithm.setup.device
        self._threads = torch.get_num_threads()
        workers = algorithm.settings.workers
        self._started = 0
        self._pending: dict[Any, _Slot] = {}  # by the result that is awaited
        self._heard_at = time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(ray_session.connected(num_cpus=workers * self._threads))
            stack.callback(self._end_workers)
            import ray

            self._ray = ray
            if (cpus := ray.cluster_resources().get("CPU", 0)) < workers * self._threads:
                log.warning("The cluster has %d CPUs, so some workers must wait for more.", cpus)
            gpus = ray.cluster_resources().get("GPU", 0) if device.type == "cuda" else 0
            if device.type == "cuda" and not gpus:
                raise UserError("device=cuda needs a GPU, but Ray has none.\nUse device=cpu.")
            self._gpu_share = 1 / math.ceil(workers / gpus) if gpus else 0
            for index in range(workers):
                self._start_worker(index, failed_starts=0)
            while all(slot.version is None for slot in self._pending.values()):
                self.advance()
            self._cleanup = stack.pop_all()

    def _start_worker(self, index: int, failed_starts: int) -> None:
        needs = {"num_cpus": self._threads, "num_gpus": self._gpu_share}
        actor: Any = (
            self._ray.remote(_Actor).options(scheduling_strategy="SPREAD", **needs).remote()
        )
        # Each gets streams of its own, also when it replaces another. Ray shows it its own GPU.
        started = actor.start.remote(
            self.new_worker(torch.device(self._device.type)), self._started
        )
        self._pending[started] = _Slot(index, actor, failed_starts)
        self._started += 1

    def advance(self) -> None:
        ray, errors = self._ray, self._ray.exceptions
        for slot in self._pending.values():
            slot.attrs.update(self.attr_changes)
        self.attr_changes = []
        done, _ = ray.wait(list(self._pending), timeout=0.1)
        if not done:
            if time.monotonic() - self._heard_at > SECONDS_BETWEEN_WARNINGS:
                log.warning(
                    "No worker has answered for a minute. Check `ray status`; %s may hang.",
                    self.env_name,
                )
                self._heard_at = time.monotonic()
            return
        slot, self._heard_at = self._pending.pop(done[0]), time.monotonic()
        try:
            result = ray.get(done[0])
        except errors.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise UserError(
                f"A3C worker {slot.index} raised {error.cause!r}\n{error.traceback_str}"
            ) from None
        except errors.RayError as error:
            return self._replace(slot, error)
        if slot.version is None:
            self.mode = result
        else:
            self._apply(self.algorithm.updates - slot.version, *result)
            slot.failed_starts = 0
        slot.version, weights = self.algorithm.updates, [x.numpy() for x in pulled(self.policy)]
        turn = slot.actor.turn.remote(weights, self.algorithm.steps, slot.version, slot.attrs)
        self._pending[turn], slot.attrs = slot, {}

    def _apply(
        self,
        staleness: int,
        gradient: np.ndarray,
        moments: Arrays,
        buffers: list[np.ndarray],
        report: Totals,
    ) -> None:
        policy, settings = self.policy, self.algorithm.settings
        rows = settings.rollout_size(policy.config)
        norm = policy.updater.apply(torch.tensor(gradient), self.algorithm.steps)
        copies = as_tensors({name: x.copy() for name, x in moments.items()})
        policy.network.merge(copies, rows, settings.forgetting)
        for buffer, array in zip(policy.model_buffers(), buffers, strict=True):
            buffer.copy_(torch.tensor(array))
        pushed = zip(PUSH_TAGS, (norm, staleness), strict=True)
        self.reports.append(report | {tag: (value, 1) for tag, value in pushed})
        self.algorithm.steps += rows

    def _replace(self, slot: _Slot, error: Exception) -> None:
        if self.stop.signal:  # a signal to the whole job reaches the workers too
            return
        if slot.failed_starts + 1 >= MOST_FAILED_STARTS:
            raise UserError(
                f"A3C worker {slot.index} died {MOST_FAILED_STARTS} times without a gradient.\n"
                "Check for a crash inside the env or a lack of memory, and that every node has "
                f"torchpolicy and your modules. Ray says: {error}"
            )
        log.warning(
            "A3C worker %d was lost at step %d, and is replaced.", slot.index, self.algorithm.steps
        )
        self._ray.kill(slot.actor)  # it may only be out of reach
        self._start_worker(slot.index, slot.failed_starts + 1)

    def results(self) -> dict[str, Any]:
        return {"workers_replaced": self._started - self.algorithm.settings.workers}

    def _end_workers(self) -> None:
        working = [slot.actor for slot in self._pending.values() if slot.version is not None]
        if closing := [actor.close.remote() for actor in working]:
            self._ray.wait(closing, num_returns=len(closing), timeout=3)
        while self._pending:
            self._ray.kill(self._pending.popitem()[1].actor)

    def close(self) -> None:
        self._cleanup.close()
