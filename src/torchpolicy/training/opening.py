"""Opens a run's first envs, and decides whether training and evaluation must share one."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torchpolicy.config.schema import Config
from torchpolicy.devices import CPU
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError, first_line
from torchpolicy.experience.collecting import needed_columns
from torchpolicy.experience.evaluation import episode_seed
from torchpolicy.fastpath import Modes
from torchpolicy.seeding import own_global_streams
from torchpolicy.spaces.columns import info_keys

log = logging.getLogger(__name__)


def open_envs(
    config: Config, make_env: Callable[[], Any] | None, stack: ExitStack, evaluates: bool
) -> tuple[EnvSource, BatchedEnv]:
    """The source of training's envs; and a batch of it for trials, and for evaluation unless that
    has a held-out env. `stack` closes it."""
    traits, needs_info = config.traits, bool(info_keys(needed_columns(config)))
    source = EnvSource(config.env, make_env, traits.costly_steps, Modes(config.compile), needs_info)
    trains_here = traits.needs_env and not traits.has_workers and config.env.backend != "async"
    source.fast_backend(config.env.num_envs)  # decided once, before any worker is given the source
    trials = config.fine_tune.trial_episodes if config.fine_tune else 0
    episodes = 0 if config.eval.env.is_held_out else config.eval.episodes
    evaluates, films = evaluates and bool(episodes or trials), bool(episodes and config.eval.video)
    # It may be a robot, or a simulator that allows one instance.
    is_single = trains_here and config.env.num_envs == 1 and source.fast_backend(1) is None
    if is_single and films:
        source.factory = source.rendering()

    def open_for_evaluation() -> BatchedEnv:
        count = min(episodes or trials or 1, config.env.num_envs)
        with own_global_streams(config.seed, CPU):
            return source.open(count, partial(episode_seed, config.seed))

    env = open_for_evaluation()
    if is_single and isinstance(env, SyncEnvs):
        stack.callback(env.close)
        first, is_costly = env.envs[0], traits.costly_steps and not source.is_stock
        if evaluates and (config.eval.every != 0 or trials) and not is_costly:
            try:
                stack.callback((env := open_for_evaluation()).close)
            except Exception as error:
                log.info(
                    "Evaluation borrows training's env, for want of a second: %s", first_line(error)
                )
        source.training_env = first
    elif evaluates or source.repeats_itself():
        stack.callback(env.close)
        if trains_here and not evaluates and isinstance(env, VectorEnvs):
            source.training_env = env.env
    else:  # only its spaces were needed
        env.close()
    is_unused = config.env.backend in ("tensor", "envpool") and config.env.backend != env.backend
    if is_unused and not traits.needs_env:
        raise UserError(
            f"env.backend={config.env.backend} has no effect with loss={config.loss.algorithm}, "
            "which only evaluates. Remove it."
        )
    return source, env


def shared_batch(source: EnvSource, eval_env: BatchedEnv) -> SyncEnvs | None:
    """Training's batch, if its one env is evaluation's too."""
    if not isinstance(eval_env, SyncEnvs) or eval_env.envs[0] is not source.training_env:
        return None
    return next((x for x in source.batches if isinstance(x, SyncEnvs) and x.borrowed), None)
