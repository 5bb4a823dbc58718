"""From the `env` config to a batch of envs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import VectorEnv

from torchpolicy.config.schema import EnvConfig
from torchpolicy.config.targets import locate
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.factory import EnvFactory, from_id
from torchpolicy.envs.subprocesses import SubprocessEnvs
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError


class EnvSource:
    """Can be sent to another process, and opened there."""

    def __init__(
        self, config: EnvConfig, make: Callable[[], Any] | None = None, dear_steps: bool = False
    ) -> None:
        self.config, self._dear_steps = config, dear_steps
        if make is None and config.id is None:
            raise UserError(
                "this run's env came from Python, so it has no id.\n"
                "Name one with env.id=ID, or pass env= to torchpolicy.train again."
            )
        if make is not None and not callable(make):
            raise UserError("env= takes a function that makes an env: env=lambda: MyEnv().")
        wrappers = tuple(partial(locate("env.wrappers", w), **w.options) for w in config.wrappers)
        make = make or from_id(str(config.id), config.kwargs)
        self.factory = EnvFactory(config.id or "the env", make, wrappers)

    def open(self, count: int, seed_of: Callable[[int], int]) -> BatchedEnv:
        """`count` envs, already reset. A user's vector env brings its own number of them."""
        config, name = self.config, self.factory.name
        seeds = [seed_of(row) for row in range(count)]
        env: BatchedEnv
        if config.backend == "async":
            env = SubprocessEnvs(
                name, self.factory, seeds, config.action_masks, config.log_info, self._dear_steps
            )
        elif isinstance(first := self.factory(), VectorEnv):
            seeds = [seed_of(row) for row in range(first.num_envs)]
            env = VectorEnvs(name, first, seeds, config.action_masks)
        else:
            envs = [first, *(self.factory() for _ in seeds[1:])]
            if len({id(each.unwrapped) for each in envs}) < count:
                raise UserError("env= returned the same env twice. Make a new one on each call.")
            name = config.id or type(first.unwrapped).__name__
            env = SyncEnvs(name, envs, seeds, config.action_masks, self._dear_steps)
        env.may_replay = config.replay_on_resume
        env.check()
        return env
