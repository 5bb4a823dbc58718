"""A replay of the latest steps, which stores each observation once and gives n-step returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torchpolicy.errors import UserError
from torchpolicy.processes.machine import memory_bytes
from torchpolicy.runs.checkpoints import Apart
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays

MOST_STACKED_FRAMES = 16
SHARE_OF_MEMORY = 0.9  # that a replay may fill


class Places(NamedTuple):
    """Of some rows: how many rows their env had written before each, and that env."""

    positions: np.ndarray
    lanes: np.ndarray


class Ring(Stateful):
    """Each env writes to a lane of its own, so a step's next observation is in the next row.

    A row is a step if an action was taken in it. The others hold an episode's last observation,
    or the newest one, and so end any n-step return. An observation that is a stack of frames keeps
    only its newest frame, and an episode's first has the older ones in rows before it.
    """

    MOST_ROWS_BETWEEN_EPISODES = MOST_STACKED_FRAMES

    def __init__(
        self, name: str, frame: Arrays, actions: Arrays, capacity: int, steps: int
    ) -> None:
        """`frame` and `actions` are one step of every env. It will be given up to `steps` more."""
        self._name, self._steps = name, min(steps, capacity)
        self.lanes = len(next(iter(frame.values())))
        self._frame = {name: np.dtype((x.dtype, x.shape[1:])) for name, x in frame.items()}
        # Any image with a short first axis counts as a stack, until a step shows that it is not.
        self._depths = {
            name: kind.shape[0]
            for name, kind in self._frame.items()
            if kind.ndim >= 3 and 1 < kind.shape[0] <= MOST_STACKED_FRAMES
        }
        self._actions = list(actions)
        self._length = -(-min(capacity, (steps + self.lanes) * (self._lead + 2)) // self.lanes) + 1
        kinds: dict[str, np.dtype] = {
            k: np.dtype((x.dtype, x.shape[1:])) for k, x in actions.items()
        }
        kinds |= {"rewards": np.dtype(np.float32), "episode": np.dtype(np.int64)}
        self._kinds = kinds | dict.fromkeys(("terminated", "is_step"), np.dtype(bool))
        self._columns = self._allocate()
        self._heads = np.full(self.lanes, -1)  # the position of each lane's newest observation
        self._floors = np.zeros(self.lanes, np.int64)  # below these, a shorter ring lost its rows
        self._episodes = np.zeros(self.lanes, np.int64)  # how many each lane has begun
        self._ends = np.zeros(self._length * self.lanes, np.int64)  # by episode: its last position

    @property
    def _lead(self) -> int:
        """The rows before an episode's first, for its older frames."""
        return max(self._depths.values(), default=1) - 1

    def _allocate(self) -> Arrays:
        kinds = self._kinds | self._frame
        kinds |= {k: np.dtype((kinds[k].base, kinds[k].shape[1:])) for k in self._depths}
        size = self._steps * sum(kind.itemsize for kind in kinds.values())
        memory = memory_bytes()
        try:
            if size > SHARE_OF_MEMORY * memory:
                raise MemoryError
            # The system gives these their memory only as they are filled.
            return {k: np.zeros(self._length * self.lanes, kind) for k, kind in kinds.items()}
        except MemoryError:
            fitting = int(self._steps * memory / 2 / max(size, memory))
            raise UserError(
                f"a {self._name} of {self._steps:,} steps would take {size / 2**30:,.1f} GiB, but "
                f"this run may use {memory / 2**30:,.1f}.\nSet replay.capacity={fitting} or less."
            ) from None

    def _rows(self, positions: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        rows: np.ndarray = positions % self._length
        return rows if self.lanes == 1 else rows * self.lanes + lanes

    def __len__(self) -> int:
        """In rows."""
        return int(np.minimum(self._heads + 1, self._length).sum())

    def add(self, steps: Mapping[str, np.ndarray]) -> None:
        """Takes columns of [T, envs, ...]. A step that does not follow on is an `episode_start`."""
        most = max((self._length - 1) // (self._lead + 2), 1)  # that cannot go round the ring
        for first in range(0, count := len(steps["rewards"]), most):
            self._add(
                steps if count <= most else {k: x[first : first + most] for k, x in steps.items()}
            )

    def _add(self, steps: Mapping[str, np.ndarray]) -> None:
        for name in self._depths:
            if not np.array_equal(steps[name][:, :, 1:], steps[NEXT + name][:, :, :-1]):
                self._unstack(name)
                return self._add(steps)
        starts, lanes, lead = steps["episode_start"], np.arange(self.lanes), self._lead
        if self._heads[0] < 0:
            starts = starts | (np.arange(len(starts)) == 0)[:, None]
        begun = starts.cumsum(0)
        positions = begun * (lead + 1) + self._heads + np.arange(len(starts))[:, None]
        rows, following = self._rows(positions, lanes), self._rows(positions + 1, lanes)
        columns = self._columns
        for name in self._frame:
            newest = (slice(None), slice(None), -1) if name in self._depths else ...
            columns[name][following] = steps[NEXT + name][newest]
            columns[name][rows] = steps[name][newest]
        columns["is_step"][following] = False
        for back in range(1, lead + 1):
            older = self._rows(positions - back, lanes)[starts]
            columns["is_step"][older] = False
            for name, depth in self._depths.items():
                if back < depth:
                    columns[name][older] = steps[name][:, :, -1 - back][starts]
        columns["is_step"][rows] = True
        for name in (*self._actions, "rewards", "terminated"):
            columns[name][rows] = steps[name]
        columns["episode"][rows] = episodes = self._episodes + begun
        self._ends[self._rows(episodes, lanes)] = positions + 1  # the last of each one stays
        self._heads, self._episodes = positions[-1] + 1, episodes[-1]
        return None

    def _unstack(self, name: str) -> None:
        held = self._held(self._length)
        whole = self.read(name, held)
        del self._depths[name]
        self._columns[name] = self._allocate()[name]
        self._columns[name][self._rows(*held)] = whole

    def _held(self, length: int) -> Places:
        """The newest rows of each lane, up to `length`."""
        positions = np.arange(-min(self._heads.max() + 1, length), 0)[:, None] + self._heads + 1
        lanes = np.broadcast_to(np.arange(self.lanes), positions.shape)
        return Places(positions[positions >= 0], lanes[positions >= 0])

    def draw(self, rng: np.random.Generator, count: int, recency: float = 1.0) -> Places:
        """Steps from all lanes alike. The chance of one grows with its position, as the power
        `recency` - 1."""
        oldest = np.maximum(self._heads + 1 - self._length + self._lead, self._floors)
        found: list[Places] = []
        while count:  # with some to spare, since not every row is a step
            tries = count + count // 4 + 8
            lanes = rng.integers(self.lanes, size=tries) if self.lanes > 1 else np.zeros(tries, int)
            shares = rng.random(tries) if recency == 1 else rng.power(recency, tries)
            positions = oldest[lanes] + ((self._heads - oldest)[lanes] * shares).astype(int)
            kept = self._columns["is_step"].take(self._rows(positions, lanes)).nonzero()[0][:count]
            found.append(Places(positions[kept], lanes[kept]))
            count -= len(kept)
        return Places(*map(np.concatenate, zip(*found, strict=True))) if found[1:] else found[0]

    def read(self, name: str, places: Places) -> np.ndarray:
        positions, lanes = places
        if name in self._depths:
            positions = positions[:, None] + np.arange(1 - self._depths[name], 1)
            lanes = lanes[:, None]
        return self._columns[name].take(self._rows(positions, lanes), axis=0)

    def later_in_episode(self, rng: np.random.Generator, places: Places) -> Places:
        """For each step, any of the observations that followed it in its episode."""
        positions, lanes = places
        ends = self._ends[self._rows(self.read("episode", places), lanes)]
        return Places(rng.integers(positions, ends) + 1, lanes)

    def gather(self, places: Places, n_step: int, gamma: float) -> Arrays:
        """`rewards` is the discounted sum over `n_steps` steps, after which come `next_obs` and
        `terminated`. They are fewer than `n_step` where the episode, as far as it is known, ends.
        """
        positions, lanes = places
        columns, rows = self._columns, self._rows(positions, lanes)
        rewards, last = columns["rewards"].take(rows), rows
        taken, goes_on = np.ones(len(rows), int), np.ones(len(rows), bool)
        for ahead in range(1, n_step):
            later = self._rows(positions + ahead, lanes)
            goes_on &= columns["is_step"].take(later)
            rewards += columns["rewards"].take(later) * goes_on * np.float32(gamma**ahead)
            taken += goes_on
        following = Places(positions + taken, lanes)
        if n_step > 1:
            last = self._rows(following.positions - 1, lanes)
        batch = {
            "rewards": rewards,
            "n_steps": taken,
            "terminated": columns["terminated"].take(last),
        }
        for name in self._actions:
            batch[name] = columns[name].take(rows, axis=0)
        for name in self._frame:
            batch[name], batch[NEXT + name] = self.read(name, places), self.read(name, following)
        return batch

    def state(self) -> Apart:
        filled = min(self._heads.max() + 1, self._length) * self.lanes
        tree = {
            "columns": {name: column[:filled] for name, column in self._columns.items()},
            "ends": self._ends[: filled + self.lanes],
            "stacks": list(self._depths),
            "counts": [self._length, self._heads, self._floors, self._episodes],
        }
        return Apart(self._name, tree)

    def load_state(self, state: dict[str, Any] | None) -> str | None:
        if state is None:
            return f"the {self._name}'s file is missing, so it starts empty"
        self._depths = {name: self._depths[name] for name in state["stacks"]}
        length, self._heads, self._floors, self._episodes = state["counts"]
        saved = state.pop("columns")
        if length == self._length and len(saved["rewards"]) == length * self.lanes:
            self._columns, self._ends = saved, state["ends"]  # with no second copy in memory
            return None
        # Positions stay as they are, so that a ring of another length draws the same steps.
        if length < self._length:
            self._floors = np.maximum(self._heads + 1 - length + self._lead, self._floors)
        held = self._held(min(length, self._length))
        sources, rows = held.positions % length * self.lanes + held.lanes, self._rows(*held)
        is_step = saved["is_step"][sources]
        episodes, lanes = saved["episode"][sources][is_step], held.lanes[is_step]
        self._ends[self._rows(episodes, lanes)] = state["ends"][
            episodes % length * self.lanes + lanes
        ]
        self._columns = self._allocate()
        for name in self._columns:
            column = saved.pop(name)
            for first in range(0, len(rows), 4096):
                part = slice(first, first + 4096)
                self._columns[name][rows[part]] = column[sources[part]]
        return None
