"""Envpool's C++ versions of Gymnasium's envs, which it steps on threads of its own."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from torchpolicy.config.schema import EnvConfig
from torchpolicy.envs.base import BatchedEnv, Endings
from torchpolicy.envs.factory import arguments_of
from torchpolicy.envs.reading import is_stock
from torchpolicy.errors import UserError, missing_extra
from torchpolicy.processes.machine import allotted_cores
from torchpolicy.spaces.leaves import Spaces

NO_LIMIT = 2**31 - 1
# Arguments in Gymnasium's registry that envpool has no setting for, since the id implies them.
_IMPLIED: dict[str, dict[str, Any]] = {
    "FrozenLake-v1": {"map_name": "4x4"},
    "FrozenLake8x8-v1": {"map_name": "8x8"},
    "LunarLanderContinuous-v3": {"continuous": True},
}
_ATARI_WRAPPERS = {
    "gymnasium.wrappers.AtariPreprocessing": {"frame_skip": "frame_skip", "noop_max": "noop_max"},
    "gymnasium.wrappers.FrameStackObservation": {"stack_size": "stack_num"},
}


def pool_arguments(spec: EnvSpec, config: EnvConfig) -> dict[str, Any]:
    """What makes envpool's env the one that the config describes."""
    try:
        import envpool
    except ImportError as error:
        raise missing_extra("env.backend=envpool", "envpool") from error
    task = spec.id.removeprefix("ALE/")
    if task not in envpool.list_all_envs():
        raise UserError(f"envpool has no {spec.id}.\nRemove env.backend=envpool.")
    known, given = set(envpool.make_spec(task).config._fields), arguments_of(spec, config.arguments)
    limit = given.pop("max_episode_steps")
    if not is_stock(spec.entry_point) or spec.additional_wrappers:
        raise UserError(
            f"{spec.id} is registered with code of your own, which envpool would not run.\n"
            "Remove env.backend=envpool."
        )
    implied = _IMPLIED.get(task, {})
    if spec.namespace == "ALE":
        game = re.sub(r"(?<=.)(?=[A-Z])", "_", spec.name).lower()
        implied = {"game": game, "frameskip": 4, "max_num_frames_per_episode": 108_000}
    arguments = {k: x for k, x in given.items() if k not in implied or x != implied[k]}
    if task in _IMPLIED and not implied.keys() <= given.keys():
        raise UserError(f"{spec.id} is not the env that envpool has.\nRemove env.backend=envpool.")
    if spec.namespace == "ALE":
        if limit:
            raise UserError(
                "max_episode_steps counts Atari's frames in Gymnasium, but its steps in envpool.\n"
                "Remove it, or env.backend=envpool."
            )
        arguments = _atari_arguments(arguments, config)
    elif config.wrappers:
        raise UserError(
            "envpool's envs take no env.wrappers.\nRemove them, or env.backend=envpool."
        )
    else:
        arguments["max_episode_steps"] = NO_LIMIT if limit in (None, -1) else limit
    if names := sorted(arguments.keys() - known):
        raise UserError(
            f"envpool's {task} has no setting {names[0]}.\nRemove it, or env.backend=envpool."
        )
    return {"task_id": task, **arguments}


def _atari_arguments(given: dict[str, Any], config: EnvConfig) -> dict[str, Any]:
    wrappers = {each.target: each.options for each in config.wrappers}
    usual = list(wrappers) == list(_ATARI_WRAPPERS) and given.pop("frameskip", None) == 1
    if not usual or any(wrappers[k].keys() - names.keys() for k, names in _ATARI_WRAPPERS.items()):
        raise UserError(
            "envpool preprocesses Atari frames itself, as env=atari does.\n"
            "Use env=atari with its own wrappers, or remove env.backend=envpool."
        )
    options = {_ATARI_WRAPPERS[k][name]: x for k in wrappers for name, x in wrappers[k].items()}
    return {"use_fire_reset": False, **options, **given}


class PoolEnvs(BatchedEnv):
    """It cannot save its episodes, so a resume starts new ones."""

    backend = "envpool"

    def __init__(
        self, name: str, arguments: dict[str, Any], spaces: Spaces, seeds: Sequence[int]
    ) -> None:
        """`spaces` are those of the Gymnasium env, on which the policy is evaluated."""
        if spaces.masked or spaces.observation.shape is None:
            raise UserError(
                f"{name} has action masks or nested observations, which envpool lays out in "
                "another way.\nRemove env.backend=envpool."
            )
        super().__init__(name, spaces, len(seeds), use_masks=False)
        self._arguments = arguments
        self._reset(seeds)

    def _reset(self, seeds: Sequence[int]) -> None:
        import envpool

        # A new pool, since it takes seeds only when it is made.
        sizes: dict[str, Any] = {
            "num_envs": len(seeds),
            "num_threads": min(len(seeds), allotted_cores()),
        }
        self._pool = envpool.make_gymnasium(**self._arguments, **sizes, seed=list(seeds))
        for kind, ours in (
            ("observation", self.spaces.observation),
            ("action", self.spaces.action),
        ):
            theirs = getattr(self._pool, f"{kind}_space")
            if (theirs.shape, getattr(theirs, "n", 0)) != (ours.shape, getattr(ours, "n", 0)):
                raise UserError(
                    f"envpool's {self.name} has the {kind} space {theirs}, but Gymnasium's has "
                    f"{ours}.\nRemove env.backend=envpool."
                )
        self.frame["obs"][...] = self._pool.reset()[0]

    def _step(self, actions: list[np.ndarray]) -> Endings:
        obs = self.frame["obs"]
        obs[...], self.rewards[:], self.terminated[:], self.truncated[:], info = self._pool.step(
            actions[0]
        )
        rows = np.flatnonzero(self.terminated | self.truncated)
        if not len(rows):
            return {}
        self.final["obs"][rows] = obs[rows]
        # Now, or envpool would spend the next step on it.
        firsts, about = self._pool.reset(rows.astype(np.int32))
        obs[about["env_id"]] = firsts
        columns = {key: x for key, x in info.items() if isinstance(x, np.ndarray)}
        return {row: {key: x[row] for key, x in columns.items()} for row in rows.tolist()}

    def close(self) -> None:
        self._pool.close()
