"""Demonstrations as they were saved, whatever the file format."""

from dataclasses import dataclass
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

    def __len__(self) -> int:
        return len(self.episode_start)

    def place(self, row: int) -> str:
        starts = np.flatnonzero(self.episode_start[: row + 1])
        return f"row {row} (episode {len(starts) - 1}, step {row - starts[-1]})"


def check_size(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"{name} would take {size / 2**30:.0f} GiB of memory; the limit is "
            f"{MAX_BYTES // 2**30}.\nUse a part of it."
        )
