"""With several ranks, rank 0 runs the loop, and the others repeat its calls of the algorithm."""

from collections.abc import Iterator
from contextlib import contextmanager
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
    POLICY = 5
    END = 6


class DataParallel:
    """Stands in for the algorithm. Calls that involve no other rank go straight to it."""

    def __init__(self, inner: Algorithm, sends_policy: bool = False) -> None:
        """With `sends_policy`, each iteration starts from rank 0's weights and optimizer."""
        self._inner, self._ranks, self._stop = inner, inner.setup.ranks, inner.setup.stop
        self.pause_at, self._has_buffers = 0, bool(inner.policy.model_buffers())
        self._sends_policy, self._is_in_a_call = sends_policy, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def _exchange(self, order: int = 0) -> int:
        """Rank 0's order. A signal to any rank stops them all, between two iterations."""
        rows = self._ranks.stack(torch.tensor([order, self.pause_at, self._stop.signal]))
        self._stop.signal = self._stop.signal or int(rows[:, 2].max())
        self._inner.pause_at = int(rows[0, 1])
        return int(rows[0, 0])

    @contextmanager
    def _order(self, order: Order) -> Iterator[None]:
        self._is_in_a_call = True
        self._exchange(order)
        yield
        self._is_in_a_call = False

    def follow(self) -> None:
        while (order := self._exchange()) != Order.END:
            if order == Order.ADVANCE:
                self._advance()
            elif order == Order.POLICY:
                policy, state = self._inner.policy, self._ranks.broadcast(dict[str, Any]())
                policy.set_weights(state["weights"])
                policy.updater.load_state(state["optimizer"])
                policy.updater.updates = state["updates"]
            elif order == Order.STATE:
                self._inner.state()
            elif order == Order.ENV_ATTR:
                self._inner.set_env_attr(*self._ranks.broadcast(("", None)))
            else:
                self._inner.statistics()

    def release_ranks(self) -> None:
        self._exchange(Order.END)

    def advance(self) -> None:
        if self._sends_policy:
            with self._order(Order.POLICY):
                self._ranks.broadcast(self._inner.policy.state() | {"config": None})
        with self._order(Order.ADVANCE):
            self._advance()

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
        with self._order(Order.STATISTICS):
            return self._inner.statistics()

    def set_env_attr(self, name: str, value: Any) -> None:
        self._inner.set_env_attr(name, value)  # first, since it may be refused
        with self._order(Order.ENV_ATTR):
            self._ranks.broadcast((name, value))

    def recover(self, error: BaseException, in_advance: bool) -> bool:
        if self._is_in_a_call:  # the others may be waiting in the middle of it
            self._ranks.disconnect()
        return self._inner.recover(error, in_advance)

    def state(self) -> dict[str, Any]:
        with self._order(Order.STATE):
            return self._inner.state()
