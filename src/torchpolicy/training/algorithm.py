"""What the loop needs of an algorithm."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchpolicy.fastpath import Mode
from torchpolicy.spaces.leaves import Arrays


class Algorithm(ABC):
    """Trains the policy that it was built with, in place. Building it does all the start-up."""

    unit = "steps"  # what `steps` counts: real env steps, unless it says otherwise
    steps: int
    updates: int  # optimizer steps
    mode: Mode  # how its updates really run

    @property
    def best_weights(self) -> Arrays | None:
        """If it picks the best itself, rather than leaving that to evaluation."""
        return None

    @property
    def stopped_early(self) -> bool:
        return False

    def results(self) -> dict[str, Any]:
        """More entries for result.json."""
        return {}

    @abstractmethod
    def advance(self, pause_at: int) -> None:
        """Does a little more training, and goes no further than it must past `pause_at` steps."""

    @abstractmethod
    def statistics(self) -> dict[str, float]:
        """Means since the last call, by tag."""

    def paused(self) -> AbstractContextManager[None]:
        """The policy does not change inside this block."""
        return nullcontext()

    def finish(self) -> None:  # noqa: B027 - optional
        """Ends any training that goes on between calls of `advance`."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> str | None:
        """If the run cannot go on exactly as it would have, says why."""

    @abstractmethod
    def close(self) -> None: ...
