"""A Gymnasium vector env that the user made, in any autoreset mode."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from torchpolicy.envs.base import BatchedEnv, Endings, may_give_masks
from torchpolicy.envs.reading import (
    layers,
    read_column,
    read_info,
    read_mask,
    read_observations,
    unpacked,
)
from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Spaces
from torchpolicy.spaces.masks import MASK


class VectorEnvs(BatchedEnv):
    backend = "vector"

    def __init__(self, name: str, env: VectorEnv, seeds: Sequence[int], use_masks: bool) -> None:
        self.env, inner = env, env.unwrapped
        self._members = inner if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else None
        # The attribute first: the metadata is shared by all vector envs of one kind of env.
        default = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(inner, "autoreset_mode", default))
        self._resets_itself = mode == AutoresetMode.SAME_STEP
        if mode == AutoresetMode.NEXT_STEP and self._members is None:
            raise UserError(
                f"{name} is a vector env that resets only on the next step, which would put "
                "false transitions into batches.\nPass a single env, or give make_vec "
                'vectorization_mode="sync".'
            )
        if mode == AutoresetMode.NEXT_STEP and not getattr(inner, "shared_memory", True):
            raise UserError(
                "with shared_memory=False, an AsyncVectorEnv in next-step mode takes a false step "
                "after each episode.\nGive it autoreset_mode=AutoresetMode.SAME_STEP."
            )
        if not self._resets_itself and env is not inner:
            self._check_partial_reset(name)
        obs, info = self._seeded_reset(seeds)
        self._mask_in_info = MASK in info
        spaces = env.single_observation_space, env.single_action_space
        masked = may_give_masks(*spaces, use_masks) and (self._mask_in_info or self._has_method())
        super().__init__(name, Spaces(*spaces, masked), env.num_envs, use_masks)
        self._rows = range(env.num_envs)
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        with self.naming_faults():
            self._show(self._rows, obs, info)

    def _check_partial_reset(self, name: str) -> None:
        self.env.reset()
        try:
            self.env.reset(options={"reset_mask": np.arange(self.env.num_envs) == 0})
        except (AssertionError, ValueError) as error:
            raise UserError(
                f"a wrapper of {name} cannot reset its envs one at a time: {error}\n"
                "Wrap the single envs instead. The policy normalises observations itself."
            ) from error

    def _has_method(self) -> bool:
        members = self._members
        return members is not None and all(members.call("has_wrapper_attr", "action_masks"))

    def _seeded_reset(self, seeds: Sequence[int]) -> Sequence[Any]:
        seed: Any = seeds[0] if self._members is None else list(seeds)
        return unpacked(self.env.reset(seed=seed), self.env, "reset")

    def _reset(self, seeds: Sequence[int]) -> None:
        self._show(self._rows, *self._seeded_reset(seeds))

    def _step(self, actions: list[np.ndarray]) -> Endings:
        nested = self.actions.nest(
            {k: x.copy() for k, x in zip(self.actions, actions, strict=True)}
        )
        obs, rewards, terminated, truncated, info = unpacked(
            self.env.step(nested), self.env, "step"
        )
        read_column(self.rewards, self._rows, rewards, "reward")
        read_column(self.terminated, self._rows, terminated, "terminated")
        read_column(self.truncated, self._rows, truncated, "truncated")
        ended = self.terminated | self.truncated
        if MASK in self.final:  # in same-step mode, a method would give the next episode's
            self.final[MASK][ended] = self.frame[MASK][ended]
        self._show(self._rows, obs, info)
        if self.info:
            for row in self._rows:
                own = info.get("final_info", info) if ended[row] else info
                read_info(self.info, row, _entries_of(own, row))
        if not ended.any():
            return {}
        rows = np.flatnonzero(ended).tolist()
        if self._resets_itself:
            read_observations(self.final, self.obs, rows, [info["final_obs"][row] for row in rows])
            info = info.get("final_info", info)
            for row in rows if MASK in self.final and MASK in info else ():
                if not self.terminated[row]:
                    self.final[MASK][row] = read_mask(self.masks, _row_of(info[MASK], row), row)
        else:  # reset now, so that the next step is not spent on it
            for name, array in self.final.items():
                array[rows] = self.frame[name][rows]
            self._show(rows, *self.env.reset(options={"reset_mask": ended.copy()}))
        return {row: _entries_of(info, row) for row in rows}

    def _show(self, rows: Sequence[int], obs: Any, info: dict[str, Any]) -> None:
        """`obs` has every row, but only these are new."""
        shown = self.frame if len(rows) == self.num_envs else self.obs.zeros(self.num_envs)
        read_observations(shown, self.obs, self._rows, obs, batched=True)
        if shown is not self.frame:
            for name, array in shown.items():
                self.frame[name][rows] = array[rows]
        if not self.spaces.masked:
            return
        if self._mask_in_info or self._members is None:
            masks = info[MASK]
        else:
            masks = self._members.call("action_masks")
        for row in rows:
            self.frame[MASK][row] = read_mask(self.masks, _row_of(masks, row), row)

    def set_attr(self, name: str, value: Any) -> None:
        members, owners = self._members, [x for x in layers(self.env) if name in vars(x)]
        if members is not None and all(members.call("has_wrapper_attr", name)):
            members.set_attr(name, [copy.deepcopy(value) for _ in self._rows])
        elif owners or hasattr(self.env.unwrapped, name):
            setattr(owners[0] if owners else self.env.unwrapped, name, copy.deepcopy(value))
        else:
            raise self._lacks(name, vars(self.env.unwrapped))

    def close(self) -> None:
        if not self.borrowed:
            self.env.close()


def _entries_of(info: dict[str, Any], row: int) -> dict[str, Any]:
    columns = {k: v for k, v in info.items() if isinstance(v, np.ndarray) and v.ndim}
    return {k: v[row] for k, v in columns.items() if f"_{k}" not in info or info[f"_{k}"][row]}


def _row_of(batched: Any, row: int) -> Any:
    if isinstance(batched, dict):
        return {key: _row_of(value, row) for key, value in batched.items()}
    return batched[row]
