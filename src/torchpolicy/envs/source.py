"""From the `env` config to a batch of envs."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from gymnasium.vector import VectorEnv

from torchpolicy.config.schema import EnvConfig
from torchpolicy.config.targets import locate
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.classic_control import TWINS
from torchpolicy.envs.factory import EnvFactory, from_spec, is_tensor_env, look_up
from torchpolicy.envs.pool import PoolEnvs, pool_arguments
from torchpolicy.envs.subprocesses import SubprocessEnvs
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.envs.tensor_env import TensorEnv
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode

Seeds = Callable[[int], int]  # by row


class EnvSource:
    """Can be sent to another process, and opened there."""

    def __init__(
        self,
        config: EnvConfig,
        make: Callable[[], Any] | None = None,
        dear_steps: bool = False,
        eager: bool = False,
    ) -> None:
        self.config, self._dear_steps = config, dear_steps
        self._mode = Mode.EAGER if eager else Mode.COMPILE  # the most that a tensor env may get
        if make is None and config.id is None:
            raise UserError(
                "this run's env came from Python, so it has no id.\n"
                "Name one with env.id=ID, or pass env= to torchpolicy.train again."
            )
        if make is not None and not callable(make):
            raise UserError("env= takes a function that makes an env: env=lambda: MyEnv().")
        wrappers = tuple(partial(locate("env.wrappers", w), **w.options) for w in config.wrappers)
        self._spec = None
        if make is None:
            self._spec = look_up(str(config.id))
            make = from_spec(self._spec, config.kwargs)
        self.factory = EnvFactory(config.id or "the env", make, wrappers)

    def open(self, count: int, seed_of: Seeds) -> BatchedEnv:
        """`count` of the env itself, already reset. A vector env brings its own number."""
        config, name = self.config, self.factory.name
        env: BatchedEnv
        if config.backend == "async":
            seeds = [seed_of(row) for row in range(count)]
            env = SubprocessEnvs(
                name, self.factory, seeds, config.action_masks, config.log_info, self._dear_steps
            )
        elif isinstance(first := self.factory(), TensorEnv):
            if config.backend == "sync":
                raise UserError(f"{name} is a tensor env. Remove env.backend=sync.")
            return self._batch_of(first, count, seed_of)
        elif isinstance(first, VectorEnv):
            seeds = [seed_of(row) for row in range(first.num_envs)]
            env = VectorEnvs(name, first, seeds, config.action_masks)
        else:
            envs = [first, *(self.factory() for _ in range(count - 1))]
            if len({id(each.unwrapped) for each in envs}) < count:
                raise UserError("env= returned the same env twice. Make a new one on each call.")
            name = config.id or type(first.unwrapped).__name__
            seeds = [seed_of(row) for row in range(count)]
            env = SyncEnvs(name, envs, seeds, config.action_masks, self._dear_steps)
        env.may_replay = config.replay_on_resume
        env.check()
        return env

    def stand_in(self, count: int) -> str | None:
        """The backend that trains in place of the env itself, if one does."""
        config = self.config
        if config.backend in ("tensor", "envpool"):
            return config.backend
        # A twin gives no `info`, and DYNA takes its real steps from Python.
        possible = config.backend == "auto" and not (self._dear_steps or config.log_info)
        twin = self._twin() if possible else None
        return "tensor" if twin is not None and count >= twin.pays_from else None

    def open_for_training(self, count: int, seed_of: Seeds) -> BatchedEnv:
        name, backend = self.factory.name, self.stand_in(count)
        if backend is None:
            return self.open(count, seed_of)
        original = self.open(1, seed_of)
        original.close()
        if backend == "envpool":
            if self._spec is None:
                raise UserError("env.backend=envpool needs an env.id. Remove it, or env=.")
            seeds = [seed_of(row) for row in range(count)]
            return PoolEnvs(name, pool_arguments(self._spec, self.config), original.spaces, seeds)
        make = self.factory
        if (twin := self._twin()) is not None and self._spec is not None:
            twins_spec = replace(self._spec, entry_point=twin)  # type: ignore[arg-type]
            make = EnvFactory(name, from_spec(twins_spec, self.config.kwargs))
        elif not isinstance(original, TensorEnvs):
            raise UserError(
                f"{name} has no tensor version that takes these wrappers and arguments.\n"
                "Remove env.backend=tensor, or write one as a torchpolicy.TensorEnv. CartPole, "
                "Pendulum, Acrobot and MountainCar have one, if named by env.id and not wrapped."
            )
        env = self._batch_of(make(), count, seed_of)
        if env.spaces != original.spaces or list(env.obs) != list(original.obs):
            raise UserError(
                f"{name} has {original.spaces}, but its tensor twin has {env.spaces}.\n"
                "Make them the same."
            )
        return env

    def _twin(self) -> type[TensorEnv] | None:
        """Only of that very class, unwrapped: a subclass or a wrapper may have other dynamics."""
        spec, config = self._spec, self.config
        if spec is None or config.wrappers or spec.additional_wrappers:
            return None
        own = getattr(spec.entry_point, "__dict__", {})
        kind: Any = TWINS.get(spec.entry_point) or own.get("tensor_twin")
        if kind is not None and not is_tensor_env(kind):
            raise UserError(f"{spec.id}'s tensor_twin must be a subclass of torchpolicy.TensorEnv.")
        arguments = (spec.kwargs | config.kwargs).keys() - {"max_episode_steps"}
        try:
            inspect.signature(kind).bind(**dict.fromkeys(arguments))
        except TypeError:  # also if there is none
            return None
        return cast(type[TensorEnv], kind)

    def _batch_of(self, env: TensorEnv, count: int, seed_of: Seeds) -> TensorEnvs:
        name = self.config.id or type(env).__name__
        if self.config.log_info:
            raise UserError(f"{name} in tensors gives no info. Remove env.log_info.")
        batch = TensorEnvs(name, env, count, self.config.action_masks, self._mode)
        batch.reset([seed_of(0)])
        return batch
