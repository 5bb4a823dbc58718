"""From named arrays, in any of the layouts that people save, to one row for each step."""

import numpy as np
from gymnasium import spaces

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.names import Found
from torchpolicy.data.settings import Reading
from torchpolicy.errors import UserError
from torchpolicy.spaces.checks import first_non_finite
from torchpolicy.spaces.leaves import Arrays, Leaves

NEARER = 0.7
_FLAGS = "terminals", "timeouts", "episode_starts"
_ONE_NUMBER_A_STEP = "rewards", "episode", *_FLAGS


def dataset_of(
    where: object, found: Found, reading: Reading, is_flat: bool = False, is_episode: bool = False
) -> Dataset:
    """If it `is_flat`, a row is known to be one step. If it `is_episode`, no flag divides it."""
    arrays, names, finals = found.arrays, found.names, reading.outcomes
    following = arrays.get("next_observations", {})
    observations, actions = arrays["observations"], arrays["actions"]
    columns = {role: arrays[role][""] for role in _ONE_NUMBER_A_STEP if "" in arrays.get(role, {})}
    masks = {"": arrays["action_mask"][""]} if "" in arrays.get("action_mask", {}) else {}
    if "rewards" in columns and not columns["rewards"].size:
        del columns["rewards"]
    groups = {"observations": observations, "actions": actions, "next_observations": following}
    groups["action_mask"] = masks

    first_action, episode_length = next(iter(actions.values())), None
    is_flat |= is_episode
    if is_by_env := not is_flat and _has_steps_first(observations, first_action, columns):
        steps, first_action = len(first_action), first_action.swapaxes(0, 1)
        for group in (*groups.values(), columns):
            group |= {key: x.swapaxes(0, 1) for key, x in group.items() if x.ndim > 1}
        for group in (observations, masks):  # a row more would follow each env, not each episode
            group |= {key: x[:, :steps] for key, x in group.items()}
    space = reading.observation_space
    if is_by_env or (
        not is_flat and _has_an_episode_axis(observations, first_action, columns, space)
    ):
        episode_length = first_action.shape[1]
        if "rewards" in columns and columns["rewards"].size == len(first_action):
            del columns["rewards"]  # each episode's return
        if "episode" in columns and columns["episode"].size == len(first_action):
            del columns["episode"]
        for role in () if is_by_env else columns.keys() & {"terminals", "timeouts"}:
            _refuse_padding(names[role], columns[role])
        for role, group in groups.items():
            for key, array in group.items():
                group[key] = _join_episodes(names[role] + key, array, first_action)
        columns = {k: _join_episodes(names[k], x, first_action) for k, x in columns.items()}

    rows = len(next(iter(actions.values())))
    if rows == 0:
        raise UserError(f"{names['actions']} in {where} is empty: there is nothing to learn from.")
    for key, array in actions.items():
        if len(array) != rows:
            raise UserError(f"{names['actions']}{key} has {len(array)} rows, but others {rows}.")
    columns = {role: _column(names[role], array, rows, role) for role, array in columns.items()}
    if "episode" in columns and (order := by_episode(columns["episode"])) is not None:
        for group in (*groups.values(), columns):
            if any(len(array) != rows for array in group.values()):
                raise UserError(f"the episodes of {where} take turns, so each row needs an action.")
            group |= {key: array[order] for key, array in group.items()}
    starts = columns.get("episode_starts", np.zeros(rows, bool))
    marked = bool(starts[1:].any() or episode_length or "episode" in columns or is_episode)
    starts[:: episode_length or rows] = True
    if "episode" in columns:
        starts[1:] |= columns["episode"][1:] != columns["episode"][:-1]
    for role in () if is_episode else columns.keys() & {"terminals", "timeouts"}:
        # Where episodes are marked otherwise, a flag may stay at 1 through the last few steps.
        may_stay = "episode" in columns or reading.is_of_a_folder
        starts[1:] |= columns[role][:-1] & ~(columns[role][1:] & may_stay)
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
    if terminated is not None and found.unclear_endings:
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


def _has_steps_first(observations: Arrays, actions: np.ndarray, columns: Arrays) -> bool:
    """Whether the arrays are [steps, envs, ...], and not [episodes or envs, steps, ...]."""
    obs, shape = next(iter(observations.values())), actions.shape[:2]
    flags = {k: columns[k] for k in _FLAGS if k in columns and columns[k].shape[:2] == shape}
    if len(shape) < 2 or min(shape) < 2 or not flags or obs.shape[1:2] != shape[1:]:
        return False
    if len(obs) == len(actions) + 1:
        return True
    if (starts := flags.pop("episode_starts", None)) is not None and not flags:
        return bool(starts[0].all() and not starts[:, 0].all())
    ends = np.any([x.reshape(*shape, -1).any(2) for x in flags.values()], axis=0)
    if not (ends[:, 0].any() or (ends[:, :-1] > ends[:, 1:]).any()):
        return False  # each row is one episode, perhaps with padding
    # An observation is nearer to its own next one than to another env's.
    sample = obs[:64, :64].astype(np.float32)
    down, across = (np.abs(np.diff(sample, axis=axis)).mean() for axis in (0, 1))
    if min(down, across) < NEARER * max(down, across):
        return bool(down < across)
    return shape[0] > shape[1]


def by_episode(ids: np.ndarray) -> np.ndarray | None:
    """An order that brings each episode's rows together, if several envs took turns to log. Where
    ids merely start over, as in two logs end to end, they stay apart."""
    if np.count_nonzero(ids[1:] != ids[:-1]) < len(ids) / 2:
        return None
    _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return firsts[inverse].argsort(kind="stable")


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
    if role == "episode":
        return array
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
