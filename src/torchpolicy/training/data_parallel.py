"""Under `torchrun`, rank 0 runs the loop, and the other ranks repeat its calls of the algorithm."""

from enum import IntEnum
from typing import Any

import torch

from torchpolicy.fastpath import Mode
from torchpolicy.ranks import Ranks
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.signals import StopRequest

CLONING_UPDATES_PER_ORDER = 16  # so that the orders cost little beside the gradients


class Order(IntEnum):
    ADVANCE = 1
    STATISTICS = 2
    STATE = 3
    END = 4


class DataParallel(Algorithm):
    def __init__(self, inner: Algorithm, ranks: Ranks, stop: StopRequest) -> None:
        self._inner, self._ranks, self._stop = inner, ranks, stop
        self.unit = inner.unit
        self.steps, self.updates = inner.steps, inner.updates

    def _exchange(self, order: int = 0, pause_at: int = 0) -> tuple[int, int]:
        """Rank 0's order. A signal to any rank stops them all, between two iterations."""
        rows = self._ranks.stack(torch.tensor([order, pause_at, self._stop.signal]))
        self._stop.signal = self._stop.signal or int(rows[:, 2].max())
        return int(rows[0, 0]), int(rows[0, 1])

    def follow(self) -> None:
        while (message := self._exchange())[0] != Order.END:
            if message[0] == Order.ADVANCE:
                self._advance(message[1])
            elif message[0] == Order.STATE:
                self._inner.state()
            else:
                self._inner.statistics()

    def dismiss(self) -> None:
        self._exchange(Order.END)

    def advance(self, pause_at: int) -> None:
        self._exchange(Order.ADVANCE, pause_at)
        self._advance(pause_at)

    def _advance(self, pause_at: int) -> None:
        inner = self._inner
        enough = self.updates + (CLONING_UPDATES_PER_ORDER if inner.unit == "samples" else 1)
        while inner.steps < pause_at and inner.updates < enough and not inner.stopped_early:
            inner.advance(pause_at)
            self.steps, self.updates = inner.steps, inner.updates

    def statistics(self) -> dict[str, float]:
        self._exchange(Order.STATISTICS)
        return self._inner.statistics()

    def salvage(self, error: BaseException) -> bool:
        self._ranks.disconnect()  # the others may be waiting in another call
        return self._inner.salvage(error)

    def state(self) -> dict[str, Any]:
        self._exchange(Order.STATE)
        return self._inner.state()

    def load_state(self, state: dict[str, Any]) -> str | None:
        reason = self._inner.load_state(state)
        self.steps, self.updates = self._inner.steps, self._inner.updates
        self.replayed_steps = self._inner.replayed_steps
        return reason

    @property
    def mode(self) -> Mode:
        return self._inner.mode

    @property
    def best_weights(self) -> Arrays | None:
        return self._inner.best_weights

    @property
    def stopped_early(self) -> bool:
        return self._inner.stopped_early

    def results(self) -> dict[str, Any]:
        return self._inner.results()

    def close(self) -> None:
        self._inner.close()
