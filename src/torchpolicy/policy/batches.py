"""What callers pass to a policy, checked and turned into the network's named arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from torchpolicy.errors import UserError
from torchpolicy.policy.network import Network
from torchpolicy.spaces.checks import (
    Checker,
    Fault,
    UnreadableError,
    cast,
    first_non_finite,
    numbers,
)
from torchpolicy.spaces.leaves import Arrays, Leaves, nearest_zero
from torchpolicy.spaces.masks import MASK

Shape = tuple[int, ...]
_INPUTS = ("obs", "state", "episode_start", "action_mask", "prev_actions", "prev_rewards")


class BatchReader:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._obs_checker, self._action_checker = Checker(network.obs), Checker(network.actions)
        self._public = None  # the observation's leaves without the critic's own
        if network.critic_inputs:
            self._public = Leaves("obs", network.obs.space)
            for name in network.critic_inputs:
                del self._public[name]
        previous = network.previous_action
        self._previous_checker = Checker(previous.leaves) if previous else None

    def as_batch(self, obs: Any) -> Any:
        """One observation, as a batch of one."""
        leaves, arrays = self._network.obs, {}
        for name, leaf in leaves.items():
            try:
                array = to_numpy(name, leaf.pick(obs))
            except (KeyError, IndexError, TypeError):
                if name not in self._network.critic_inputs:
                    raise UserError(f"obs lacks {name}; it must be in {leaves.space}.") from None
                array = nearest_zero({name: leaf}, 1)[name][0]
            if array.shape != leaf.shape and not array.size == 1 == np.prod(leaf.shape):
                raise UserError(
                    f"{name} has shape {array.shape}, but one observation has {leaf.shape}.\n"
                    "For a batch, use compute_actions."
                )
            arrays[name] = array.reshape(1, *leaf.shape)
        return leaves.nest(arrays)

    def for_acting(self, given: Mapping[str, Any]) -> Arrays:
        leaves = self._network.obs
        if self._public is not None and not _has(given["obs"], leaves, self._network.critic_inputs):
            leaves = self._public
        arrays, leading = self._inputs(given, leaves, axes=1)
        self._check_inputs(arrays)
        return arrays | self._state(given.get("state"), leading[0])

    def for_learning(self, batch: Mapping[str, Any], needs: Collection[str] = ()) -> Arrays:
        """Sequences are laid end to end, and `rows` and `keep` say how (see `Objective`)."""
        network = self._network
        if names := sorted({"obs", "actions"} - set(batch)):
            raise UserError(f"the batch needs '{names[0]}', but has {', '.join(batch)}.")
        arrays, leading = self._inputs(batch, network.obs, axes=2 if network.state_inputs else 1)
        # As wide as can be: an unclipped action may lie outside the range of its space's dtype.
        arrays |= read_leaves(
            "actions", network.actions, batch["actions"], leading, np.float64, batch.get("valid")
        )
        if "episode_start" in needs and "episode_start" in batch:
            starts = batch["episode_start"]
            arrays["episode_start"] = _column("episode_start", starts, leading, np.bool_)
        if "next_obs" in batch:
            following = Leaves("next_obs", network.obs.space)
            arrays |= read_leaves(
                "next_obs", following, batch["next_obs"], leading, valid=batch.get("valid")
            )
        for name in set(batch) - {*_INPUTS, "actions", "valid", "next_obs"}:
            column = to_numpy(name, batch[name])
            is_rewards = name == "rewards" and name in needs
            if is_rewards or name in ("advantages", "returns", "logp", "n_steps"):
                column = _column(name, column, leading, np.float32)
            elif name in ("terminated", "truncated") and name in needs:
                column = _column(name, column, leading, np.bool_)
            elif column.shape[: len(leading)] != leading:
                raise UserError(f"{name} has shape {column.shape}, but must start with {leading}.")
            arrays[name] = column.astype(np.float32) if column.dtype.kind == "f" else column
        arrays = {k: x.reshape(-1, *x.shape[len(leading) :]) for k, x in sorted(arrays.items())}

        layout = {}
        if batch.get("valid") is not None:
            valid = _column("valid", batch["valid"], leading, np.bool_)
            if not valid.any() or (valid.ndim == 2 and (valid[:, 1:] > valid[:, :-1]).any()):
                raise UserError("`valid` needs a true entry, and padding must end a sequence.")
            layout["keep"] = keep = np.flatnonzero(valid)
            # Padding may hold anything, NaN too; a copy of a real row is harmless.
            source = np.where(valid.ravel(), np.arange(valid.size), keep[0])
            arrays = {name: array[source] for name, array in arrays.items()}
        self._check_inputs(arrays)
        refuse(self._action_checker.first_fault(arrays))
        for name in arrays.keys() & {"advantages", "returns", "logp"}:
            refuse(first_non_finite(name, arrays[name]))
        if network.state_inputs:
            layout["rows"] = np.arange(np.prod(leading)).reshape(leading)
            layout["state_rows"] = np.arange(leading[0])
            arrays |= self._state(batch.get("state"), leading[0])
        actions = {name: torch.tensor(arrays[name]).to(network.device) for name in network.actions}
        samples = network.distribution.from_env(actions, "action")
        if "action" not in needs:
            arrays = {name: array for name, array in arrays.items() if name not in actions}
        return (
            arrays | {name: sample.numpy(force=True) for name, sample in samples.items()} | layout
        )

    def _inputs(self, given: Mapping[str, Any], leaves: Leaves, axes: int) -> tuple[Arrays, Shape]:
        network = self._network
        arrays = read_leaves("obs", leaves, given["obs"], axes, valid=given.get("valid"))
        leading = next(iter(arrays.values())).shape[:axes]
        if (mask := given.get(MASK)) is not None:
            arrays[MASK] = network.masks.flatten(
                _without_padding(mask, given.get("valid")), *leading
            )
        if "episode_start" not in network.env_inputs:
            return arrays, leading

        def previous(name: str) -> Any:
            if given.get(name) is None and (given.get("state") is not None or axes == 2):
                raise UserError(f"this policy was trained with model.{name[:-1]}: pass {name}.")
            return given.get(name)

        starts = given.get("episode_start")
        starts = np.zeros(leading) if starts is None else starts
        arrays["episode_start"] = _column("episode_start", starts, leading, np.bool_)
        if (encoder := network.previous_action) is not None:
            if (actions := previous("prev_actions")) is None:
                arrays |= nearest_zero(encoder.leaves, leading[0])
            else:
                arrays |= read_leaves(
                    "prev_actions", encoder.leaves, actions, leading, valid=given.get("valid")
                )
        if network.config.prev_reward:
            rewards = previous("prev_rewards")
            rewards = np.zeros(leading) if rewards is None else rewards
            arrays["prev_reward"] = _column("prev_rewards", rewards, leading, np.float32)
        return arrays, leading

    def _check_inputs(self, arrays: Arrays) -> None:
        checker = self._obs_checker
        if self._public is not None and self._network.critic_inputs[0] not in arrays:
            checker = Checker(self._public)
        refuse(checker.first_fault(arrays))
        if self._previous_checker is not None:
            refuse(self._previous_checker.first_fault(arrays))
        if "prev_reward" in arrays:
            refuse(first_non_finite("prev_rewards", arrays["prev_reward"]))
        if (row := self._network.masks.first_empty_row(arrays)) is not None:
            raise UserError(f"the action mask of row {row} allows no action.")

    def _state(self, state: Any, rows: int) -> Arrays:
        if state is None:
            return self._network.initial_state(rows)
        wanted = [(rows, size) for size in self._network.model.state_sizes]
        arrays = [to_numpy("state", each).astype(np.float32, copy=False) for each in state]
        if [array.shape for array in arrays] != wanted:
            raise UserError(
                f"the state has shapes {[array.shape for array in arrays]}, but needs {wanted}.\n"
                "Pass the state that compute_actions returned, or None to start episodes."
            )
        for array in arrays:
            refuse(first_non_finite("state", array))
        return dict(zip(self._network.state_inputs, arrays, strict=True))


def _has(obs: Any, leaves: Leaves, names: list[str]) -> bool:
    try:
        return all(leaves[name].pick(obs) is not None for name in names)
    except (KeyError, IndexError, TypeError):
        return False


def to_numpy(name: str, value: Any) -> np.ndarray:
    try:
        return numbers(value)
    except UnreadableError as error:
        raise UserError(f"{name} must be an array of numbers, but {error}.") from None


def read_leaves(
    what: str,
    leaves: Leaves,
    value: Any,
    leading: int | Shape,
    dtype: Any = None,
    valid: Any = None,
) -> Arrays:
    """`leading` is the batch's shape, or how many axes it has."""
    arrays = {}
    for name, leaf in leaves.items():
        try:
            array = to_numpy(name, leaf.pick(value))
        except (KeyError, IndexError, TypeError):
            raise UserError(f"{what} lacks {name}; it must be a batch of {leaves.space}.") from None
        if isinstance(leading, int):
            leading = array.shape[:leading] if array.ndim >= leading else (0,) * leading
        if array.shape != leading + leaf.shape or not array.size:
            axes = ", ".join(map(str, [*["batch", "steps"][: len(leading)], *leaf.shape]))
            raise UserError(
                f"{name} has shape {array.shape}, but needs ({axes}), with the same batch in "
                "every array.\nFor a single observation, add an axis: obs[None]."
            )
        if valid is not None:
            array = _without_padding(array, _column("valid", valid, leading, np.bool_))
        try:
            arrays[name] = cast(array, np.dtype(dtype) if dtype and leaf.is_box else leaf.dtype)
        except UnreadableError as error:
            raise UserError(f"{name} does not fit its space, {leaf.space}: {error}.") from None
    return arrays


def _without_padding(values: Any, valid: Any) -> Any:
    """With zeros in its place, since it may hold anything."""
    if valid is None or isinstance(values, tuple | Mapping):
        return values
    array, real = to_numpy("the batch", values), to_numpy("valid", valid).astype(bool)
    if array.shape[: real.ndim] != real.shape:  # which is reported later
        return array
    return np.where(real.reshape(real.shape + (1,) * (array.ndim - real.ndim)), array, False)


def _column(name: str, value: Any, leading: Shape, dtype: Any) -> np.ndarray:
    array = to_numpy(name, value)
    if array.shape not in (leading, (*leading, 1)):
        raise UserError(f"{name} has shape {array.shape}, but needs {leading}.")
    return array.reshape(leading).astype(dtype, copy=False)


def refuse(fault: Fault | None) -> None:
    if fault is not None:
        raise UserError(f"{fault.name} holds {fault.what} in row {fault.row}.")
