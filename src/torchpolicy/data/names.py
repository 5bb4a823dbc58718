"""The names that people give to a dataset's arrays, and the choice of those to read."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from torchpolicy.data.dataset import check_size
from torchpolicy.data.settings import Reading
from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Arrays

DONES = "dones", "done", "next.done"  # which may mark time limits too
NAMES = {
    "observations": ("observations", "obs", "observation", "states"),
    "next_observations": ("next_observations", "next_obs", "next_observation", "next_states"),
    "actions": ("actions", "acts", "action"),
    "rewards": ("rewards", "rews", "reward", "next.reward"),
    "terminals": ("terminals", "terminations", "terminated", "terminal", *DONES),
    "timeouts": ("timeouts", "truncations", "truncated", "timeout", *DONES),  # beside terminals
    "episode_starts": ("episode_starts", "episode_start"),
    "episode": ("episode_index", "episode", "episode_id", "episode_ids"),
    "action_mask": ("action_mask", "action_masks"),
}


class Found(NamedTuple):
    arrays: dict[str, Arrays]  # by role, and then by path
    names: dict[str, str]  # what the file calls each role
    unclear_endings: bool  # whether its terminals may mark time limits too


def find(
    where: object, sizes: Mapping[str, int], read: Callable[[str], np.ndarray], reading: Reading
) -> Found:
    """`sizes` has the bytes of each of a file's arrays. Those with no role are not read."""
    keys = {key.replace("/", "."): key for key in sizes}

    def under(name: str) -> dict[str, str]:
        return {k.removeprefix(name): x for k, x in keys.items() if f"{k}.".startswith(f"{name}.")}

    names = {role: next(filter(under, aliases), "") for role, aliases in NAMES.items()}
    if names["terminals"] in DONES and names["timeouts"] in DONES:
        names["timeouts"] = ""
    for role in ("observations", "actions"):
        if not names[role]:
            raise UserError(
                f"{where} has no array named {' or '.join(NAMES[role][:2])}; it has "
                f"{listed(list(sizes)) or 'none'}.\nName the arrays observations, actions and "
                "terminals."
            )
    if not reading.outcomes:
        del names["next_observations"]
    chosen = {role: under(name) for role, name in names.items() if name}
    check_size(where, sum(sizes[key] for group in chosen.values() for key in group.values()))
    arrays = {
        role: {path: _numbers(key, read(key), role) for path, key in group.items()}
        for role, group in chosen.items()
    }
    return Found(arrays, names, names["terminals"] in DONES)


def _numbers(key: str, array: np.ndarray, role: str) -> np.ndarray:
    if role == "episode" or (role == "rewards" and not array.size):
        return array
    if array.dtype.kind not in "biuf" or array.ndim == 0 or 0 in array.shape[1:]:
        raise UserError(f"{key} must hold rows of numbers, not {array.dtype} of {array.shape}.")
    return array


def listed(names: list[str], most: int = 60) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:80] for name in names[:most]) + more


def natural(name: object) -> list[str | int]:
    """A sort key that puts demo_2 before demo_10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split("([0-9]{1,18})", str(name)))]
