"""One process's work on a run: set everything up, run the loop, and report how it ended."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, cast

import torch
from threadpoolctl import threadpool_limits

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.config import trust
from torchpolicy.config.composition import Job
from torchpolicy.errors import Interrupted, UserError
from torchpolicy.experience.camera import Camera
from torchpolicy.experience.evaluation import Evaluator
from torchpolicy.files import write_atomically
from torchpolicy.processes.ranks import Ranks
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs import checkpoints, directory
from torchpolicy.runs.record import Record
from torchpolicy.seeding import Stream, derive_seed, seed_process
from torchpolicy.training import assembly, transfer
from torchpolicy.training.assessment import Assessment, Budget
from torchpolicy.training.data_parallel import DataParallel
from torchpolicy.training.loop import Loop
from torchpolicy.training.opening import shared_batch
from torchpolicy.training.resolution import Resolved, resolve
from torchpolicy.training.summary import summary

log = logging.getLogger(__name__)
_MODES = ("eager", "traced", "compiled")


def run(
    job: Job, make_env: Callable[[], Any] | None, saved: dict[str, Any] | None, ranks: Ranks
) -> Record:
    """Starts the job's run, or continues it from the checkpoint `saved`."""
    record = Record(**saved["training"]["record"]) if saved else Record()
    began, stop = time.perf_counter(), StopRequest()
    assembly.check_ranks(job, ranks)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # initial weights would otherwise depend on the machine's cores
        stack.enter_context(threadpool_limits(1, "blas"))  # NumPy's, which replays use
        stream = [] if ranks.leads else [ranks.rank]
        seed_process(derive_seed(job.config.seed, Stream.GLOBALS, *stream))
        start = ranks.broadcast(
            transfer.read_start(job.config) if ranks.leads and not saved else None
        )
        resolved = resolve(job, start, make_env, stack, saved is not None, ranks.leads)
        policy = assembly.make_policy(job, resolved, saved, start, ranks)
        config, _, source, eval_env, _ = resolved
        if config.eval.video and source is None:
            raise UserError("eval.video needs an env. Add env.id=ID, or remove it.")

        name = eval_env and eval_env.name
        subject = name if config.traits.needs_env else job.config.settings.data_source
        verb = "Resuming" if saved else "Training"
        log.info("%s %s on %s in %s", verb, config.loss.algorithm, subject, job.path)
        algorithm = assembly.make_algorithm(policy, resolved, saved, ranks, stop)
        stack.callback(algorithm.close)
        reason = algorithm.load_state(saved["training"]["algorithm"]) if saved else None
        envs = source.batches if source else []
        record.resume_env_steps += sum(ranks.gather(sum(env.replayed_steps for env in envs)))
        parallel = DataParallel(algorithm)
        if not ranks.leads:
            with stop.listening(), stop.watching(envs, save=lambda: None):
                parallel.follow()
        else:
            if reason:
                log.warning("This resume is not exact: %s. The learner is as it was.", reason)
            driven = cast(Algorithm, parallel) if ranks.size > 1 else algorithm
            loop = Loop(job, driven, None, None, record, began)
            if source is not None and eval_env is not None:
                loop.shared_env, camera = shared_batch(source, eval_env), None
                shares = loop.shared_env is not None
                if config.eval.video:
                    camera = stack.enter_context(
                        closing(Camera(policy, source, config.seed, shares))
                    )
                budget = Budget(**saved["training"].get("evaluation", {})) if saved else Budget()
                parts = Evaluator(policy, eval_env, config.seed), camera, record, budget, shares
                loop.assessment = Assessment(job.path, algorithm, *parts)
            with stop.listening():
                _lead(loop, resolved)
            parallel.release_ranks()
    stop.raise_if_stopped()
    return record


def _lead(loop: Loop, resolved: Resolved) -> None:
    job, algorithm, (config, _, source, eval_env, _) = loop.job, loop.algorithm, resolved
    setup, backend = algorithm.setup, None
    trust.remember(config, job.path)
    for name, text in job.hydra_files(config).items():
        write_atomically(job.path / ".hydra" / name, text.encode())
    (job.path / "result.json").unlink(missing_ok=True)
    if source is not None and eval_env is not None and config.traits.needs_env:
        backend = source.fast_backend(config.env.num_envs) or eval_env.backend
    about: dict[str, Any] = {"env": eval_env and eval_env.name, "backend": backend}
    about["device"] = str(setup.device)
    about |= directory.provenance() | {
        "threads": torch.get_num_threads(),
        "ranks": setup.ranks.size,
    }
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
        if error is None or isinstance(error, Interrupted):
            log.info("%s", summary(job.path, algorithm, result))

    try:
        envs = source.batches if source else []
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
