"""Gymnasium envs, stepped one after another in this process."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from torchpolicy.envs.base import BatchedEnv, Endings, may_give_masks
from torchpolicy.envs.journal import Journal
from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Arrays, Spaces
from torchpolicy.spaces.masks import MASK


class SyncEnvs(BatchedEnv):
    backend = "sync"

    def __init__(
        self,
        name: str,
        envs: list[gymnasium.Env],
        seeds: Sequence[int],
        use_masks: bool,
        dear_steps: bool = False,
    ) -> None:
        self.envs, self._dear_steps = envs, dear_steps
        first = envs[0]
        for env in envs:
            if (env.observation_space, env.action_space) != (
                first.observation_space,
                first.action_space,
            ):
                raise UserError(f"copies of {name} have different spaces. Make them all the same.")
        starts = [self._seeded_reset(name, env, s) for env, s in zip(envs, seeds, strict=True)]
        self._mask_in_info = MASK in starts[0][1]
        wanted = may_give_masks(first.observation_space, first.action_space, use_masks)
        masked = wanted and (self._mask_in_info or _has_mask_method(first))
        self._expects_no_mask = wanted and not masked
        spaces = Spaces(first.observation_space, first.action_space, masked)
        super().__init__(name, spaces, len(envs), use_masks)
        self._columns = [(self.frame[name], leaf) for name, leaf in self.obs.items()]
        self._start(starts)

    @staticmethod
    def _seeded_reset(name: str, env: gymnasium.Env, seed: int) -> tuple[Any, dict[str, Any]]:
        start = env.reset(seed=seed)
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
            raise UserError(f"{name}'s reset must return (observation, info), as in Gymnasium 1.")
        return start

    def _start(self, starts: list[tuple[Any, dict[str, Any]]]) -> None:
        self._journal = Journal(self.actions, self.envs, self._dear_steps)
        for row, (obs, info) in enumerate(starts):
            self._check_shapes(obs)
            self._show(row, obs, info)

    def _reset(self, seeds: Sequence[int]) -> None:
        self._start([env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=True)])

    def _step(self, actions: list[np.ndarray]) -> Endings:
        self._journal.record(actions)
        envs, active, masked = self.envs, self.active, self.spaces.masked
        each, observations, rewards, endings = self._unbatch(actions), [], [], {}
        for row in active:
            obs, reward, terminated, truncated, info = envs[row].step(each[row])
            if terminated or truncated:
                self.terminated[row], self.truncated[row] = bool(terminated), bool(truncated)
                self._write(self.final, row, obs)
                endings[row] = dict(info)  # the env may reuse it
                self._journal.episode_ends(row)
                obs, info = envs[row].reset()
            if masked:
                self._show_mask(row, info)
            observations.append(obs)
            rewards.append(reward)
        if self._expects_no_mask and MASK in info:
            raise self._mask_is_missing()
        rows = slice(None) if len(active) == len(envs) else active
        try:  # all rows at once, which is quicker
            self.rewards[rows] = rewards
            for array, leaf in self._columns:
                column = [leaf.pick(obs) for obs in observations] if leaf.path else observations
                if np.shape(column[0]) != leaf.shape:
                    raise ValueError  # rather than be broadcast
                array[rows] = column
        except (KeyError, IndexError, TypeError, ValueError):  # often an axis too many
            for row, obs, reward in zip(active, observations, rewards, strict=True):
                self.rewards[row] = self._scalar(reward)
                self._write(self.frame, row, obs)
        return endings

    def _unbatch(self, actions: list[np.ndarray]) -> Any:
        # Copies, since an env may keep or change its action.
        if "action" in self.actions:
            return actions[0].copy()
        copies = [array.copy() for array in actions]
        rows = zip(*copies, strict=True)
        return [self.actions.nest(dict(zip(self.actions, row, strict=True))) for row in rows]

    def _show(self, row: int, obs: Any, info: dict[str, Any]) -> None:
        self._write(self.frame, row, obs)
        if self.spaces.masked:
            self._show_mask(row, info)

    def _show_mask(self, row: int, info: dict[str, Any]) -> None:
        if self._mask_in_info and MASK not in info:
            raise self._mask_is_missing()
        mask = (
            info[MASK] if self._mask_in_info else self.envs[row].get_wrapper_attr("action_masks")()
        )
        self.frame[MASK][row] = self.masks.flatten(mask)

    def _mask_is_missing(self) -> UserError:
        return UserError(
            f"{self.name} gives info['{MASK}'] only some of the time.\n"
            "Give it on reset and on every step, or set env.action_masks=false."
        )

    def _write(self, arrays: Arrays, row: int, obs: Any) -> None:
        try:
            for name, leaf in self.obs.items():
                value = leaf.pick(obs)
                if getattr(value, "shape", None) == leaf.shape or not leaf.shape:
                    arrays[name][row] = value
                else:  # never by broadcasting, which would hide a wrong size
                    arrays[name][row] = np.reshape(value, leaf.shape)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            self._check_shapes(obs)
            raise UserError(
                f"{self.name} returned an observation that does not fit {self.obs.space}: {error}."
            ) from error

    def _check_shapes(self, obs: Any) -> None:
        for name, leaf in self.obs.items():
            try:
                shape = np.shape(leaf.pick(obs))
            except (KeyError, IndexError, TypeError):
                raise UserError(f"{self.name}'s observation lacks its space's {name}.") from None
            if [n for n in shape if n != 1] != [n for n in leaf.shape if n != 1]:
                raise UserError(
                    f"{self.name} returned {name} of shape {shape}, but its observation space says "
                    f"{leaf.shape}.\nCorrect the space or the observation."
                )

    def _scalar(self, reward: Any) -> float:
        if np.size(reward) != 1 or reward is None:
            raise UserError(f"{self.name} returned the reward {reward!r}; it must be one number.")
        return float(np.ravel(reward)[0])

    def _snapshot(self) -> Any:
        return self._journal.state()

    def _restore(self, snapshot: Any) -> bool:
        self._journal.load_state(snapshot)
        try:
            for row, env in enumerate(self.envs):
                if self._journal.rewind(row):
                    self._show(row, *env.reset())
                for actions in self._journal.actions(row):
                    self.replayed_steps += 1
                    obs, reward, terminated, truncated, info = env.step(self._unbatch(actions)[0])
                    if terminated or truncated:
                        obs, info = env.reset()
                    self._show(row, obs, info)
                    self.rewards[row] = self._scalar(reward)
        except Exception:  # an env that has taken another course may refuse the old actions
            return False
        return self._journal.agrees_with(snapshot)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _has_mask_method(env: gymnasium.Env) -> bool:
    try:
        return callable(env.get_wrapper_attr("action_masks"))
    except AttributeError:
        return False
