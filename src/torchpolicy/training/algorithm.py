"""What the loop needs of an algorithm."""

import random
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from torchpolicy.envs.base import BatchedEnv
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
        return False

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> str | None:
        """If the run cannot go on exactly as it would have, says why."""

    @abstractmethod
    def close(self) -> None: ...

    def _start_new_episodes(self, env: BatchedEnv, seed: int) -> str:
        """For a resume that is not exact. Returns the reason."""
        env.reset([derive_seed(seed, Stream.ENVS, self.steps, row) for row in range(env.num_envs)])
        return f"{env.name} could not be brought back to where it was"


def restore_global_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(torch.tensor(state["torch"]))
    np.random.set_state(state["numpy"])
    version, internal, gauss = state["python"]
    random.setstate((version, tuple(internal), gauss))


def global_random_state() -> dict[str, Any]:
    numpy = np.random.get_state(legacy=False)
    return {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}
