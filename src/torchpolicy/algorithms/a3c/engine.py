"""What A3C needs of whatever runs its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from torchpolicy.algorithms.a3c.worker import Worker
from torchpolicy.algorithms.base import Algorithm
from torchpolicy.config import targets
from torchpolicy.fastpath import Mode
from torchpolicy.runs.metrics import Totals


class Engine(ABC):
    """Runs the workers, applies their gradients, and keeps the algorithm's counts."""

    def __init__(self, algorithm: Algorithm) -> None:
        assert algorithm.setup.source is not None
        self.algorithm, self.policy, self.stop = algorithm, algorithm.policy, algorithm.setup.stop
        self.env_name = algorithm.setup.source.batches[0].name
        self.reports: list[Totals] = []
        self.attr_changes: list[tuple[str, Any]] = []  # that are yet to be sent to the workers
        self.mode = Mode.EAGER

    def new_worker(self, device: torch.device) -> Callable[[int], Worker]:
        """From the present weights. It takes the worker's index, in the worker's own process."""
        setup, threads, steps = self.algorithm.setup, torch.get_num_threads(), self.algorithm.steps
        assert setup.source is not None
        state = self.policy.state()
        objects = targets.objects_in(state["config"] | {"callbacks": []})
        return partial(Worker, state, objects, setup.source, setup.modes, threads, device, steps)

    @abstractmethod
    def advance(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self) -> None:
        return None

    def results(self) -> dict[str, Any]:
        return {}
