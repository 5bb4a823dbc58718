"""Builds the policy and the algorithm that a resolved config asks for."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.config.composition import Job
from torchpolicy.devices import CPU, use_threads
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.errors import UserError, first_line
from torchpolicy.fastpath import Mode
from torchpolicy.policy.policy import TorchPolicy, spaces_of
from torchpolicy.processes.ranks import Ranks
from torchpolicy.processes.signals import StopRequest
from torchpolicy.seeding import Stream, derive_seed, seed_process
from torchpolicy.training import plan, transfer
from torchpolicy.training.resolution import Resolved

log = logging.getLogger(__name__)
Checkpoint = dict[str, Any] | None


def check_ranks(job: Job, ranks: Ranks) -> None:
    config = job.config
    if ranks.size > 1 and not config.traits.data_parallel:
        fix = (
            "Spread it with engine=ray" if config.traits.has_workers else "Use loss=a2c, ppo or bc"
        )
        raise UserError(f"loss={config.loss.algorithm} cannot run under torchrun.\n{fix}.")
    if ranks.size == 1 and any(each.startswith("rank_timeout=") for each in job.overrides):
        raise UserError("rank_timeout has no effect without torchrun. Remove it.")
    own = {"data": {"source"}, "init_from": True, "threads": True}  # these may differ by host
    ranks.check_same("config", config.model_dump(exclude=own))  # type: ignore[arg-type]


def prepare_process(seed: int, ranks: Ranks, stack: ExitStack) -> None:
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)  # initial weights would otherwise depend on the machine's cores
    stack.enter_context(threadpool_limits(1, "blas"))  # NumPy's, which replays use
    seed_rank(seed, ranks)


def seed_rank(seed: int, ranks: Ranks) -> None:
    seed_process(derive_seed(seed, Stream.GLOBALS, *([] if ranks.leads else [ranks.rank])))


def make_policy(
    job: Job, resolved: Resolved, saved: Checkpoint, start: Checkpoint, ranks: Ranks
) -> TorchPolicy:
    config = resolved.config
    plan.check_memory(config, resolved.spaces)
    if saved:
        transfer.check_spaces(spaces_of(saved), resolved.spaces, job.path)
        newest = saved["training"].get("newest", saved["weights"])
        policy = TorchPolicy.from_state(saved | {"weights": newest}, config)
    else:
        policy = TorchPolicy(resolved.spaces, config)
        if start is not None:
            transfer.initialize_from(policy, start, Path(str(config.init_from)))
        policy.set_weights(ranks.broadcast(policy.get_weights()))
    policy.has_critic = config.traits.trains_critic
    policy.hooks, policy.updater.optimizer  # noqa: B018 - refuses bad settings now
    return policy


def make_algorithm(
    policy: TorchPolicy,
    resolved: Resolved,
    saved: Checkpoint,
    start: Checkpoint,
    ranks: Ranks,
    stop: StopRequest,
) -> Algorithm:
    config, source, modes = policy.config, resolved.source, plan.modes(policy, ranks.replicas)
    setup = Setup(policy, source, modes, resolved.dataset, plan.device(policy, ranks), ranks, stop)
    setup.expert = resolved.expert
    setup.stream = () if ranks.leads or ranks.workers > 1 else (ranks.rank,)
    if start and not start["has_critic"]:
        setup.start = start.get("training", {}).get("algorithm")
    if saved:
        setup.steps = saved["training"]["record"]["steps"]
        setup.saved = saved["training"]["algorithm"]
        if not ranks.were_saved_in(setup.saved):
            setup.stream += (setup.steps,)  # new episodes, which must not repeat the first ones
    use_threads(plan.threads(policy, config.settings.workload(config), ranks.workers))
    ranks.configure(setup.device, config.rank_timeout)
    try:
        algorithm = _build(setup)  # which tries out every function on the device
    except Exception as error:
        if setup.device == CPU or config.device != "auto" or ranks.size > 1:
            raise
        log.warning("Using the CPU, since this failed on the GPU: %s", first_line(error))
        setup.device = CPU
        algorithm = _build(setup)
    envs = source.batches if source else []
    users_env = any(isinstance(env, TensorEnvs) and env.is_users for env in envs)
    if ranks.workers > 1:
        log.info("%d workers share the work.", ranks.workers)
    if setup.device != CPU:
        log.info("Computing on %s.", setup.device)
    elif config.compile == "auto" and (modes.learning == Mode.EAGER or users_env):
        log.info("Your own code runs eagerly. If it keeps no Python state, try compile=true.")
    return algorithm


def restore(algorithm: Algorithm, saved: Checkpoint) -> tuple[str | None, int]:
    """Why it does not go on exactly, if it does not; and the real steps that this took."""
    reason = algorithm.load_state(saved["training"]["algorithm"]) if saved else None
    if (source := algorithm.setup.source) is not None:
        source.set_pending_attrs(algorithm.seed(Stream.ENVS, algorithm.steps, 0))
    steps = sum(env.replayed_steps for env in (source.batches if source else ()))
    return reason, sum(algorithm.setup.ranks.gather(steps))


def _build(setup: Setup) -> Algorithm:
    config, source = setup.policy.config, setup.source
    opened = len(source.batches) if source else 0
    try:
        if not config.traits.has_workers:  # or only they use the GPU
            if setup.device != CPU:
                torch.cuda.set_device(setup.device)
            setup.policy.to(setup.device)
        algorithm: Algorithm = config.algorithm(setup)
    except BaseException:
        if source is not None:
            source.close_from(opened)
        raise
    return algorithm
