"""Fits a dataset to spaces, or finds spaces for it. A fault is named by its array and row."""

import logging

import numpy as np
from gymnasium import spaces

from torchpolicy.data.dataset import Dataset
from torchpolicy.errors import UserError
from torchpolicy.spaces.checks import first_non_finite
from torchpolicy.spaces.leaves import Arrays, Leaf, Leaves, Spaces, categories

log = logging.getLogger(__name__)
# How far past a bound an action may be, in halves of its range: as a rule, and at all.
FAR, WILD = 1, 20
CHUNK_BYTES = 2**20  # checks go through an array in pieces, so that they take no memory


def check_shapes(dataset: Dataset, env: Spaces, owner: str) -> None:
    """`owner` is whose spaces they are, for the message."""
    for name, arrays, space in _groups(dataset, env):
        leaves = Leaves("", space)
        hint = "Check env.id, or leave it out to use the environment that the dataset names."
        for key, leaf in leaves.items():
            if key not in arrays:
                has = ", ".join(name + each for each in arrays)
                raise UserError(f"{owner} needs {name}{key}, but the dataset has {has}.\n{hint}")
            shape = arrays[key].shape[1:]
            if [n for n in shape if n != 1] != [n for n in leaf.shape if n != 1]:
                raise UserError(
                    f"the dataset's {name}{key} have shape {shape}, but {owner} has "
                    f"{leaf.shape}.\n{hint}"
                )


def conform(dataset: Dataset, env: Spaces) -> None:
    """Leaves the dataset with exactly the spaces' arrays, in their shapes and all legal."""
    steps, groups = np.arange(len(dataset)), _groups(dataset, env)
    if dataset.next_observations is not None:
        groups.append((f"the next {dataset.names[0]}", dataset.next_observations, env.observation))
    if dataset.final_observations is not None:
        groups.append(
            (f"the final {dataset.names[0]}", dataset.final_observations, env.observation)
        )
    for name, arrays, space in groups:
        if arrays is dataset.final_observations:
            steps = np.flatnonzero(np.roll(dataset.episode_start, -1))
        leaves = Leaves("", space)
        for key in arrays.keys() - leaves.keys():
            del arrays[key]
        for key, leaf in leaves.items():
            array = arrays[key].reshape(len(steps), *leaf.shape)
            step = max(1, CHUNK_BYTES // max(array[0].nbytes, 1))
            for first in range(0, len(array), step):
                chunk = array[first : first + step]
                if (wrong := _illegal(chunk, leaf, arrays is dataset.actions)).any():
                    where = tuple(np.argwhere(wrong)[0])
                    value = "NaN" if np.isnan(chunk[where]) else chunk[where]
                    place = dataset.place(steps.item(first + where[0]))
                    entry = dataset.entry(name + key, wrong[where[0]].argmax())
                    raise UserError(
                        f"{entry} holds {value} in {place}, which is not in {leaf.space}.\n"
                        "Correct or drop that row, and check the units and env.id."
                    )
            # Floats are never widened: the network does that, one minibatch at a time.
            narrower = array.dtype.kind == leaf.dtype.kind == "f" and array.itemsize <= 4
            dtype = np.float32 if narrower else leaf.dtype
            if leaf.is_box and arrays is dataset.actions:
                array = _clipped(dataset, name + key, array, leaf)
            arrays[key] = np.ascontiguousarray(array, dtype)


def _clipped(dataset: Dataset, name: str, actions: np.ndarray, leaf: Leaf) -> np.ndarray:
    """As the env would clip them, since many logs hold a controller's raw output."""
    low, high = leaf.space.low, leaf.space.high
    # A bound that went through a narrower float may have moved a little.
    slack = 1e-3 * np.nan_to_num(np.maximum(abs(low), abs(high)), posinf=1).clip(max=1)
    outside = (actions < low - slack) | (actions > high + slack)
    if not outside.any():
        return actions
    if (far := _is_beyond(actions, leaf, FAR).mean(0)).max() > 0.5:
        values = actions.reshape(len(actions), -1)[:, far.argmax()]
        raise UserError(
            f"{dataset.entry(name, far.argmax())} runs from {values.min():.4g} to "
            f"{values.max():.4g}, mostly far outside {leaf.space}, so its units differ.\n"
            "Save the actions in the env's units, and check env.id."
        )
    count = outside.reshape(len(actions), -1).any(1).sum()
    log.warning("Clipped %s of %s %s to %s.", f"{count:,}", f"{len(actions):,}", name, leaf.space)
    clipped: np.ndarray = actions.clip(low, high)
    return clipped.astype(actions.dtype) if actions.dtype.kind == "f" else clipped


def _is_beyond(actions: np.ndarray, leaf: Leaf, halves: float) -> np.ndarray:
    low, high = leaf.space.low.astype(float), leaf.space.high.astype(float)
    half = np.where((low < high) & (high - low < 1e18), (high - low) / 2, 1)
    beyond: np.ndarray = (actions < low - halves * half) | (actions > high + halves * half)
    return beyond


def _illegal(chunk: np.ndarray, leaf: Leaf, is_action: bool) -> np.ndarray:
    wrong: np.ndarray = ~np.isfinite(chunk)
    if leaf.dtype.kind != "f" and chunk.dtype.kind == "f":
        wrong |= chunk != chunk.round()
    if not leaf.is_box:
        counts, low = (array.reshape(leaf.shape) for array in categories(leaf.space))
        return wrong | (chunk < low) | (chunk >= low + counts)
    if is_action:
        return wrong | _is_beyond(chunk, leaf, WILD)
    # Envs often step outside their observation bounds, so only the type's own range is checked.
    limits = (
        np.finfo(leaf.dtype)
        if leaf.dtype.kind == "f"
        else np.iinfo(np.result_type(leaf.dtype, np.uint8))
    )
    return wrong | (chunk < np.float64(limits.min)) | (chunk > np.float64(limits.max))


def infer_spaces(dataset: Dataset, actions: str) -> Spaces:
    """For a file that names no spaces, with no env at hand."""
    for name, arrays in zip(dataset.names, (dataset.observations, dataset.actions), strict=True):
        for key, array in arrays.items():
            if array.dtype.kind == "f" and (fault := first_non_finite(name + key, array)):
                raise UserError(
                    f"{fault.name} holds {fault.what} in {dataset.place(fault.row)}.\n"
                    "Correct or drop that row."
                )
    seen = dict(dataset.observations)
    for later in (dataset.next_observations, dataset.final_observations):
        for key, array in (later or {}).items():
            if seen[key].ndim == 1 and seen[key].dtype.kind == array.dtype.kind != "f":
                seen[key] = np.append(seen[key], array)  # a last state may be the highest
    return Spaces(
        _nest({key: _observation_space(x) for key, x in seen.items()}),
        _nest({key: _action_space(x, actions) for key, x in dataset.actions.items()}),
    )


def _observation_space(array: np.ndarray) -> spaces.Space:
    if array.ndim == 1 and array.dtype.kind in "iu":
        return _choices(array)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape[1:] or (1,))


