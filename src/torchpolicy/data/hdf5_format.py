"""Reads HDF5 files: flat arrays as D4RL has them, or a group for each episode as robomimic has."""

from pathlib import Path
from typing import Any

import numpy as np

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.joining import joined
from torchpolicy.data.layouts import dataset_of
from torchpolicy.data.names import NAMES, find, listed, natural
from torchpolicy.data.settings import Reading
from torchpolicy.errors import UserError, missing_extra
from torchpolicy.spaces.leaves import Arrays, Leaves

_OBSERVED = *NAMES["observations"], *NAMES["next_observations"]


def read_hdf5(path: Path, reading: Reading) -> Dataset:
    try:
        import h5py
    except ImportError:
        raise missing_extra("an HDF5 file", "data") from None
    if others := sorted(reading.columns.given().keys() - {"observations"}):
        raise UserError(f"data.columns.{others[0]} has no effect on an HDF5 file. Remove it.")
    try:
        with h5py.File(path, "r", locking=False) as file:
            stored: dict[str, Any] = {}
            # This follows no link, and so opens no other file.
            file.visititems(lambda name, item: stored.update({name: item}))
            stored = {name: x for name, x in stored.items() if isinstance(x, h5py.Dataset)}
            return _dataset(path, stored, reading)
    except (OSError, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is not a whole HDF5 file: {error}.\nCopy it again.") from error


def _dataset(path: Path, stored: dict[str, Any], reading: Reading) -> Dataset:
    groups: dict[str, dict[str, Any]] = {}
    for name, array in stored.items():
        group, _, key = name.removeprefix("data/").partition("/")
        groups.setdefault(group, {})[key] = array
    episodes = {k: x for k, x in groups.items() if any(map(_is_action, x)) and k != "infos"}
    if not episodes or any(map(_is_action, groups)):
        flat = {name.removeprefix("data/"): array for name, array in stored.items()}
        return _part(path, flat, reading, is_episode=False)
    parts = (
        (name, _part(f"{name} in {path}", episodes[name], reading, is_episode=True))
        for name in sorted(episodes, key=natural)
        if any(x.size for key, x in episodes[name].items() if _is_action(key))
    )
    dataset = joined(path, parts)
    dataset.marks_episodes = True
    dataset.infer_terminations()
    return dataset


def _is_action(key: str) -> bool:
    return key.partition("/")[0] in NAMES["actions"]


def _part(where: object, stored: dict[str, Any], reading: Reading, is_episode: bool) -> Dataset:
    def read(key: str) -> np.ndarray:
        if stored[key].is_virtual or stored[key].external:
            raise UserError(f"{key} of {where} is kept in another file.\nSave it in this one.")
        return np.asarray(stored[key][()])

    chosen = reading.columns.given().get("observations")
    wanted = {name for names in (chosen or {}).values() for name in names}
    entries = {key: key.partition("/")[2] for key in stored if key.partition("/")[0] in _OBSERVED}
    if missing := sorted(wanted - {*entries.values()}):
        has = listed(sorted({*entries.values()} - {""})) or "one array"
        raise UserError(
            f"{where} has no observation named {missing[0]}; it has {has}.\n"
            "Correct data.columns.observations, or remove it."
        )
    sizes = {k: x.nbytes for k, x in stored.items() if k not in entries or not wanted}
    sizes |= {key: stored[key].nbytes for key, entry in entries.items() if entry in wanted}
    found, space = find(where, sizes, read, reading), reading.observation_space
    for role in found.arrays.keys() & {"observations", "next_observations"}:
        arrays = found.arrays[role]
        if chosen:
            found.arrays[role] = {key: _side_by_side(arrays, x) for key, x in chosen.items()}
        elif len(arrays) == 1 and (space is None or "" in Leaves("", space)):
            found.arrays[role] = {"": next(iter(arrays.values()))}
    return dataset_of(where, found, reading, is_episode=is_episode)


def _side_by_side(arrays: Arrays, names: list[str]) -> np.ndarray:
    parts = [arrays["." + name.replace("/", ".")] for name in names]
    if len({len(part) for part in parts}) > 1:
        raise UserError(f"the observations {', '.join(names)} differ in their number of rows.")
    return np.hstack([x.reshape(len(x), -1) for x in parts]) if parts[1:] else parts[0]
