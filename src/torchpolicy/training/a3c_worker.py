"""An A3C worker: from the weights that it is given to a gradient. Any engine can run it."""

import logging
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from torchpolicy.devices import use_threads
from torchpolicy.envs.source import EnvSource
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.metrics import Tally, Totals, means
from torchpolicy.seeding import Stream, derive_seed, seed_process
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.collector import Collector
from torchpolicy.training.signals import StopRequest

PUSH_TAGS = ("grad/global_norm", "a3c/staleness")


class Worker:
    def __init__(
        self,
        state: dict[str, Any],
        source: EnvSource,
        threads: int,
        device: torch.device,
        first_step: int,
        index: int,
    ) -> None:
        use_threads(threads)
        threadpool_limits(1, "blas")
        if index > 0:  # they would all say the same
            logging.getLogger("torchpolicy").setLevel(logging.ERROR)
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        self.policy = TorchPolicy.from_state(state).to(device)
        stream = (first_step, index)  # a resumed run must not repeat its first episodes
        seed_process(derive_seed(self.policy.config.seed, Stream.GLOBALS, *stream))
        self.collector = Collector(self.policy, source, *stream)
        self.tally, self._never = Tally(), StopRequest()

    def gradient(self, timestep: int) -> Tensor:
        """Of a new rollout, whose moments are then in `collector.rollout.moments`."""
        self.collector.rollout.collect(self.tally, self._never, timestep)
        gradient, statistics = next(self.collector.minibatches.gradients(timestep))
        self.tally.add(self.policy.objective.statistics, statistics)
        return gradient

    def report(self) -> Totals:
        if self.tally.rows:
            self.tally.add_each(self.collector.rollout.statistics())
        return self.tally.take()


class Workers(Algorithm):
    """What A3C's engines share."""

    def __init__(self, stop: StopRequest, steps: int, updates: int) -> None:
        self._stop, self.steps, self.updates = stop, steps, updates
        self._reports: list[Totals] = []
        self._mode = Mode.EAGER

    @property
    def mode(self) -> Mode:
        return self._mode

    def statistics(self) -> dict[str, float]:
        reports, self._reports = self._reports, []
        return means(reports)

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: dict[str, Any]) -> str | None:
        return "A3C's workers never run in the same order twice, and start new episodes"


def pulled(policy: TorchPolicy) -> list[Tensor]:
    """What a worker gets back for a gradient."""
    normalizers = policy.network.normalizers.values()
    return [policy.updater.flat, *(buffer for each in normalizers for buffer in each.buffers())]


def model_buffers(policy: TorchPolicy) -> list[Tensor]:
    """Such as batch norm's statistics: each worker keeps its own, and the newest are saved."""
    saved = policy.model.state_dict()
    return [buffer for name, buffer in policy.model.named_buffers() if name in saved]