def _action_space(array: np.ndarray, kind: str) -> spaces.Space:
    is_single = array.size == len(array)
    if kind == "auto":
        whole = array.dtype.kind != "f" or (is_single and bool((array == array.round()).all()))
        kind = "discrete" if whole else "continuous"
    if kind == "discrete":
        return _choices(array.reshape(-1) if is_single else array)
    rows = array.reshape(-1, 1) if array.ndim == 1 else array
    low, high = rows.min(axis=0).astype(np.float32), rows.max(axis=0).astype(np.float32)
    if low.min() >= -1 and high.max() <= 1:  # the usual bounds, which an env will then match
        return spaces.Box(-1, 1, low.shape)
    return spaces.Box(low, high)


def _choices(array: np.ndarray) -> spaces.Space:
    start = np.minimum(array.min(axis=0).astype(np.int64), 0)
    count = array.max(axis=0).astype(np.int64) - start + 1
    if array.ndim == 1:
        return spaces.Discrete(int(count), start=int(start))
    return spaces.MultiDiscrete(count, start=start)


def _nest(leaves: dict[str, spaces.Space]) -> spaces.Space:
    if "" in leaves:
        return leaves[""]
    children: dict[str, dict[str, spaces.Space]] = {}
    for path, leaf in leaves.items():
        key, dot, rest = path[1:].partition(".")
        children.setdefault(key, {})[dot + rest] = leaf
    return spaces.Dict({key: _nest(child) for key, child in children.items()})


def _groups(dataset: Dataset, env: Spaces) -> list[tuple[str, Arrays, spaces.Space]]:
    observations, actions = dataset.names
    return [
        (observations, dataset.observations, env.observation),
        (actions, dataset.actions, env.action),
    ]
