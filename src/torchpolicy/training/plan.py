"""Choices left to `auto`. They follow from the config, never from timings, so runs repeat."""

import math
import os
from dataclasses import replace
from itertools import pairwise

import torch

from torchpolicy.config.schema import Config
from torchpolicy.config.settings import Workload
from torchpolicy.config.targets import is_built_in
from torchpolicy.devices import CPU
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode, Modes
from torchpolicy.policy.hooks import Hooks
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.machine import allotted_cores, memory_bytes
from torchpolicy.processes.ranks import Ranks
from torchpolicy.spaces.leaves import Leaves, Spaces, categories
from torchpolicy.spaces.observations import is_image

# A run this long takes SB3 longer than it takes us to compile with an empty cache, and train.
UPDATES_WORTH_COMPILING = 12_000
MULTIPLICATIONS_FOR_EACH_THREAD = 20_000_000  # in the forward pass of one update
MOST_THREADS = 8
MULTIPLICATIONS_WORTH_A_GPU = 200_000_000  # where a core takes some 15 ms for the update


def modes(policy: TorchPolicy, ranks: int) -> Modes:
    config = policy.config
    updates = config.settings.workload(config).updates / (ranks if config.traits.needs_env else 1)
    # A build grows with the steps that are unrolled; convolutions gain nothing from one.
    enough = UPDATES_WORTH_COMPILING * (2 if policy.is_recurrent() else 1)
    return replace(policy.modes, is_long=updates >= enough and not policy.network.has_images)


def threads(policy: TorchPolicy, work: Workload, workers: int = 1) -> int:
    if policy.config.threads != "auto":
        return policy.config.threads
    worth = len(policy.updater.flat) * work.rows // workers // MULTIPLICATIONS_FOR_EACH_THREAD
    wanted = MOST_THREADS if policy.network.has_images else min(worth, MOST_THREADS)
    return max(1, min(allotted_cores() // (work.processes * workers), wanted))


def device(policy: TorchPolicy, ranks: Ranks) -> torch.device:
    config = policy.config
    if ranks.workers > 1:
        return CPU
    on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks.size > 1 else 1
    name = config.device
    if name == "auto":
        multiplications = len(policy.updater.flat) * config.settings.workload(config).rows
        pays = policy.network.has_images or multiplications >= MULTIPLICATIONS_WORTH_A_GPU
        # Neither is tried out at the start: hooks may count their calls, and ranks go in step.
        hooked = policy.hooks and type(policy.hooks).process_gradients != Hooks.process_gradients
        untried = hooked or (ranks.size > 1 and policy.modes.learning == Mode.EAGER)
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


def check_memory(config: Config, env: Spaces) -> None:
    """By a low estimate of what training takes, so that nothing that would fit is refused."""
    model, leaves = config.model, Leaves("obs", env.observation).values()
    flat = [x for x in leaves if not is_image(x, model.encoder)]
    inputs = sum(
        math.prod(x.shape) if x.is_box else int(categories(x.space)[0].sum()) for x in flat
    )
    sizes = [inputs, *(model.hidden if is_built_in(model) else ())]
    weights = 2 * sum(a * b for a, b in pairwise(sizes))
    weights += 3 * model.core_size**2 if model.core else 0
    work = config.settings.workload(config)
    weights, rollout, rows = weights + work.other_weights, work.rollout_rows, work.rows
    needs = {
        # With their gradient, the optimizer's state, and copies of those to save.
        "the networks": (7 * 4 * weights, "model.hidden"),
        "a rollout": (
            rollout * sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves),
            "rollout_length or env.num_envs",
        ),
        "an update": (2 * 4 * rows * sum(sizes), "minibatch_size or rollout_length"),
    }
    total = sum(size for size, _ in needs.values()) * (
        work.processes if config.engine == "local" else 1
    )
    memory = memory_bytes()
    if total > memory:
        part = max(needs, key=needs.__getitem__)
        raise UserError(
            f"this run needs at least {total / 2**30:,.1f} GiB of memory, most of it for {part}, "
            f"but may use only {memory / 2**30:,.1f}.\nLower {needs[part][1]}."
        )
