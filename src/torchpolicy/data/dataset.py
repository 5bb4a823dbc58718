"""Demonstrations as they were saved, whatever the file format."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Arrays, Spaces

MAX_BYTES = 64 * 2**30  # a dataset is held in memory


@dataclass
class Dataset:
    """One row for each step, with the episodes end to end. Observations are those acted on.

    Arrays of nested spaces are keyed by their path, as in `.arm.0`; a lone array's key is empty.
    """

    observations: Arrays
    actions: Arrays
    episode_start: np.ndarray
    rewards: np.ndarray | None = None
    masks: np.ndarray | None = None
    marks_episodes: bool = True
    terminated: np.ndarray | None = None
    final_observations: Arrays | None = None  # one for each episode, after its last action
    next_observations: Arrays | None = None  # or one for each step
    unclear_endings: str | None = None  # the name of flags that may include time limits
    spaces: Spaces | None = None  # if the dataset names them
    env: dict[str, Any] | None = None  # likewise, as values of the `env` config
    all_wrappers: list[dict[str, Any]] | None = None  # of an EnvSpec: the registered ones too
    folder: Path | None = None  # of a dataset that names an env
    names: tuple[str, str] = ("observations", "actions")  # what the file calls them
    entries: dict[str, list[str]] = field(default_factory=dict)  # a table's columns, by array
    locate: Callable[[int], str] | None = None  # where a row came from, if not from one array
    kept_entries: list[str] | None = None  # of its env's Dict observation, if some are left out

    def __len__(self) -> int:
        return len(self.episode_start)

    def place(self, row: int) -> str:
        if self.locate is not None:
            return self.locate(row)
        starts = np.flatnonzero(self.episode_start[: row + 1])
        return f"row {row} (episode {len(starts) - 1}, step {row - starts[-1]})"

    def entry(self, array: str, index: Any) -> str:
        """What the file calls the number at that index of a row."""
        return f"the column {self.entries[array][index]}" if array in self.entries else array

    def infer_terminations(self) -> None:
        """For formats whose endings include time limits. A length that is the longest, and that
        several episodes have, is taken for the limit."""
        if self.unclear_endings and self.terminated is not None:
            lengths = np.diff(np.flatnonzero(self.episode_start), append=len(self))
            if (is_longest := lengths == lengths.max()).sum() > 1:
                self.terminated = self.terminated & ~is_longest.repeat(lengths)
        self.unclear_endings = None


class Growing:
    """Arrays whose rows arrive in pieces. They grow in place, so no second copy is held."""

    def __init__(self, name: object) -> None:
        self._name = name
        self._bytes: dict[str, bytearray] = {}
        self._empty: Arrays = {}

    def add(self, pieces: Arrays) -> None:
        check_size(self._name, sum(map(len, self._bytes.values())))
        for key, piece in pieces.items():
            empty = self._empty.setdefault(key, np.empty((0, *piece.shape[1:]), piece.dtype))
            if (dtype := np.result_type(empty, piece)) != empty.dtype:
                earlier = np.frombuffer(self._bytes.get(key, b""), empty.dtype)
                self._bytes[key] = bytearray(earlier.astype(dtype).data)
                self._empty[key] = empty.astype(dtype)
            self._bytes.setdefault(key, bytearray()).extend(piece.astype(dtype).tobytes())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: empty.shape[1:] for key, empty in self._empty.items()}

    def arrays(self) -> Arrays:
        return {
            key: np.frombuffer(self._bytes[key], empty.dtype).reshape(-1, *empty.shape[1:])
            for key, empty in self._empty.items()
        }


def checksum(*arrays: np.ndarray) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def check_unchanged(saved: int, present: int) -> None:
    if saved != present:
        raise UserError(
            "the dataset has changed since this run was saved.\n"
            "Restore it, or start a new run from this one with init_from."
        )


def check_size(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"{name} would take {size / 2**30:.0f} GiB of memory; the limit is "
            f"{MAX_BYTES // 2**30}.\nUse a part of it."
        )
