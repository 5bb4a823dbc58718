"""One process's work on a run: set everything up, run the loop, and report how it ended."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from torchpolicy.config.composition import Job
from torchpolicy.data.transitions import transitions
from torchpolicy.errors import Interrupted, UserError
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy, spaces_of
from torchpolicy.runs import checkpoints, directory
from torchpolicy.runs.files import write_atomically
from torchpolicy.seeding import Stream, derive_seed, seed_globals
from torchpolicy.training import plan, transfer
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.asynchronous import Asynchronous
from torchpolicy.training.cloning import Cloning, Epochs
from torchpolicy.training.dyna import Dyna
from torchpolicy.training.evaluation import Evaluator
from torchpolicy.training.filming import Camera
from torchpolicy.training.gate import Gate
from torchpolicy.training.loop import Loop, Record
from torchpolicy.training.preparation import Prepared, prepare
from torchpolicy.training.signals import StopRequest
from torchpolicy.training.summary import summary
from torchpolicy.training.synchronous import Synchronous

log = logging.getLogger(__name__)
_MODES = ("eager", "traced", "compiled")


def run(job: Job, make_env: Callable[[], Any] | None, saved: dict[str, Any] | None) -> Record:
    """Starts the job's run, or continues it from the checkpoint `saved`."""
    record = Record(**saved["training"]["record"]) if saved else Record()
    began, stop = time.perf_counter(), StopRequest()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # initial weights would otherwise depend on the machine's cores
        seed_globals(seed := derive_seed(job.config.seed, Stream.GLOBALS))
        torch.manual_seed(seed)
        start = None if saved else transfer.read_start(job.config)
        config = job.config if saved else transfer.adapt_to_start(job, start, make_env is not None)
        prepared = prepare(config, make_env, stack, resuming=saved is not None)
        policy = _policy(job, prepared, saved, start)
        film, eval_env = None, prepared.eval_env
        if config.eval.video:
            if prepared.source is None:
                raise UserError("eval.video needs an env. Add env.id=ID, or remove it.")
            film = stack.enter_context(closing(Camera(policy, prepared.source, config.seed))).clip

        subject = (
            config.data.source if config.data and config.clones else eval_env and eval_env.name
        )
        verb = "Resuming" if saved else "Training"
        log.info("%s %s on %s in %s", verb, config.loss.algorithm, subject, job.path)
        gate, tuning = None, policy.config.fine_tune
        if config.dynamics or (tuning and tuning.trial_episodes):
            gate = Gate(policy, saved["training"]["gate"] if saved else None)
        algorithm = _algorithm(policy, prepared, gate, stop, record, saved)
        stack.callback(algorithm.close)
        if saved and (reason := algorithm.load_state(saved["training"]["algorithm"])):
            log.warning(
                "This resume is not exact: %s. It continues from the same learner state, "
                "with new episodes.",
                reason,
            )
        record.resume_env_steps += algorithm.replayed_steps
        evaluator = None if eval_env is None else Evaluator(policy, eval_env, config.seed)

        stack.enter_context(stop.listening())
        for name, text in job.hydra_files(policy.config).items():
            write_atomically(job.path / ".hydra" / name, text.encode())
        (job.path / "result.json").unlink(missing_ok=True)
        about = {"update_mode": _MODES[algorithm.mode], "threads": torch.get_num_threads()}
        about |= {"startup_seconds": time.perf_counter() - began, **directory.provenance()}
        launch, wall_origin = {"choices": job.choices}, began - record.wall_seconds
        loop = Loop(
            job.path, policy, algorithm, evaluator, film, gate, record, stop, launch, wall_origin
        )
        status = "failed"
        try:
            loop.run()
            status = "interrupted" if stop.signal else "finished"
        except Exception:
            if algorithm.salvage():
                loop.save()
            raise
        finally:
            result = {"status": status, **_counts(record, algorithm), **about}
            if checkpoints.path_in(job.path, "latest").exists():
                directory.write_json(job.path / "result.json", result)
    log.info("%s", summary(job.path, policy.config, result))
    if stop.signal:
        raise Interrupted(stop.signal)
    return record


def _policy(
    job: Job, prepared: Prepared, saved: dict[str, Any] | None, start: dict[str, Any] | None
) -> TorchPolicy:
    config = transfer.fit_to_vector_env(prepared.config, prepared.eval_env, job.overrides)
    if saved:
        transfer.check_spaces(spaces_of(saved), prepared.spaces, job.path)
        policy = TorchPolicy.from_state(saved, config)
    else:
        policy = TorchPolicy(prepared.spaces, config)
        if start is not None:
            transfer.initialize_from(policy, start, Path(str(config.init_from)))
    policy.updater.optimizer  # noqa: B018 - refuses bad settings now
    return policy


def _algorithm(
    policy: TorchPolicy,
    prepared: Prepared,
    gate: Gate | None,
    stop: StopRequest,
    record: Record,
    saved: dict[str, Any] | None,
) -> Algorithm:
    dataset, counts = prepared.dataset, (record.steps, record.updates)
    if dataset is not None and policy.config.clones:
        epochs = Epochs(dataset, policy.config, policy.is_recurrent())
        policy.reconfigure(epochs.sized(policy.config))
    torch.set_num_threads(plan.threads(policy))
    if plan.update_mode(policy) == Mode.COMPILE:
        log.info("Compiling. The first time on a machine takes about half a minute.")
    elif policy.config.compile == "auto" and policy.learning_mode == Mode.EAGER:
        log.info("Your own code runs eagerly. If it keeps no Python state, try compile=true.")
    if dataset is not None and policy.config.clones:
        return Cloning(policy, dataset, epochs, *counts)
    assert prepared.source is not None
    if policy.config.loss.algorithm == "dyna":
        assert gate is not None
        stored = saved["training"]["algorithm"]["replay"]["columns"] if saved else None
        if dataset is not None:
            stored = transitions(dataset, policy.spaces, policy.config.loss.predict_reward)
        return Dyna(policy, prepared.source, gate, stored, *counts)
    kind = Asynchronous if policy.config.loss.algorithm == "a3c" else Synchronous
    return kind(policy, prepared.source, stop, *counts)


def _counts(record: Record, algorithm: Algorithm) -> dict[str, Any]:
    counts = asdict(record)
    counted = "env_steps" if algorithm.unit == "steps" else algorithm.unit
    counts = {"env_steps": 0, counted: counts.pop("steps"), **counts}
    return counts | {f"{algorithm.unit}_per_second": record.rate} | algorithm.results()
