"""Reads .npz files with D4RL's names, or the other names that people give the same arrays."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from gymnasium import spaces
from numpy.lib.npyio import NpzFile

from torchpolicy.data.dataset import Dataset, check_size
from torchpolicy.errors import UserError
from torchpolicy.spaces.checks import first_non_finite
from torchpolicy.spaces.leaves import Arrays, Leaves

_NAMES = {
    "observations": ("observations", "obs", "observation", "states"),
    "next_observations": ("next_observations", "next_obs", "next_observation", "next_states"),
    "actions": ("actions", "acts", "action"),
    "rewards": ("rewards", "rews", "reward"),
    "terminals": ("terminals", "terminations", "terminated", "terminal", "dones", "done"),
    "timeouts": ("timeouts", "truncations", "truncated"),
    "episode_starts": ("episode_starts",),
    "action_mask": ("action_mask", "action_masks"),
}
_ONE_NUMBER_A_STEP = ("rewards", "terminals", "timeouts", "episode_starts")


def read_npz(path: Path, observation_space: spaces.Space | None, finals: bool = False) -> Dataset:
    """With `finals`, it also looks for the observation that follows each episode."""
    found, names = _load(path, skipped=None if finals else "next_observations")
    following = found.get("next_observations", {})
    observations, actions = found["observations"], found["actions"]
    columns = {role: found[role][""] for role in _ONE_NUMBER_A_STEP if "" in found.get(role, {})}
    masks = {"": found["action_mask"][""]} if "" in found.get("action_mask", {}) else {}

    first_action, episode_length = next(iter(actions.values())), None
    if _has_an_episode_axis(observations, first_action, columns, observation_space):
        episode_length = first_action.shape[1]
        if "rewards" in columns and columns["rewards"].size == len(first_action):
            del columns["rewards"]  # each episode's return
        for role in columns.keys() & {"terminals", "timeouts"}:
            _refuse_padding(names[role], columns[role])
        groups = {"observations": observations, "actions": actions, "next_observations": following}
        for role, group in (groups | {"mask": masks}).items():
            for key, array in group.items():
                group[key] = _join_episodes(names.get(role, role) + key, array, first_action)
        columns = {k: _join_episodes(names[k], x, first_action) for k, x in columns.items()}

    rows = len(next(iter(actions.values())))
    if rows == 0:
        raise UserError(f"{names['actions']} in {path} is empty: there is nothing to learn from.")
    for key, array in actions.items():
        if len(array) != rows:
            raise UserError(f"{names['actions']}{key} has {len(array)} rows, but others {rows}.")
    columns = {role: _column(names[role], array, rows, role) for role, array in columns.items()}
    starts = columns.get("episode_starts", np.zeros(rows, bool))
    marked = bool(starts[1:].any() or episode_length)
    starts[:: episode_length or rows] = True
    for role in columns.keys() & {"terminals", "timeouts"}:
        starts[1:] |= columns[role][:-1]
        marked |= bool(columns[role].any())

    wanted = {key: (rows, *array.shape[1:]) for key, array in observations.items()}
    if following and {key: array.shape for key, array in following.items()} != wanted:
        raise UserError(
            f"{names['next_observations']} must be shaped like {names['observations']}, with one "
            f"row for each of {rows} actions."
        )
    last = _final_rows(observations, starts) if finals and not following else None
    for role, group in (("observations", observations), ("action_mask", masks)):
        for key, array in group.items():
            group[key] = _without_final_rows(names[role] + key, array, starts)
    if masks and (fault := first_non_finite(names["action_mask"], masks[""])):
        raise UserError(f"{fault.name} holds {fault.what} in row {fault.row}; it must be 0 or 1.")
    terminated, unclear = columns.get("terminals"), None
    if terminated is not None and names["terminals"].startswith("done"):
        unclear = None if "timeouts" in columns or not terminated.any() else names["terminals"]
        terminated = terminated & ~columns.get("timeouts", np.zeros(rows, bool))
    if terminated is None and "timeouts" in columns:
        terminated = np.zeros(rows, bool)
    return Dataset(
        observations,
        actions,
        starts,
        columns.get("rewards"),
        masks.get(""),
        marks_episodes=marked,
        terminated=terminated,
        final_observations=last,
        next_observations=following or None,
        unclear_endings=unclear,
        names=(names["observations"], names["actions"]),
    )


def _load(path: Path, skipped: str | None) -> tuple[dict[str, Arrays], dict[str, str]]:
    """The arrays of each role by path, and the file's name for each role. Others are not read."""
    try:
        with NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            keys = {key.replace("/", "."): key for key in file.files}
            stems = {key.partition(".")[0] for key in keys}
            names = {
                role: next(name for name in aliases if name in stems)
                for role, aliases in _NAMES.items()
                if stems & set(aliases) and role != skipped
            }
            for role in ("observations", "actions"):
                if role not in names:
                    raise UserError(
                        f"{path} has no array named {' or '.join(_NAMES[role][:2])}; it has "
                        f"{', '.join(file.files) or 'none'}.\nSave it with "
                        "np.savez(path, observations=..., actions=..., terminals=...)."
                    )
            used = {k: v for k, v in keys.items() if k.partition(".")[0] in names.values()}
            assert file.zip is not None
            sizes = {x.filename.removesuffix(".npy"): x.file_size for x in file.zip.infolist()}
            check_size(path, sum(sizes[key] for key in used.values()))
            return {
                role: {
                    key.removeprefix(name): _array(file, used[key])
                    for key in used
                    if key.partition(".")[0] == name
                }
                for role, name in names.items()
            }, names
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise UserError(
            f"{path} is not a whole .npz file: {error}.\nSave it with np.savez; for a Minari "
            "dataset, give its id or folder."
        ) from error


