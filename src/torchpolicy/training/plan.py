"""Choices left to `auto`. They follow from the config, never from timings, so runs repeat."""

import math
import os

import torch

from torchpolicy.config.schema import Config
from torchpolicy.devices import CPU
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode
from torchpolicy.hooks import Hooks
from torchpolicy.policy import TorchPolicy
from torchpolicy.processes import allotted_cores
from torchpolicy.ranks import Ranks

# A run this long takes SB3 longer than it takes us to compile with an empty cache, and train.
UPDATES_WORTH_COMPILING = 12_000
MULTIPLICATIONS_WORTH_THREADS = 100_000_000  # in the forward pass of one update
MULTIPLICATIONS_WORTH_A_GPU = 200_000_000  # where a core takes some 15 ms for the update


def update_mode(policy: TorchPolicy, ranks: int = 1) -> Mode:
    return Mode.EAGER if policy.learning_mode == Mode.EAGER else rollout_mode(policy, ranks)


def rollout_mode(policy: TorchPolicy, ranks: int = 1) -> Mode:
    """For all that does not call the loss."""
    config = policy.config
    if config.compile is True:
        return Mode.COMPILE
    if not config.clones:
        rollouts = config.total_steps / config.rollout_size / config.workers / ranks
        if config.dynamics and config.imagination:
            rollouts = config.total_steps / config.dynamics.every * config.imagination.iterations
        # Compiling saves about as much on ten steps of acting as on one update.
        updates = rollouts * (config.epochs * config.minibatches + config.rollout_length / 10)
    else:  # and half as much on an update with no critic
        updates = config.total_steps / _rows_in_an_update(config) / 2
    # A build grows with the steps that are unrolled; convolutions gain nothing from one.
    worthwhile = updates >= UPDATES_WORTH_COMPILING * (2 if policy.is_recurrent() else 1)
    if policy.acting_mode == Mode.REPLAY and worthwhile and not policy.network.has_images:
        return Mode.COMPILE
    return policy.acting_mode


def threads(policy: TorchPolicy) -> int:
    config = policy.config
    if config.threads != "auto":
        return config.threads
    if _multiplications(policy) < MULTIPLICATIONS_WORTH_THREADS and not policy.network.has_images:
        return 1
    return max(1, min(allotted_cores() // config.workers, 8))


def device(policy: TorchPolicy, ranks: Ranks) -> torch.device:
    config = policy.config
    on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks.size > 1 else 1
    name = config.device
    if name == "auto":
        pays = policy.network.has_images or _multiplications(policy) >= MULTIPLICATIONS_WORTH_A_GPU
        # Neither is tried out at the start: hooks may count their calls, and ranks go in step.
        hooked = policy.hooks and type(policy.hooks).process_gradients != Hooks.process_gradients
        untried = hooked or (ranks.size > 1 and policy.learning_mode == Mode.EAGER)
        wanted = pays and config.compile is not True and config.engine == "local" and not untried
        name = "cuda" if all(ranks.gather(wanted and _working_gpus() >= on_this_host)) else "cpu"
    chosen = torch.device(name)
    if chosen.index is not None and (ranks.size > 1 or config.engine == "ray"):
        raise UserError(f"device={name} would put every process on one GPU. Use device=cuda.")
    if chosen == CPU or config.engine == "ray":  # whose GPUs may be on other machines
        return chosen
    if not torch.cuda.is_available():
        why = "torch finds none" if torch.version.cuda else "this torch was built without CUDA"
        raise UserError(f"device={name} needs a GPU, but {why}.\nUse device=cpu.")
    if (gpus := torch.cuda.device_count()) < max(on_this_host, (chosen.index or 0) + 1):
        raise UserError(
            f"device={name} needs more than the {gpus} GPUs here.\n"
            "They are numbered from 0, and under torchrun each rank needs its own."
        )
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if ranks.size > 1 else 0
    return torch.device("cuda", chosen.index or local_rank)


def _working_gpus() -> int:
    """0 also where this build of torch has no kernels for them."""
    if not torch.cuda.is_available():
        return 0
    try:
        (torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}") + 1).item()
    except RuntimeError:
        return 0
    return torch.cuda.device_count()


def _multiplications(policy: TorchPolicy) -> int:
    return len(policy.updater.flat) * _rows_in_an_update(policy.config)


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
