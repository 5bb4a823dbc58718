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
        self.tried_at = 0
        if saved is not None:
            self.bar, self.tried_at = saved["bar"], saved["tried_at"]
            policy.set_weights(saved["learner"])

    def admits(self, score: float) -> bool:
        return self.bar is None or score >= self.bar - 0.1 * abs(self.bar)

    def judge(self, score: float, steps: int) -> bool:
        """`score` is the learner's return in a trial."""
        self.tried_at = steps
        if passed := self.admits(score):
            self.weights = self._policy.get_weights()
        return passed

    def state(self) -> dict[str, Any]:
        return {"learner": self._policy.get_weights(), "bar": self.bar, "tried_at": self.tried_at}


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
