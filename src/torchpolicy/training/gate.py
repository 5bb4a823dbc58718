"""Keeps a relapse out of a run's result, without holding back the learning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchpolicy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Arrays


class Gate:
    """`weights` are the newest that passed a trial. The run evaluates them and saves them as its
    policy, while the learner goes on from its own."""

    def __init__(self, policy: TorchPolicy, saved: dict[str, Any] | None) -> None:
        self._policy, self.weights = policy, policy.get_weights()
        self.bar: float | None = None  # the return that a trial must come near
        self.tried_at = self.released_at = 0
        if saved is not None:
            self.bar, self.tried_at = saved["bar"], saved["tried_at"]
            self.released_at = saved["released_at"]
            policy.set_weights(saved["learner"])

    def judge(self, score: float, steps: int) -> None:
        """`score` is the learner's return in a trial."""
        self.tried_at, self.bar = steps, score if self.bar is None else self.bar
        if score >= self.bar - 0.1 * abs(self.bar):
            self.weights, self.released_at = self._policy.get_weights(), steps

    def state(self) -> dict[str, Any]:
        steps = {"tried_at": self.tried_at, "released_at": self.released_at}
        return {"learner": self._policy.get_weights(), "bar": self.bar, **steps}


@contextmanager
def using(policy: TorchPolicy, weights: Arrays | None) -> Iterator[None]:
    """The policy has these weights, if there are any, inside the block."""
    if weights is None:
        yield
        return
    current = policy.get_weights()
    policy.set_weights(weights)
    try:
        yield
    finally:
        policy.set_weights(current)
