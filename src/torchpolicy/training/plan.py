"""Choices left to `auto`. They follow from the config, never from timings, so runs repeat."""

import math
import os

from torchpolicy.config.schema import Config
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy

# A run this long takes SB3 over half a minute, so compiling pays even with an empty cache.
UPDATES_WORTH_COMPILING = 12_000
MULTIPLICATIONS_WORTH_THREADS = 20_000_000  # in the forward pass of one update


def update_mode(policy: TorchPolicy) -> Mode:
    config = policy.config
    if config.compile is True:
        return Mode.COMPILE
    if not config.clones:
        rollouts = config.total_steps / config.rollout_size / config.workers
        if config.dynamics and config.imagination:
            rollouts = config.total_steps / config.dynamics.every * config.imagination.iterations
        # Compiling saves about as much on ten steps of acting as on one update.
        updates = rollouts * (config.epochs * config.minibatches + config.rollout_length / 10)
    else:  # and half as much on an update with no critic
        updates = config.total_steps / _rows_in_an_update(config) / 2
    # A build grows with the steps that are unrolled; convolutions gain nothing from one.
    worthwhile = updates >= UPDATES_WORTH_COMPILING * (2 if policy.is_recurrent() else 1)
    if policy.learning_mode == Mode.REPLAY and worthwhile and not policy.network.has_images:
        return Mode.COMPILE
    return policy.learning_mode


def threads(policy: TorchPolicy) -> int:
    config = policy.config
    if config.threads != "auto":
        return config.threads
    work = len(policy.updater.flat) * _rows_in_an_update(config)
    if work < MULTIPLICATIONS_WORTH_THREADS and not policy.network.has_images:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min((cores or 1) // config.workers, 8))


def _rows_in_an_update(config: Config) -> int:
    rows = config.total_steps // config.epochs if config.clones else config.rollout_size
    return min(config.minibatch_size or rows, rows)


def sequence_length(policy: TorchPolicy) -> int:
    """A divisor of the rollout's length, so that no sequence needs padding."""
    length = policy.config.rollout_length
    longest = min(length, policy.config.minibatch_size or length)
    divisors = [n for n in range(1, longest + 1) if length % n == 0]
    nearest = min(divisors, key=lambda n: (n < 8, abs(math.log(n / 32))))
    return policy.config.model.sequence_length or nearest
