"""A3C with Ray actors as its workers. This process holds the weights and applies the gradients."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchpolicy import ray_session
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.metrics import Totals
from torchpolicy.spaces.leaves import Arrays, as_tensors
from torchpolicy.training.a3c_worker import PUSH_TAGS, Worker, Workers, model_buffers, pulled
from torchpolicy.training.signals import StopRequest

log = logging.getLogger(__name__)
MOST_FAILED_STARTS = 3  # in a row, of one worker, before a single gradient
SECONDS_BETWEEN_WARNINGS = 60


class _Actor:
    def start(self, *arguments: Any) -> Mode:
        self._worker = Worker(*arguments)
        return self._worker.collector.mode

    def turn(self, weights: list[np.ndarray], timestep: int) -> tuple[Any, ...]:
        worker = self._worker
        for tensor, array in zip(pulled(worker.policy), weights, strict=True):
            tensor.copy_(torch.tensor(array))
        gradient = worker.gradient(timestep).cpu().numpy()
        moments = {name: x.cpu().numpy() for name, x in worker.collector.rollout.moments.items()}
        buffers = [buffer.cpu().numpy() for buffer in model_buffers(worker.policy)]
        return gradient, moments, buffers, worker.report()

    def close(self) -> None:
        self._worker.collector.env.close()


@dataclass
class _Slot:
    index: int
    actor: Any
    failed_starts: int
    version: int | None = None  # of the weights that it is working from; None while it starts


class RayWorkers(Workers):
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
        self._policy, self._source, self._device, self._hired = policy, source, device, 0
        self._threads, workers = torch.get_num_threads(), policy.config.workers
        self._pending: dict[Any, _Slot] = {}  # by the result that is awaited
        self._heard_at = time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(ray_session.connected(num_cpus=workers * self._threads))
            stack.callback(self._dismiss)
            import ray

            self._ray = ray
            if (cpus := ray.cluster_resources().get("CPU", 0)) < workers * self._threads:
                log.warning("The cluster has %d CPUs, so some workers must wait for more.", cpus)
            gpus = ray.cluster_resources().get("GPU", 0) if device.type == "cuda" else 0
            if device.type == "cuda" and not gpus:
                raise UserError("device=cuda needs a GPU, but Ray has none.\nUse device=cpu.")
            self._gpu_share = 1 / math.ceil(workers / gpus) if gpus else 0
            for index in range(workers):
                self._hire(index, failed_starts=0)
            while all(slot.version is None for slot in self._pending.values()):
                self.advance(0)
            self._cleanup = stack.pop_all()

    def _hire(self, index: int, failed_starts: int) -> None:
        needs = {"num_cpus": self._threads, "num_gpus": self._gpu_share}
        actor: Any = (
            self._ray.remote(_Actor).options(scheduling_strategy="SPREAD", **needs).remote()
        )
        # Each gets streams of its own, also when it replaces another. Ray shows it its own GPU.
        about = self._threads, torch.device(self._device.type), self.steps, self._hired
        started = actor.start.remote(self._policy.state(), self._source, *about)
        self._pending[started], self._hired = _Slot(index, actor, failed_starts), self._hired + 1

    def advance(self, pause_at: int) -> None:
        ray, errors = self._ray, self._ray.exceptions
        done, _ = ray.wait(list(self._pending), timeout=0.1)
        if not done:
            if time.monotonic() - self._heard_at > SECONDS_BETWEEN_WARNINGS:
                log.warning(
                    "No worker has answered for a minute. Check `ray status`; %s may hang.",
                    self._source.batches[0].name,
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
            self._mode = result
        else:
            self._apply(self.updates - slot.version, *result)
            slot.failed_starts = 0
        slot.version, weights = self.updates, [x.numpy() for x in pulled(self._policy)]
        self._pending[slot.actor.turn.remote(weights, self.steps)] = slot

    def _apply(
        self,
        staleness: int,
        gradient: np.ndarray,
        moments: Arrays,
        buffers: list[np.ndarray],
        report: Totals,
    ) -> None:
        policy, rows = self._policy, self._policy.config.rollout_size
        norm = policy.updater.apply(torch.tensor(gradient), self.steps)
        policy.network.merge(as_tensors({name: x.copy() for name, x in moments.items()}), rows)
        for buffer, array in zip(model_buffers(policy), buffers, strict=True):
            buffer.copy_(torch.tensor(array))
        pushed = zip(PUSH_TAGS, (norm, staleness), strict=True)
        self._reports.append(report | {tag: (value, 1) for tag, value in pushed})
        self.steps, self.updates = self.steps + rows, self.updates + 1

    def _replace(self, slot: _Slot, error: Exception) -> None:
        if self._stop.signal:  # a signal to the whole job reaches the workers too
            return
        if slot.failed_starts + 1 >= MOST_FAILED_STARTS:
            raise UserError(
                f"A3C worker {slot.index} died {MOST_FAILED_STARTS} times without a gradient.\n"
                "Check for a crash inside the env or a lack of memory, and that every node has "
                f"torchpolicy and your modules. Ray says: {error}"
            )
        log.warning("A3C worker %d was lost at step %d, and is replaced.", slot.index, self.steps)
        self._ray.kill(slot.actor)  # it may only be out of reach
        self._hire(slot.index, slot.failed_starts + 1)

    def results(self) -> dict[str, Any]:
        return {"workers_replaced": self._hired - self._policy.config.workers}

    def _dismiss(self) -> None:
        working = [slot.actor for slot in self._pending.values() if slot.version is not None]
        if closing := [actor.close.remote() for actor in working]:
            self._ray.wait(closing, num_returns=len(closing), timeout=3)
        while self._pending:
            self._ray.kill(self._pending.popitem()[1].actor)

    def close(self) -> None:
        self._cleanup.close()
