"""The env that a run is judged on, where that is not the one that it trains in."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torchpolicy.config.schema import Config
from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import UserError
from torchpolicy.experience.evaluation import episode_seed
from torchpolicy.fastpath import Modes
from torchpolicy.seeding import own_global_streams
from torchpolicy.spaces.leaves import Spaces
from torchpolicy.training.given import Given
from torchpolicy.training.transfer import misfit


class HeldOut(NamedTuple):
    source: EnvSource
    env: BatchedEnv


def function_of(config: Config, given: Given) -> Callable[[], Any] | None:
    """What makes evaluation's env, unless an id does."""
    settings = config.eval.env
    if settings.from_python and given.eval_env is None:
        raise UserError(
            "this run's held-out env came from Python.\nPass eval_env= to torchpolicy.train again."
        )
    make = given.eval_env or (None if settings.id else given.env)
    if make is not None and settings.kwargs:
        raise UserError(
            "eval.env.kwargs has no effect on an env from Python.\n"
            "Pass eval_env= a function that makes the held-out env."
        )
    return make


def open_held_out(
    config: Config, given: Given, training: EnvSource | None, spaces: Spaces, stack: ExitStack
) -> HeldOut:
    settings, make = config.eval.env.over(config.env), function_of(config, given)
    if settings.id is None and make is None:
        raise UserError("the held-out env has no id.\nAdd eval.env.id=ID.")
    try:
        source = EnvSource(settings, make, modes=Modes(config.compile))
        if training is not None and config.traits.needs_env:
            source.made = training.made  # so that one instance cannot serve as both
        with own_global_streams(config.seed, CPU):
            count = min(config.eval.episodes, config.env.num_envs)
            stack.callback((env := source.open(count, partial(episode_seed, config.seed))).close)
    except UserError as error:
        raise UserError(f"the held-out env (eval.env) cannot be used: {error}") from error
    if difference := misfit(spaces, env.spaces, any_bounds=True):
        raise UserError(
            f"the held-out env does not fit training's: {difference}.\n"
            "Check eval.env.id, eval.env.kwargs and eval.env.wrappers."
        )
    return HeldOut(source, env)
