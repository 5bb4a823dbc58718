"""An A3C worker: from the weights that it is given to a gradient. Any engine can run it."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from torchpolicy.algorithms.minibatches import sequences_of
from torchpolicy.config import targets
from torchpolicy.devices import use_threads
from torchpolicy.envs.source import EnvSource
from torchpolicy.experience.collecting import needed_columns, open_rollout
from torchpolicy.experience.rollout import Context
from torchpolicy.fastpath import Modes
from torchpolicy.policy.learner import Learner
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.ranks import ALONE
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs.metrics import Tally, Totals
from torchpolicy.seeding import Stream, derive_seed, seed_process

PUSH_TAGS = ("grad/global_norm", "a3c/staleness")


class Worker:
    def __init__(
        self,
        state: dict[str, Any],
        objects: dict[str, Any],
        source: EnvSource,
        modes: Modes,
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
        targets.OBJECTS.update(objects)
        self.policy = policy = TorchPolicy.from_state(state).to(device)

        def seed(purpose: Stream, *path: int) -> int:  # a resume must not repeat the first episodes
            return derive_seed(policy.config.seed, purpose, first_step, index, *path)

        seed_process(seed(Stream.GLOBALS))
        self.modes, self.tally, columns = modes, Tally(), needed_columns(policy.config)
        context = Context(policy, modes, ALONE, StopRequest(), self.tally, columns)
        self.rollout, self._source = open_rollout(context, source, seed), source
        source.set_pending_attrs(seed(Stream.ENVS))
        self._rows = sequences_of(policy, self.rollout) if policy.is_recurrent() else None
        # Which groups are due is known only when a gradient is applied.
        parts = policy.objective, policy.updater, modes.learning
        self.learner = Learner(*parts, self.rollout.batch, [self._rows], every_group=True)

    def gradient(self, timestep: int, updates: int) -> Tensor:
        """Of a new rollout, whose moments are then in `rollout.moments`."""
        self.rollout.collect(timestep)
        self.policy.updater.updates = updates
        gradient = self.learner.gradient(timestep, self._rows)
        self.tally.add(gradient.tags, gradient.statistics)
        return gradient.flat

    def set_env_attrs(self, changes: Iterable[tuple[str, Any]]) -> None:
        for name, value in changes:
            self._source.set_attr(name, value)

    def report(self) -> Totals:
        if self.tally.rows:
            self.tally.add_each(self.rollout.statistics())
        return self.tally.take()


def pulled(policy: TorchPolicy) -> list[Tensor]:
    """What a worker gets back for a gradient."""
    modules = [*policy.network.normalizers.values(), policy.targets]
    flats = [policy.updater.flat, *(target.flat for target in policy.updater.targets.values())]
    return flats + [buffer for module in modules for buffer in module.buffers()]
