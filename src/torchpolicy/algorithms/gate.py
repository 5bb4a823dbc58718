"""Keeps a relapse out of a run's result, without holding back the learning."""

from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs.stateful import Attributes


class Gate(Attributes):
    """`weights` are the newest that passed a trial."""

    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__(self, "weights", "bar", "tried_at", "released_at")
        self._policy, self.weights = policy, policy.get_weights()
        self.bar: float | None = None  # the return that a trial must come near
        self.tried_at = self.released_at = 0

    def consider(self, score: float, steps: int) -> None:
        """`score` is the return of the policy's present weights in a trial."""
        self.tried_at, self.bar = steps, score if self.bar is None else self.bar
        if score >= self.bar - 0.1 * abs(self.bar):
            self.release(steps)

    def release(self, steps: int) -> None:
        self.weights, self.released_at = self._policy.get_weights(), steps
