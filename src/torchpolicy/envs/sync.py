"""Gymnasium envs, stepped one after another in this process."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from torchpolicy.envs import reading
from torchpolicy.envs.base import BatchedEnv, Endings, may_give_masks
from torchpolicy.envs.journal import Journal
from torchpolicy.envs.reading import layers, read_column, read_flag, read_observations
from torchpolicy.errors import UserError
from torchpolicy.seeding import derive_seed, seed_globals
from torchpolicy.spaces.leaves import Spaces
from torchpolicy.spaces.masks import MASK

_FALSE = np.False_


class SyncEnvs(BatchedEnv):
    backend = "sync"

    def __init__(
        self,
        name: str,
        envs: list[gymnasium.Env],
        seeds: Sequence[int],
        use_masks: bool,
        costly_steps: bool = False,
        first_row: int = 0,
    ) -> None:
        self.envs, self.first_row = envs, first_row
        # For a lone env that evaluation borrows: called after an episode, before the next reset.
        self.between_episodes: Callable[[], bool] | None = None
        self._seed = seeds[0]
        first = envs[0]
        for kind in ("observation_space", "action_space"):
            if not isinstance(getattr(first, kind, None), gymnasium.Space):
                raise UserError(f"{name} needs a Gymnasium space as its {kind}.")
            if any(getattr(env, kind) != getattr(first, kind) for env in envs[1:]):
                raise UserError(f"copies of {name} have different spaces. Make them all the same.")
        starts = [_reset(env, seed=seed) for env, seed in zip(envs, seeds, strict=True)]
        self._mask_in_info = MASK in starts[0][1]
        wanted = may_give_masks(first.observation_space, first.action_space, use_masks)
        masked = wanted and (self._mask_in_info or _has_mask_method(first))
        self._expects_no_mask = wanted and not masked
        spaces = Spaces(first.observation_space, first.action_space, masked)
        super().__init__(name, spaces, len(envs), use_masks)
        limits = [x for x in layers(first) if isinstance(x, gymnasium.wrappers.TimeLimit)]
        self.time_limit = min((each._max_episode_steps for each in limits), default=None)
        self._journal = Journal(self.actions, envs, costly_steps)
        self._original_attrs: dict[str, Any] = {}  # of the first env
        self._only_leaf = self.frame.get("obs")
        with self.naming_faults():
            for row, (obs, info) in enumerate(starts):
                self._show(row, obs, info)

    def _reset(self, seeds: Sequence[int]) -> None:
        self._journal = self._journal.restarted()
        for row, (env, seed) in enumerate(zip(self.envs, seeds, strict=True)):
            self.waiting_for = row
            seed_globals(seed)  # for an env that draws its start from those
            self._show(row, *_reset(env, seed=seed))

    def _step(self, actions: list[np.ndarray]) -> Endings:
        self._journal.record(actions)
        envs, active, masked, watched = self.envs, self.active, self.spaces.masked, self.info
        each, observations, rewards = self._unbatch(actions), [], []
        endings: Endings = {}
        for row in active:
            self.waiting_for = row
            try:
                result = envs[row].step(each[row])
            except (ValueError, TypeError, AssertionError) as error:
                reading.explain_old_api(error, envs[row], "step")
                raise
            try:
                obs, reward, terminated, truncated, info = result
                is_plain = type(info) is dict
            except (ValueError, TypeError):
                is_plain = False
            if not is_plain:
                obs, reward, terminated, truncated, info = reading.unpacked(
                    result, envs[row], "step"
                )
            if watched:
                reading.read_info(watched, row, info)
            goes_on = terminated is truncated and (truncated is False or truncated is _FALSE)
            if not goes_on and self._ends(row, terminated, truncated):
                # Before the reset, since the env may reuse any of them.
                read_observations(self.final, self.obs, [row], [obs])
                if type(reward) is not float:
                    reward = reading.read(reward, (), self.rewards.dtype, "reward", row).item()
                if MASK in self.final:
                    self._keep_final_mask(row, info)
                endings[row] = dict(info)
                obs, info = self._start_episode(row)
            if masked:
                self._show_mask(row, info)
            observations.append(obs)
            rewards.append(reward)
        if self._expects_no_mask and MASK in info:
            raise self._mask_is_missing()
        read_column(self.rewards, active, rewards, "reward")
        if self._only_leaf is not None:  # the usual space, with one call fewer
            read_column(self._only_leaf, active, observations, "obs")
        else:
            read_observations(self.frame, self.obs, active, observations)
        return endings

    def _ends(self, row: int, terminated: Any, truncated: Any) -> bool:
        terminated = read_flag(terminated, "terminated", row)
        truncated = read_flag(truncated, "truncated", row)
        if terminated or truncated:
            self.terminated[row], self.truncated[row] = terminated, truncated
        return bool(terminated or truncated)

    def _start_episode(self, row: int) -> Sequence[Any]:
        seed = None
        if self.between_episodes is not None:
            self.waiting_for = None
            try:
                # Evaluation has seeded the env, which would otherwise repeat the same episodes.
                seed = derive_seed(self._seed, self._steps) if self.between_episodes() else None
            finally:
                self.waiting_for = row
        self._journal.episode_ends(row, seed)
        return _reset(self.envs[row]) if seed is None else _reset(self.envs[row], seed=seed)

    def _unbatch(self, actions: list[np.ndarray]) -> Any:
        # Copies, since an env may keep or change its action.
        if "action" in self.actions:
            return actions[0].copy()
        copies = [array.copy() for array in actions]
        rows = zip(*copies, strict=True)
        return [self.actions.nest(dict(zip(self.actions, row, strict=True))) for row in rows]

    def _show(self, row: int, obs: Any, info: dict[str, Any]) -> None:
        read_observations(self.frame, self.obs, [row], [obs])
        if self.spaces.masked:
            self._show_mask(row, info)

    def _show_mask(self, row: int, info: dict[str, Any]) -> None:
        if self._mask_in_info and MASK not in info:
            raise self._mask_is_missing()
        mask = (
            info[MASK] if self._mask_in_info else self.envs[row].get_wrapper_attr("action_masks")()
        )
        self.frame[MASK][row] = reading.read_mask(self.masks, mask, row)

    def _keep_final_mask(self, row: int, info: dict[str, Any]) -> None:
        # After a termination no action follows, and an env may have no mask to give.
        if not self.terminated[row] and (MASK in info or not self._mask_in_info):
            self._show_mask(row, info)
        self.final[MASK][row] = self.frame[MASK][row]

    def _mask_is_missing(self) -> UserError:
        return UserError(
            f"{self.name} gives info['{MASK}'] only some of the time.\n"
            "Give it on reset and on every step, or set env.action_masks=false."
        )

    def set_attr(self, name: str, value: Any) -> None:
        for env in self.envs:
            self._set_attr_of(env, name, value)
        self._journal.record_attr(name, value)

    def _set_attr_of(self, env: gymnasium.Env, name: str, value: Any) -> None:
        if not env.has_wrapper_attr(name):
            raise self._lacks(name, [key for layer in layers(env) for key in vars(layer)])
        self._original_attrs.setdefault(name, env.get_wrapper_attr(name))
        env.set_wrapper_attr(name, copy.deepcopy(value))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Its lone env is as it was made, for evaluation to borrow."""
        env = self.envs[0]
        present = {name: env.get_wrapper_attr(name) for name in self._original_attrs}
        for name, value in self._original_attrs.items():
            env.set_wrapper_attr(name, value)
        try:
            yield
        finally:
            for name, value in present.items():
                env.set_wrapper_attr(name, value)

    def _snapshot(self) -> Any:
        return self._journal.state()

    def _restore(self, snapshot: Any) -> bool:
        self._journal.load_state(snapshot)
        try:
            for row, env in enumerate(self.envs):
                for name, value in self._journal.attrs_at_origin(row).items():
                    self._set_attr_of(env, name, value)
                if (arguments := self._journal.rewind(row)) is not None:
                    self._show(row, *env.reset(**arguments))
                for event in self._journal.events(row):
                    if isinstance(event, tuple):
                        self._set_attr_of(env, *event)
                        continue
                    self.replayed_steps += 1
                    obs, reward, terminated, truncated, info = env.step(self._unbatch(event)[0])
                    read_column(self.rewards, [row], [reward], "reward")
                    if terminated or truncated:
                        obs, info = env.reset()
                    self._show(row, obs, info)
        except Exception:  # an env that has taken another course may refuse the old actions
            return False
        self.not_restored = self._journal.changed_attribute(snapshot)
        return self._journal.agrees_with(snapshot)

    def close(self) -> None:
        if not self.borrowed:
            for env in self.envs:
                env.close()


def _reset(env: gymnasium.Env, **arguments: Any) -> Sequence[Any]:
    try:
        start = env.reset(**arguments)
    except (ValueError, TypeError, AssertionError) as error:
        reading.explain_old_api(error, env, "reset")
        raise
    return reading.unpacked(start, env, "reset")


def _has_mask_method(env: gymnasium.Env) -> bool:
    try:
        return callable(env.get_wrapper_attr("action_masks"))
    except AttributeError:
        return False
