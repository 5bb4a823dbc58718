"""With several ranks, rank 0 runs the loop, and the others repeat its calls of the algorithm."""

from enum import IntEnum
from typing import Any

import torch

from torchpolicy.algorithms.base import Algorithm

SAMPLE_UPDATES_PER_ORDER = 16  # with no rollout between updates, an order for each would show


class Order(IntEnum):
    ADVANCE = 1
    STATISTICS = 2
    STATE = 3
    ENV_ATTR = 4
    WEIGHTS = 5
    END = 6


class DataParallel:
    """Stands in for the algorithm. Calls that involve no other rank go straight to it."""

    def __init__(self, inner: Algorithm, sends_weights: bool = False) -> None:
        """With `sends_weights`, the others follow what a callback does to rank 0's."""
        self._inner, self._ranks, self._stop = inner, inner.setup.ranks, inner.setup.stop
        self.pause_at, self._has_buffers = 0, bool(inner.policy.model_buffers())
        sends_weights &= self._ranks.size > 1
        self._last_weights = inner.policy.updater.flat.clone() if sends_weights else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _exchange(self, order: int = 0) -> int:
        """Rank 0's order. A signal to any rank stops them all, between two iterations."""
        rows = self._ranks.stack(torch.tensor([order, self.pause_at, self._stop.signal]))
        self._stop.signal = self._stop.signal or int(rows[:, 2].max())
        self._inner.pause_at = int(rows[0, 1])
        return int(rows[0, 0])

    def follow(self) -> None:
        while (order := self._exchange()) != Order.END:
            if order == Order.ADVANCE:
                self._advance()
            elif order == Order.WEIGHTS:
                self._inner.policy.set_weights(self._ranks.broadcast({}))
            elif order == Order.STATE:
                self._inner.state()
            elif order == Order.ENV_ATTR:
                self._inner.set_env_attr(*self._ranks.broadcast(("", None)))
            else:
                self._inner.statistics()

    def release_ranks(self) -> None:
        self._exchange(Order.END)

    def advance(self) -> None:
        policy, last = self._inner.policy, self._last_weights
        if last is not None and not last.equal(policy.updater.flat):
            self._exchange(Order.WEIGHTS)
            self._ranks.broadcast(policy.get_weights())
        self._exchange(Order.ADVANCE)
        self._advance()
        if last is not None:
            last.copy_(policy.updater.flat)

    def _advance(self) -> None:
        inner = self._inner
        enough = inner.updates + (1 if inner.traits.needs_env else SAMPLE_UPDATES_PER_ORDER)
        while inner.steps < inner.pause_at and inner.updates < enough and not inner.stopped_early:
            inner.advance()
        if self._has_buffers:
            buffers = inner.policy.model_buffers()
            from_rank_0 = self._ranks.broadcast([buffer.cpu() for buffer in buffers])
            for buffer, values in zip(buffers, from_rank_0, strict=True):
                buffer.copy_(values)

    def statistics(self) -> dict[str, float]:
        self._exchange(Order.STATISTICS)
        return self._inner.statistics()

    def set_env_attr(self, name: str, value: Any) -> None:
        self._inner.set_env_attr(name, value)  # first, since it may be refused
        self._exchange(Order.ENV_ATTR)
        self._ranks.broadcast((name, value))

    def recover(self, error: BaseException, in_advance: bool) -> bool:
        self._ranks.disconnect()  # the others may be waiting in another call
        return self._inner.recover(error, in_advance)

    def state(self) -> dict[str, Any]:
        self._exchange(Order.STATE)
        return self._inner.state()
