"""One process's work on a run: set everything up, run the loop, and report how it ended."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from torchpolicy.config import trust
from torchpolicy.config.composition import Job
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import Interrupted, UserError
from torchpolicy.ranks import Ranks
from torchpolicy.runs import checkpoints, directory
from torchpolicy.runs.files import write_atomically
from torchpolicy.seeding import Stream, derive_seed, seed_process
from torchpolicy.training import assembly, transfer
from torchpolicy.training.algorithm import Algorithm
from torchpolicy.training.data_parallel import DataParallel
from torchpolicy.training.evaluation import Budget, Evaluator
from torchpolicy.training.filming import Camera
from torchpolicy.training.loop import Loop, Record
from torchpolicy.training.preparation import prepare
from torchpolicy.training.signals import StopRequest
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
        start = ranks.leaders(
            transfer.read_start(job.config) if ranks.leads and not saved else None
        )
        config = job.config if saved else transfer.adapt_to_start(job, start, make_env is not None)
        prepared = prepare(config, make_env, stack, saved is not None, job.trusts, ranks.leads)
        policy = assembly.make_policy(job, prepared, saved, start, ranks)
        camera, eval_env, source = None, prepared.eval_env, prepared.source
        if config.eval.video and source is None:
            raise UserError("eval.video needs an env. Add env.id=ID, or remove it.")

        subject = eval_env and eval_env.name
        subject = config.data.source if config.data and config.clones else subject
        verb = "Resuming" if saved else "Training"
        log.info("%s %s on %s in %s", verb, config.loss.algorithm, subject, job.path)
        algorithm, gate, device = assembly.make_algorithm(policy, prepared, saved, ranks, stop)
        stack.callback(algorithm.close)
        algorithm = DataParallel(algorithm, ranks, stop) if ranks.size > 1 else algorithm
        reason = algorithm.load_state(saved["training"]["algorithm"]) if saved else None
        record.resume_env_steps += algorithm.replayed_steps
        envs = source.batches if source else []
        if isinstance(algorithm, DataParallel) and not ranks.leads:
            with stop.listening(), stop.watching(envs, save=lambda: None):
                algorithm.follow()
            stop.raise_if_stopped()
            return record
        if reason:
            log.warning("This resume is not exact: %s. The learner is as it was.", reason)
        if config.eval.video and source is not None:
            camera = stack.enter_context(
                closing(Camera(policy, source, config.seed, prepared.shares_env))
            )
        evaluator = None if eval_env is None else Evaluator(policy, eval_env, config.seed)
        borrowed = [x for x in envs if isinstance(x, SyncEnvs) and x.borrowed]
        shared = borrowed[-1] if prepared.shares_env else None
        budget = Budget(**saved["training"].get("evaluation", {})) if saved else Budget()

        stack.enter_context(stop.listening())
        trust.remember(policy.config, job.path)
        for name, text in job.hydra_files(policy.config).items():
            write_atomically(job.path / ".hydra" / name, text.encode())
        (job.path / "result.json").unlink(missing_ok=True)
        about = {"threads": torch.get_num_threads(), "device": str(device), "ranks": ranks.size}
        about |= {"env": eval_env and eval_env.name, "backend": prepared.backend}
        about |= {"startup_seconds": time.perf_counter() - began, **directory.provenance()}
        loop = Loop(
            job, policy, algorithm, evaluator, camera, gate, shared, record, budget, stop, began
        )

        def conclude(error: BaseException | None) -> None:
            stopped = isinstance(error, KeyboardInterrupt) or (error is None and stop.signal)
            status = "interrupted" if stopped else "failed" if error else "finished"
            try:
                if error is not None:
                    loop.salvage(error)
            finally:
                result = {"status": status, **_counts(record, algorithm), **about}
                result["update_mode"] = _MODES[algorithm.mode]
                result |= {"released_at_step": gate.released_at} if gate else {}
                if checkpoints.path_in(job.path, "latest").exists():
                    directory.write_json(job.path / "result.json", result)
            if error is None or isinstance(error, Interrupted):
                log.info("%s", summary(job.path, policy.config, result))

        try:
            with stop.watching(envs, save=lambda: conclude(Interrupted(stop.signal))):
                loop.run()
        except (Exception, KeyboardInterrupt) as error:
            conclude(error)
            raise
        conclude(None)
        if isinstance(algorithm, DataParallel):
            algorithm.dismiss()
    stop.raise_if_stopped()
    return record


def _counts(record: Record, algorithm: Algorithm) -> dict[str, Any]:
    counts = asdict(record)
    counted = "env_steps" if algorithm.unit == "steps" else algorithm.unit
    counts = {"env_steps": 0, counted: counts.pop("steps"), **counts}
    return counts | {f"{algorithm.unit}_per_second": record.rate} | algorithm.results()
