"""Builds the policy and the algorithm that a config asks for."""

import logging
from pathlib import Path
from typing import Any

import torch

from torchpolicy.config.composition import Job
from torchpolicy.data.transitions import transitions
from torchpolicy.devices import CPU
from torchpolicy.errors import UserError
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
    if saved:
        transfer.check_spaces(spaces_of(saved), prepared.spaces, job.path)
        policy = TorchPolicy.from_state(saved, config)
    else:
        policy = TorchPolicy(prepared.spaces, config)
        if start is not None:
            transfer.initialize_from(policy, start, Path(str(config.init_from)))
        policy.set_weights(ranks.leaders(policy.get_weights()))
    policy.updater.optimizer  # noqa: B018 - refuses bad settings now
    return policy


def make_algorithm(
    policy: TorchPolicy, prepared: Prepared, saved: Checkpoint, ranks: Ranks, stop: StopRequest
) -> tuple[Algorithm, Gate | None, torch.device]:
    dataset, source, training = prepared.dataset, prepared.source, saved and saved["training"]
    counts = (training["record"]["steps"], training["record"]["updates"]) if training else (0, 0)
    if dataset is not None and policy.config.clones:
        epochs = Epochs(dataset, policy.config, policy.is_recurrent())
        policy.reconfigure(epochs.sized(policy.config))
    config, gate, device = policy.config, None, _place(policy, ranks)
    if config.dynamics or (config.fine_tune and config.fine_tune.trial_episodes):
        gate = Gate(policy, training["gate"] if training else None)

    if dataset is not None and config.clones:
        return Cloning(policy, dataset, epochs, ranks, *counts), gate, device
    assert source is not None
    if config.dynamics and gate:
        stored = training["algorithm"]["replay"]["columns"] if training else None
        if dataset is not None:
            stored = transitions(dataset, policy.spaces, config.loss.predict_reward)
        return Dyna(policy, source, gate, stored, *counts), gate, device
    if config.loss.algorithm == "a3c":
        engine = RayWorkers if config.engine == "ray" else Asynchronous
        return engine(policy, source, device, stop, *counts), gate, device
    return Synchronous(policy, source, ranks, stop, *counts), gate, device


def _place(policy: TorchPolicy, ranks: Ranks) -> torch.device:
    config, device = policy.config, plan.device(policy, ranks)
    torch.set_num_threads(plan.threads(policy))
    if device != CPU and config.loss.algorithm != "a3c":  # there, only the workers use the GPU
        torch.cuda.set_device(device)
        policy.to(device)
    ranks.configure(device, config.rank_timeout)
    if device != CPU:
        log.info("Computing on %s.", device)
    elif config.compile == "auto" and policy.learning_mode == Mode.EAGER:
        log.info("Your own code runs eagerly. If it keeps no Python state, try compile=true.")
    return device
