"""How many `workers` divide a run, and what each of them does."""

import logging
import multiprocessing
import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torchpolicy.config import targets
from torchpolicy.config.schema import Config
from torchpolicy.config.settings import BUILT_IN
from torchpolicy.devices import CPU
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import UserError
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.machine import allotted_cores, memory_bytes
from torchpolicy.processes.ranks import ALONE, Ranks
from torchpolicy.processes.signals import StopRequest
from torchpolicy.processes.workers import Workers
from torchpolicy.training import assembly, plan
from torchpolicy.training.assembly import Checkpoint
from torchpolicy.training.data_parallel import DataParallel
from torchpolicy.training.resolution import Resolved

MOST_WORKERS, ENVS_FOR_EACH, ROWS_FOR_EACH = 8, 4, 64
SECONDS_WORTH_WORKERS = 30  # starting one takes about 5
MULTIPLICATIONS_WORTH_WORKERS = 15_000_000  # in the forward pass of one update
# Rough costs on one core: an env's step, and one weight for one row of one epoch.
STEP_SECONDS = {"tensor": 1e-6, "simple": 15e-6, "physics": 80e-6}
WEIGHT_SECONDS = 2e-10


def count_of_workers(
    policy: TorchPolicy, resolved: Resolved, saved: Checkpoint, ranks: Ranks, has_callbacks: bool
) -> int:
    config = policy.config
    asked = getattr(config.settings, "workers", 1) if config.traits.divides_work else 1
    if asked == 1:
        return 1
    obstacle = _obstacle(policy, resolved, ranks)
    if asked != "auto":
        if asked > (envs := config.env.num_envs):
            obstacle = f"there are only {envs} envs.\nLower workers, or raise env.num_envs"
        if obstacle:
            raise UserError(f"workers={asked} is not possible, since {obstacle}.")
        return int(asked)
    assert resolved.source is not None
    if obstacle or has_callbacks or not _is_all_built_in(policy, resolved.source):
        return 1
    if saved:  # as many as before, so that it goes on exactly
        before: int = saved["training"]["algorithm"].get("workers", 1)
        return min(before, _room())
    return _count_that_pays(policy, resolved.source)


def _obstacle(policy: TorchPolicy, resolved: Resolved, ranks: Ranks) -> str | None:
    config = policy.config
    if ranks.size > 1:
        return "torchrun has started several processes already.\nRemove it"
    if resolved.eval_env is not None and resolved.eval_env.backend == "vector":
        return "a vector env cannot be divided.\nPass a function that makes one env"
    if config.env.backend == "async":
        return "the envs have processes of their own.\nRemove it, or env.backend=async"
    if multiprocessing.current_process().daemon:
        return "a daemonic process may start no other.\nUse concurrent.futures, or remove it"
    overrules_device = config.settings.workers != "auto" and config.device == "auto"
    if not overrules_device and plan.device(policy, ranks) != CPU:
        return "they compute on the CPU.\nRemove it, or use device=cpu"
    return None


def _is_all_built_in(policy: TorchPolicy, source: EnvSource) -> bool:
    """A user's code would see fewer rows, and other processes' copies of its globals."""
    config = policy.config
    parts = config.model, config.model.distribution, config.loss, config.settings.postprocess
    is_ours = config.loss.algorithm in BUILT_IN and all(map(targets.is_built_in, parts))
    is_stock = source.is_stock and config.optimizer.target.startswith("torch.optim.")
    # A wrapper may write files, and every worker's would be the same ones.
    return is_ours and is_stock and not (config.hooks or config.env.wrappers)


def _count_that_pays(policy: TorchPolicy, source: EnvSource) -> int:
    config, backend = policy.config, source.fast_backend(policy.config.env.num_envs)
    uses_cores = backend == "envpool" or policy.network.has_images
    if uses_cores or config.threads != "auto":
        return 1
    step = STEP_SECONDS[backend or ("physics" if source.is_physics else "simple")]
    learning = config.settings.epochs * len(policy.updater.flat) * WEIGHT_SECONDS
    rows, envs = config.settings.workload(config).rows, config.env.num_envs
    # Otherwise most of the time goes on calls, which every worker makes as often.
    divides = source.is_physics or rows * len(policy.updater.flat) >= MULTIPLICATIONS_WORTH_WORKERS
    if not divides or config.total_steps * (step + learning) < SECONDS_WORTH_WORKERS:
        return 1
    return max(min(_room(), MOST_WORKERS, envs // ENVS_FOR_EACH, rows // ROWS_FOR_EACH), 1)


def _room() -> int:
    """For how many processes like this one the machine has cores, and twice the memory."""
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(min(allotted_cores(), os.cpu_count() or 1, memory_bytes() // (2 * size)), 1)


def may_drift(config: Config, has_callbacks: bool) -> bool:
    """Whether a user's code could change one worker's policy, and not the others' alike."""
    postprocess = getattr(config.settings, "postprocess", None)
    return has_callbacks or config.hooks is not None or not targets.is_built_in(postprocess)


@contextmanager
def workers(
    count: int, policy: TorchPolicy, source: EnvSource | None, saved: Checkpoint
) -> Iterator[Workers]:
    state = policy.state()
    state["config"] |= {"callbacks": [], "tracker": None}
    training = saved and {"training": saved["training"]}
    work = partial(_assist, targets.objects_in(state["config"]), state, source, training)
    with Workers.started(count, work) as ranks:
        yield ranks


def _assist(
    objects: dict[str, Any],
    state: dict[str, Any],
    source: EnvSource | None,
    saved: Checkpoint,
    ranks: Workers,
) -> None:
    logging.disable(logging.WARNING)  # rank 0 says the same
    targets.OBJECTS.update(objects)
    with ExitStack() as stack:
        # As rank 0 built it, since a model may draw what it does not save.
        assembly.prepare_process(state["config"]["seed"], ALONE, stack)
        policy = TorchPolicy.from_state(state)
        assembly.seed_rank(policy.config.seed, ranks)
        resolved = Resolved(policy.config, policy.spaces, source)
        algorithm = assembly.make_algorithm(policy, resolved, saved, None, ranks, StopRequest())
        stack.callback(algorithm.close)
        assembly.restore(algorithm, saved)
        DataParallel(algorithm).follow()
