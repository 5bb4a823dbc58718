"""What the loop needs of an algorithm."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import DivergedError, Interrupted
from torchpolicy.fastpath import Mode
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.leaves import Arrays


class Algorithm(ABC):
    """Trains the policy that it was built with, in place. Building it does all the start-up."""

    unit = "steps"  # what `steps` counts: real env steps, unless it says otherwise
    steps: int
    updates: int  # optimizer steps
    replayed_steps = 0  # real ones that `load_state` spent on bringing the envs back

    @property
    @abstractmethod
    def mode(self) -> Mode:
        """How its updates really run."""

    @property
    def busy(self) -> bool:
        """It has yet to learn from its last steps, so it may be saved but not judged."""
        return False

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

    def salvage(self, error: BaseException) -> bool:
        """After an error: whether what it has now is worth saving."""
        return isinstance(error, Exception | Interrupted) and not isinstance(error, DivergedError)

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> str | None:
        """If the run cannot go on exactly as it would have, says why."""

    @abstractmethod
    def close(self) -> None: ...

    def _go_on_in(self, env: BatchedEnv, seed: int, restored: bool) -> str | None:
        """Starts new episodes if the old ones were not `restored`. Says what is not as it was."""
        if restored:
            return env.not_restored and f"{env.not_restored} did not come back to its saved value"
        env.reset([derive_seed(seed, Stream.ENVS, self.steps, row) for row in range(env.num_envs)])
        return f"{env.name} could not be brought back to where it was, and starts new episodes"