def _array(file: NpzFile, key: str) -> np.ndarray:
    try:
        array = np.asarray(file[key])
    except ValueError as error:
        if "pickle" not in str(error):
            raise UserError(f"{key} is damaged: {error}.") from error
        raise UserError(
            f"{key} is an array of pickled objects, which is never loaded.\nSave plain numbers: "
            f"np.concatenate the episodes, and save a dict's entries as '{key}.KEY'."
        ) from None
    if array.dtype.kind not in "biuf" or array.ndim == 0 or 0 in array.shape[1:]:
        raise UserError(f"{key} must hold rows of numbers, not {array.dtype} of {array.shape}.")
    return array


def _has_an_episode_axis(
    observations: Arrays, actions: np.ndarray, columns: Arrays, space: spaces.Space | None
) -> bool:
    """Whether the arrays are [episodes, steps, ...] rather than [steps, ...]."""
    key, obs = next(iter(observations.items()))
    if min(obs.ndim, actions.ndim) < 2 or actions.shape[1] < 2 or len(obs) != len(actions):
        return False
    if obs.shape[1] - actions.shape[1] not in (0, 1):
        return False
    if space is not None and key in (leaves := Leaves("", space)):
        return obs.size != len(obs) * int(np.prod(leaves[key].shape))
    if any(column.shape[:2] == actions.shape[:2] for column in columns.values()):
        return True
    # One reward a row settles nothing: it could be each episode's return.
    if columns.keys() - {"rewards"} or (obs.ndim == 2 and obs.dtype.kind == "f"):
        return False
    raise UserError(
        f"observations of shape {obs.shape} and actions of shape {actions.shape} could be "
        "[episodes, steps, ...] or [steps, ...].\nGive env.id, or add a terminals array."
    )


def _refuse_padding(name: str, ends: np.ndarray) -> None:
    padded = ends[:, -2:].reshape(len(ends), -1).all(axis=1) if ends.ndim > 1 else np.zeros(1)
    if padded.any():
        raise UserError(
            f"{name} stays 1 through the end of row {padded.argmax()}, so that episode is padded."
            "\nSave only the real steps: np.concatenate the episodes."
        )


def _join_episodes(name: str, array: np.ndarray, actions: np.ndarray) -> np.ndarray:
    episodes, steps = actions.shape[:2]
    if array.shape[:2] not in ((episodes, steps), (episodes, steps + 1)):
        raise UserError(f"{name} has shape {array.shape}, but must start with {episodes, steps}.")
    return array.reshape(-1, *array.shape[2:])


def _column(name: str, array: np.ndarray, rows: int, role: str) -> np.ndarray:
    if array.shape not in ((rows,), (rows, 1)):
        raise UserError(
            f"{name} has shape {array.shape}, but needs one entry for each of {rows} actions."
        )
    array = array.reshape(rows)
    good = np.isfinite(array) if role == "rewards" else (array == 0) | (array == 1)
    if not good.all():
        wanted = "finite" if role == "rewards" else "0 or 1"
        raise UserError(
            f"{name} holds {array[good.argmin()]} in row {good.argmin()}; it must be {wanted}."
        )
    return array.astype(np.float32 if role == "rewards" else bool)


def _final_rows(observations: Arrays, starts: np.ndarray) -> Arrays | None:
    ends = np.flatnonzero(np.roll(starts, -1))
    if any(len(array) != len(starts) + len(ends) for array in observations.values()):
        return None
    return {key: array[ends + np.arange(len(ends)) + 1] for key, array in observations.items()}


def _without_final_rows(name: str, array: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Drops the observation that follows each episode's last action, or the file's last one."""
    rows, firsts = len(starts), np.flatnonzero(starts).tolist()
    if len(array) == rows + len(firsts):
        for episode, (first, end) in enumerate(zip(firsts, [*firsts[1:], rows], strict=True)):
            array[first:end] = array[first + episode : end + episode]  # in place, to save memory
    elif len(array) not in (rows, rows + 1):
        raise UserError(
            f"{name} has {len(array)} rows for {rows} actions in {len(firsts)} episodes.\nIt needs "
            "one for each action, or one more for each episode; check terminals and timeouts."
        )
    return array[:rows]
