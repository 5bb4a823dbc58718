"""One process's work on a run: set everything up, run the loop, and report how it ended."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, cast

import torch

from torchpolicy import plain
from torchpolicy.algorithms.base import Algorithm
from torchpolicy.config import trust
from torchpolicy.config.composition import Job
from torchpolicy.errors import Interrupted, UserError
from torchpolicy.experience.camera import Camera
from torchpolicy.experience.evaluation import Evaluator
from torchpolicy.files import write_atomically
from torchpolicy.processes.ranks import Ranks
from torchpolicy.processes.signals import StopRequest, Watched
from torchpolicy.processes.workers import Workers
from torchpolicy.runs import checkpoints, directory
from torchpolicy.runs.record import Record
from torchpolicy.training import assembly, division, transfer
from torchpolicy.training.assessment import Assessment, Budget
from torchpolicy.training.callbacks import build_callbacks
from torchpolicy.training.data_parallel import DataParallel
from torchpolicy.training.given import Given
from torchpolicy.training.loop import Loop
from torchpolicy.training.opening import shared_batch
from torchpolicy.training.resolution import Resolved, resolve
from torchpolicy.training.summary import summary
from torchpolicy.training.trend import is_rising

log = logging.getLogger(__name__)
_MODES = ("eager", "traced", "compiled")


def run(job: Job, given: Given, saved: dict[str, Any] | None, ranks: Ranks) -> Record:
    """Starts the job's run, or continues it from the checkpoint `saved`."""
    record = Record(**saved["training"]["record"]) if saved else Record()
    began, stop = time.perf_counter(), StopRequest()
    assembly.check_ranks(job, ranks)
    with ExitStack() as stack:
        callbacks = build_callbacks(job.config, given.callbacks) if ranks.leads else []
        assembly.prepare_process(job.config.seed, ranks, stack)
        earlier = saved["training"].get("callbacks", {}) if saved else {}
        start = ranks.broadcast(
            transfer.read_start(job.config) if ranks.leads and not saved else None
        )
        resolved = resolve(job, start, given, stack, saved is not None, ranks.leads)
        policy = assembly.make_policy(job, resolved, saved, start, ranks)
        config, source, eval_env = resolved.config, resolved.source, resolved.eval_env
        if source is not None:
            source.attrs = plain.decode(earlier.get("env_attrs", {}))
        elif keys := [k for k in ("video", "stop_at", "patience") if config.eval.asks_for(k)]:
            raise UserError(f"eval.{keys[0]} needs an env. Add env.id=ID, or remove it.")

        name = eval_env and eval_env.name
        subject = name if config.traits.needs_env else job.config.settings.data_source
        verb = "Resuming" if saved else "Training"
        log.info("%s %s on %s in %s", verb, config.loss.algorithm, subject, job.path)
        has_callbacks = bool(given.callbacks or config.callbacks)
        if (count := division.count_of_workers(policy, resolved, saved, ranks, has_callbacks)) > 1:
            ranks = stack.enter_context(division.workers(count, policy, source, saved))
        algorithm = assembly.make_algorithm(policy, resolved, saved, start, ranks, stop)
        stack.callback(algorithm.close)
        reason, replayed_steps = assembly.restore(algorithm, saved)
        record.resume_env_steps += replayed_steps
        may_drift = division.may_drift(config, has_callbacks)
        parallel = DataParallel(algorithm, sends_policy=ranks.workers > 1 and may_drift)
        if not ranks.leads:
            with stop.listening(), stop.watching(source.batches if source else [], lambda: None):
                parallel.follow()
        else:
            if reason:
                log.warning("This resume is not exact: %s. The learner is as it was.", reason)
            driven = cast(Algorithm, parallel) if ranks.size > 1 else algorithm
            if lost := {*earlier.get("names", ())} - {type(x).__name__ for x in callbacks}:
                log.warning("The run goes on without its callback %s.", ", ".join(sorted(lost)))
            shared = shared_batch(source, eval_env) if source and eval_env else None
            shared = shared if algorithm.trials or not resolved.held_out else None
            budget = Budget(**saved["training"].get("evaluation", {})) if saved else Budget()
            assessment = _assessment(job, algorithm, resolved, record, budget, bool(shared), stack)
            watchers = callbacks, plain.decode(earlier.get("state", {})), given.quiet
            loop = Loop(job, driven, assessment, shared, record, began, *watchers)
            with stop.listening():
                _lead(loop, resolved, given)
            parallel.release_ranks()
    stop.raise_if_stopped()
    return record


