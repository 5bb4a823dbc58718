"""From the `env` config to a batch of envs."""

import inspect
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakValueDictionary

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from torchpolicy.config.schema import EnvConfig
from torchpolicy.config.targets import locate
from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.classic_control import TENSOR_VERSIONS
from torchpolicy.envs.comparison import differ
from torchpolicy.envs.factory import EnvFactory, from_spec, is_tensor_env, look_up
from torchpolicy.envs.pool import PoolEnvs, pool_arguments
from torchpolicy.envs.reading import is_stock
from torchpolicy.envs.subprocesses import SubprocessEnvs
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.envs.tensor_env import TensorEnv
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Modes
from torchpolicy.processes.machine import allotted_cores
from torchpolicy.seeding import own_global_streams

log = logging.getLogger(__name__)
Seeds = Callable[[int], int]  # by row


class EnvSource:
    """Can be sent to another process, and opened there."""

    def __init__(
        self,
        config: EnvConfig,
        make: Callable[[], Any] | None = None,
        costly_steps: bool = False,
        modes: Modes = Modes(),  # noqa: B008 - frozen
        needs_info: bool = False,
    ) -> None:
        self.config, self._costly_steps, self._modes = config, costly_steps, modes
        self._needs_info = needs_info or bool(config.log_info)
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
            make = from_spec(self._spec, config.arguments)
        self.factory = EnvFactory(config.id or "the env", make, wrappers)
        if config.backend == "async" and config.processes == "auto":
            # A user's env may spend its steps waiting, or allow one instance in a process.
            processes = allotted_cores() if self.is_stock else None
            self.config = config.model_copy(update={"processes": processes})
        self.factory.remember(self._spec.entry_point if self._spec else make)
        self.training_env: Any = None  # if the first one that was opened is kept for training
        self.batches: list[BatchedEnv] = []  # all that it has opened in this process
        self.attrs: dict[str, Any] = {}  # that a callback has set on training's envs
        self._training: list[BatchedEnv] = []
        self.made: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"made": None, "batches": [], "_training": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, made=WeakValueDictionary())

    @property
    def is_stock(self) -> bool:
        """Whether it is all Gymnasium's own code, of which any number of copies can run."""
        stock_wrappers = all(each.target.startswith("gymnasium.") for each in self.config.wrappers)
        return self._spec is not None and is_stock(self._spec.entry_point) and stock_wrappers

    @property
    def is_physics(self) -> bool:
        """Whether it is one of Gymnasium's MuJoCo or Box2D envs."""
        home = getattr(self._spec and self._spec.entry_point, "__module__", "")
        return home.startswith(("gymnasium.envs.mujoco", "gymnasium.envs.box2d"))

    def repeats_itself(self) -> bool:
        """Whether `env=` would give the same env again, which must then stay open."""
        if not inspect.isfunction(self.factory.make):
            return False
        names = inspect.getclosurevars(self.factory.make)
        held = [*names.nonlocals.values(), *names.globals.values()]
        envs = [x for x in held if isinstance(x, gymnasium.Env | VectorEnv)]
        return any(id(env.unwrapped) in self.made for env in envs)

    def rendering(self) -> EnvFactory:
        """A factory of envs that can be filmed, if they have an id."""
        if self._spec is None:
            return self.factory
        return replace(self.factory, make=partial(self.factory.make, render_mode="rgb_array"))

    def open(self, count: int, seed_of: Seeds) -> BatchedEnv:
        """`count` of the env itself, already reset. A vector env brings its own number."""
        config, name = self.config, self.factory.name
        env: BatchedEnv
        if config.backend == "async":
            seeds = [seed_of(row) for row in range(count)]
            env = SubprocessEnvs(name, self.factory, seeds, config, self._costly_steps)
        elif isinstance(
            first := self._new() if self.training_env is None else self.training_env, TensorEnv
        ):
            if config.backend == "sync":
                raise UserError(f"{name} is a tensor env. Remove env.backend=sync.")
            return self._batch_of(first, count, seed_of)
        elif isinstance(first, VectorEnv):
            seeds = [seed_of(row) for row in range(first.num_envs)]
            env = VectorEnvs(name, first, seeds, config.action_masks)
        else:
            envs = [first, *(self._new() for _ in range(count - 1))]
            name = config.id or type(first.unwrapped).__name__
            seeds = [seed_of(row) for row in range(count)]
            env = SyncEnvs(name, envs, seeds, config.action_masks, self._costly_steps)
        env.borrowed = self.training_env is not None
        env.may_replay = config.replay_on_resume
        env.check()
        self.batches.append(env)
        return env

    def _new(self) -> Any:
        env = self.factory()
        if not isinstance(env, TensorEnv):  # which holds no episode
            if id(env.unwrapped) in self.made:
                raise UserError(
                    "env= returned the same env twice.\nMake a new one on each call; or, to train "
                    "and evaluate on a single env, use env.num_envs=1 with loss=ppo, a2c or dyna."
                )
            self.made[id(env.unwrapped)] = env.unwrapped
        return env

    def fast_backend(self, count: int) -> str | None:
        """The backend that trains in place of the env itself, if one does."""
        config = self.config
        if config.backend in ("tensor", "envpool"):
            return config.backend
        # A tensor version gives no `info`, and costly steps are taken in the env itself.
        possible = config.backend == "auto" and not (self._costly_steps or self._needs_info)
        version = self._tensor_version() if possible else None
        pays = version is not None and count >= version.pays_from
        return "tensor" if pays and not self._version_differs else None

    @cached_property
    def _version_differs(self) -> bool:
        with own_global_streams(0, CPU), closing(self.factory()) as original:
            if different := differ(original, self._make_tensor_version()):
                log.info("%s steps unlike its tensor version, which is not used.", self.config.id)
        return different

    def _make_tensor_version(self) -> Any:
        spec = replace(self._spec, entry_point=self._tensor_version())  # type: ignore[type-var]
        assert spec is not None
        return EnvFactory(self.factory.name, from_spec(spec, self.config.arguments))()

    def open_for_training(
        self, count: int, seed_of: Seeds, part: slice | None = None
    ) -> BatchedEnv:
        """All `count` of them, or a worker's `part`."""
        self._training.append(env := self.open_fastest(count, seed_of, part))
        if part is not None:
            env.be_part_of(count, part, seed_of(0))
        env.pending_attrs = dict(self.attrs)
        return env

    def set_attr(self, name: str, value: Any) -> None:
        """On training's envs in this process, and on any that are opened from now on."""
        for env in self._training:
            env.set_attr(name, value)
        self.attrs[name] = value

    def set_pending_attrs(self, seed: int) -> None:
        """Envs that did not come back to their saved episodes start new ones, with `attrs`."""
        for env in self._training:
            if env.pending_attrs:
                env.start_anew(np.random.default_rng(seed))

    def close_from(self, first: int) -> None:
        """Closes and forgets `batches[first:]`."""
        while len(self.batches) > first:
            (env := self.batches.pop()).close()
            self._training = [each for each in self._training if each is not env]

    def open_fastest(self, total: int, seed_of_row: Seeds, part: slice | None = None) -> BatchedEnv:
        rows = range(total)[part or slice(None)]
        name, backend, count = self.factory.name, self.fast_backend(total), len(rows)

        def seed_of(row: int) -> int:
            return seed_of_row(rows.start + row)

        if backend is None:
            return self.open(count, seed_of)
        original = self.open(1, seed_of)
        original.close()
        if backend == "envpool":
            if self._spec is None:
                raise UserError("env.backend=envpool needs an env.id. Remove it, or env=.")
            seeds = [seed_of(row) for row in range(count)]
            pool = PoolEnvs(name, pool_arguments(self._spec, self.config), original.spaces, seeds)
            self.batches.append(pool)
            return pool
        make: Callable[[], Any] = self.factory
        if (version := self._tensor_version()) is not None:
            make = self._make_tensor_version
            # A user's version may differ on purpose.
            if version in TENSOR_VERSIONS.values() and self._version_differs:
                raise UserError(f"{name} has been changed.\nRemove env.backend=tensor.")
        elif not isinstance(original, TensorEnvs):
            raise UserError(
                f"{name} has no tensor version that takes these wrappers and arguments.\n"
                "Remove env.backend=tensor, or write one as a torchpolicy.TensorEnv. CartPole, "
                "Pendulum, Acrobot and MountainCar have one, if named by env.id and not wrapped."
            )
        env = self._batch_of(make(), count, seed_of)
        if env.spaces != original.spaces or list(env.obs) != list(original.obs):
            raise UserError(
                f"{name} has {original.spaces}, but its tensor version has {env.spaces}.\n"
                "Make them the same."
            )
        return env

    def _tensor_version(self) -> type[TensorEnv] | None:
        """Only of that very class, unwrapped: a subclass or a wrapper may have other dynamics."""
        spec, config = self._spec, self.config
        if spec is None or config.wrappers or spec.additional_wrappers:
            return None
        own = getattr(spec.entry_point, "__dict__", {})
        kind: Any = TENSOR_VERSIONS.get(spec.entry_point) or own.get("tensor_twin")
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
        batch = TensorEnvs(name, env, count, self.config.action_masks, self._modes)
        batch.reset([seed_of(0)])
        self.batches.append(batch)
        return batch
