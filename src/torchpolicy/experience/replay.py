"""Every real transition of a run, each marked once and for all as trained on or held out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchpolicy.errors import UserError
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, nearest_zero
from torchpolicy.spaces.states import state_leaves

MAX_BYTES = 16 * 2**30
KEPT_ENDINGS = 10  # the first ones are never held out: one may be all that shows the goal


class Replay(Stateful):
    """`columns` has the leaves of the state, the action and the next state, and:

    - `rewards`, `terminated`, `truncated` and `episode_start`;
    - `known`: false where a dataset did not give the next state;
    - `previous`: the row of the episode's step before, or -1;
    - `held_out`.
    """

    def __init__(self, env: Spaces, capacity: int, train_ratio: float, seed: int) -> None:
        self.states = states = state_leaves(env)
        leaves = states | Leaves("action", env.action) | {NEXT + k: x for k, x in states.items()}
        kinds: dict[str, np.dtype] = {
            name: np.dtype((leaf.dtype, leaf.shape)) for name, leaf in leaves.items()
        }
        flags = "terminated", "truncated", "episode_start", "known", "held_out"
        kinds |= dict.fromkeys(flags, np.dtype(bool))
        kinds |= {"rewards": np.dtype(np.float32), "previous": np.dtype(np.int64)}
        if capacity * sum(kind.itemsize for kind in kinds.values()) > MAX_BYTES:
            raise UserError(
                f"a replay of {capacity:,} steps would take over {MAX_BYTES // 2**30} GiB.\n"
                "Lower total_steps, or use a smaller dataset."
            )
        self.columns = {name: np.zeros(capacity, kind) for name, kind in kinds.items()}
        for name, legal in nearest_zero(leaves, 1).items():  # programs are tried out on row 0
            self.columns[name][:1] = legal
        self.size, self._endings = 0, 0
        self._train_ratio, self._rng = train_ratio, np.random.default_rng(seed)

    def add(self, rows: Mapping[str, np.ndarray]) -> np.ndarray:
        """Takes every column but `held_out`. Returns where the rows went."""
        terminated = rows["terminated"]
        where = np.arange(self.size, self.size + len(terminated))
        kept = terminated & (self._endings + terminated.cumsum() <= KEPT_ENDINGS)
        held_out = (self._rng.random(len(where)) >= self._train_ratio) & ~kept & (where > 0)
        for name, values in {**rows, "held_out": held_out}.items():
            self.columns[name][self.size : self.size + len(where)] = values
        self.size, self._endings = self.size + len(where), self._endings + int(terminated.sum())
        return where

    def rows(self, which: np.ndarray | slice) -> Arrays:
        return {name: column[: self.size][which] for name, column in self.columns.items()}

    def where(self, flag: str, value: bool = True) -> np.ndarray:
        return np.flatnonzero(self.columns[flag][: self.size] == value)

    def state(self) -> dict[str, Any]:
        return {"columns": self.rows(slice(None)), "rng": self._rng.bit_generator.state}

    def load_state(self, state: dict[str, Any]) -> None:
        terminated = state["columns"]["terminated"]
        self.size, self._endings = len(terminated), int(terminated.sum())
        for name, saved in state["columns"].items():
            self.columns[name][: self.size] = saved
        self._rng.bit_generator.state = state["rng"]
