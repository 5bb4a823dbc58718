"""Builds the policy and the algorithm that a config asks for."""

import logging
from pathlib import Path
from typing import Any

import torch

from torchpolicy.allocation import check_memory
from torchpolicy.config.composition import Job
from torchpolicy.data.transitions import transitions
from torchpolicy.devices import CPU, use_threads
from torchpolicy.errors import UserError, first_line
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy, spaces_of
from torchpolicy.ranks import Ranks
from torchpolicy.training import plan, transfer
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.asynchronous import Asynchronous
from torchpolicy.training.cloning import Cloning, Epochs
from torchpolicy.training.dyna import Dyna
from torchpolicy.training.gate import Gate
from torchpolicy.training.preparation import Prepared
from torchpolicy.training.ray_engine import RayWorkers
from torchpolicy.training.signals import StopRequest
from torchpolicy.training.synchronous import Synchronous

log = logging.getLogger(__name__)
Checkpoint = dict[str, Any] | None


def check_ranks(job: Job, ranks: Ranks) -> None:
    algorithm = job.config.loss.algorithm
    if ranks.size > 1 and algorithm in ("a3c", "dyna"):
        other = "; A3C spreads over machines with engine=ray" * (algorithm == "a3c")
        raise UserError(
            f"loss={algorithm} cannot run under torchrun.\nUse loss=a2c, ppo or bc{other}."
        )
    if ranks.size == 1 and any(each.startswith("rank_timeout=") for each in job.overrides):
        raise UserError("rank_timeout has no effect without torchrun. Remove it.")
    own = {"data": {"source"}, "init_from": True, "threads": True}  # these may differ by host
    ranks.check_same("config", job.config.model_dump(exclude=own))  # type: ignore[arg-type]


def make_policy(
    job: Job, prepared: Prepared, saved: Checkpoint, start: Checkpoint, ranks: Ranks
) -> TorchPolicy:
    config = transfer.fit_to_vector_env(prepared.config, prepared.eval_env, job.overrides)
    check_memory(config, prepared.spaces)
    if saved:
        transfer.check_spaces(spaces_of(saved), prepared.spaces, job.path)
        policy = TorchPolicy.from_state(saved, config)
    else:
        policy = TorchPolicy(prepared.spaces, config)
        if start is not None:
            transfer.initialize_from(policy, start, Path(str(config.init_from)))
        policy.set_weights(ranks.leaders(policy.get_weights()))
    policy.hooks, policy.updater.optimizer  # noqa: B018 - refuses bad settings now
    return policy


def make_algorithm(
    policy: TorchPolicy, prepared: Prepared, saved: Checkpoint, ranks: Ranks, stop: StopRequest
) -> tuple[Algorithm, Gate | None, torch.device]:
    dataset, source, training = prepared.dataset, prepared.source, saved and saved["training"]
    counts = (training["record"]["steps"], training["record"]["updates"]) if training else (0, 0)
    if dataset is not None and policy.config.clones:
        epochs = Epochs(dataset, policy.config, policy.is_recurrent())
        policy.reconfigure(epochs.sized(policy.config))
    config, gate, device = policy.config, None, plan.device(policy, ranks)
    use_threads(plan.threads(policy))
    ranks.configure(device, config.rank_timeout)
    if config.dynamics or (config.fine_tune and config.fine_tune.trial_episodes):
        gate = Gate(policy, training["gate"] if training else None)

    def build(device: torch.device) -> Algorithm:
        if config.loss.algorithm == "a3c":  # there, only the workers use the GPU
            assert source is not None
            engine = RayWorkers if config.engine == "ray" else Asynchronous
            return engine(policy, source, device, stop, *counts)
        if device != CPU:
            torch.cuda.set_device(device)
        policy.to(device)
        if dataset is not None and config.clones:
            return Cloning(policy, dataset, epochs, ranks, *counts)
        assert source is not None
        if config.dynamics and gate:
            stored = training["algorithm"]["replay"]["columns"] if training else None
            if dataset is not None:
                stored = transitions(dataset, policy.spaces, config.loss.predict_reward)
            weights = training["algorithm"]["dynamics"]["weights"] if training else None
            return Dyna(policy, source, gate, stored, counts[0], counts[1], weights)
        return Synchronous(policy, source, ranks, stop, *counts)

    try:
        algorithm = build(device)  # which tries out every function on the device
    except Exception as error:
        if device == CPU or config.device != "auto" or ranks.size > 1:
            raise
        log.warning("Using the CPU, since this failed on the GPU: %s", first_line(error))
        algorithm = build(device := CPU)
    own_tensor_env = source and any(getattr(x, "mode", None) == Mode.EAGER for x in source.batches)
    if device != CPU:
        log.info("Computing on %s.", device)
    elif config.compile == "auto" and (policy.learning_mode == Mode.EAGER or own_tensor_env):
        log.info("Your own code runs eagerly. If it keeps no Python state, try compile=true.")
    return algorithm, gate, device