def _assessment(
    job: Job,
    algorithm: Algorithm,
    resolved: Resolved,
    record: Record,
    budget: Budget,
    shares: bool,
    stack: ExitStack,
) -> Assessment | None:
    config, source, env = resolved.config, resolved.source, resolved.eval_env
    held_out = resolved.held_out
    if source is None or env is None:
        return None
    policy, for_trials, camera = algorithm.policy, None, None
    if held_out is not None:  # trials choose weights, so they must not see it
        for_trials = Evaluator(policy, env, config.seed) if algorithm.trials else None
        source, env = held_out
    if config.eval.video:
        camera = Camera(policy, source, config.seed, shares and not held_out)
        stack.callback(camera.close)
    evaluator = Evaluator(policy, env, config.seed)
    return Assessment(job.path, algorithm, evaluator, for_trials, camera, record, budget, shares)


def _lead(loop: Loop, resolved: Resolved, given: Given) -> None:
    job, algorithm, config = loop.job, loop.algorithm, resolved.config
    source, eval_env, held_out = resolved.source, resolved.eval_env, resolved.held_out
    setup, backend = algorithm.setup, None
    trust.remember(config, job.path)
    for name, text in job.hydra_files(config).items():
        write_atomically(job.path / ".hydra" / name, text.encode())
    (job.path / "result.json").unlink(missing_ok=True)
    if source is not None and eval_env is not None and config.traits.needs_env:
        backend = source.fast_backend(config.env.num_envs) or eval_env.backend
    about: dict[str, Any] = {"env": eval_env and eval_env.name, "backend": backend}
    about["device"] = str(setup.device)
    if names := given.names():
        about["from_python"] = names
    if held_out is not None:
        about["held_out_env"] = held_out.env.name
    about |= directory.provenance() | {
        "threads": torch.get_num_threads(),
        "ranks": setup.ranks.replicas,
    }
    if config.traits.divides_work:
        about["workers"] = setup.ranks.workers
    startup = {"startup_seconds": time.perf_counter() - loop.began}

    def conclude(error: BaseException | None) -> None:
        status = "failed" if error else "finished"
        if isinstance(error, KeyboardInterrupt) or (error is None and setup.stop.signal):
            status = "interrupted"
        try:
            if error is not None:
                loop.save_after(error)
        finally:
            result = {"status": status, **_counts(loop.record, algorithm), **about, **startup}
            if checkpoints.path_in(job.path, "latest").exists():
                directory.write_json(job.path / "result.json", result)
            loop.view.result = result
        if error is None or isinstance(error, Interrupted):
            returns = loop.returns["episode/return"], loop.returns["eval/return"]
            rising = is_rising(*returns, algorithm.steps)
            log.info("%s", summary(job.path, algorithm, result, rising))

    envs: list[Watched] = [setup.ranks] if isinstance(setup.ranks, Workers) else []
    envs += [*(source.batches if source else ()), *(held_out.source.batches if held_out else ())]
    with closing(loop.open_board()), ExitStack() as endings:
        for callback in loop.callbacks:  # each is told, even if another fails; the tracker last
            endings.callback(callback.on_end, loop.view)
        try:
            with setup.stop.watching(envs, save=lambda: conclude(Interrupted(setup.stop.signal))):
                loop.run()
        except (Exception, KeyboardInterrupt) as error:
            conclude(error)
            raise
        conclude(None)


def _counts(record: Record, algorithm: Algorithm) -> dict[str, Any]:
    counts, unit = asdict(record), algorithm.traits.unit
    steps = counts.pop("steps")
    counts = ({"env_steps": steps} if unit == "steps" else {"env_steps": 0, unit: steps}) | counts
    counts |= {f"{unit}_per_second": record.rate, "update_mode": _MODES[algorithm.mode]}
    return counts | algorithm.results()
