"""One process's work on a run: set everything up, run the loop, and report how it ended."""

import logging
import shlex
import shutil
import sysconfig
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchpolicy.config.composition import Job, quote
from torchpolicy.envs.source import EnvSource
from torchpolicy.errors import Interrupted
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy, spaces_of
from torchpolicy.runs import checkpoints, directory
from torchpolicy.runs.files import write_atomically
from torchpolicy.seeding import Stream, derive_seed, seed_globals
from torchpolicy.training import plan, transfer
from torchpolicy.training.asynchronous import Asynchronous
from torchpolicy.training.evaluation import Evaluator, episode_seed
from torchpolicy.training.filming import Camera
from torchpolicy.training.loop import Loop, Record
from torchpolicy.training.signals import StopRequest
from torchpolicy.training.synchronous import Synchronous

log = logging.getLogger(__name__)
_MODES = ("eager", "traced", "compiled")


def run(job: Job, make_env: Callable[[], Any] | None, saved: dict[str, Any] | None) -> Record:
    """Starts the job's run, or continues it from the checkpoint `saved`."""
    record = Record(**saved["training"]["record"]) if saved else Record()
    began = time.perf_counter()
    wall_origin, config, stop = began - record.wall_seconds, job.config, StopRequest()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # initial weights would otherwise depend on the machine's cores
        seed_globals(seed := derive_seed(config.seed, Stream.GLOBALS))
        torch.manual_seed(seed)
        source = EnvSource(config.env, make_env)
        count = min(config.eval.episodes, config.env.num_envs)
        eval_env = source.open(count, partial(episode_seed, config.seed))
        stack.callback(eval_env.close)
        config = transfer.fit_to_vector_env(config, eval_env, job.overrides)
        if saved:
            transfer.check_spaces(spaces_of(saved), eval_env.spaces, job.path)
            policy = TorchPolicy.from_state(saved, config)
        else:
            policy = TorchPolicy(eval_env.spaces, config)
            if config.init_from is not None:
                transfer.initialize_from(policy, Path(config.init_from))
        policy.updater.optimizer  # noqa: B018 - refuses bad settings now
        torch.set_num_threads(plan.threads(policy))
        film = None
        if config.eval.video:
            film = stack.enter_context(closing(Camera(policy, source, config.seed))).clip

        what = f"{config.loss.algorithm} on {eval_env.name}"
        log.info("%s %s in %s", "Resuming" if saved else "Training", what, job.path)
        if plan.update_mode(policy) == Mode.COMPILE:
            log.info("Compiling. The first time on a machine takes about half a minute.")
        elif config.compile == "auto" and policy.learning_mode == Mode.EAGER:
            log.info("Your own code runs eagerly. If it keeps no Python state, try compile=true.")
        kind = Asynchronous if config.loss.algorithm == "a3c" else Synchronous
        algorithm = kind(policy, source, stop, record.env_steps, record.updates)
        stack.callback(algorithm.close)
        if saved and (reason := algorithm.load_state(saved["training"]["algorithm"])):
            log.warning(
                "This resume is not exact: %s. It continues from the same learner state, "
                "with new episodes.",
                reason,
            )
        evaluator = Evaluator(policy, eval_env, config.seed)

        stack.enter_context(stop.listening())
        for name, text in job.hydra_files(config).items():
            write_atomically(job.path / ".hydra" / name, text.encode())
        (job.path / "result.json").unlink(missing_ok=True)
        about = {"update_mode": _MODES[algorithm.mode], "threads": torch.get_num_threads()}
        about |= {"startup_seconds": time.perf_counter() - began, **directory.provenance()}
        launch = {"choices": job.choices}
        loop = Loop(job.path, policy, algorithm, evaluator, film, record, stop, launch, wall_origin)
        status = "failed"
        try:
            loop.run()
            status = "interrupted" if stop.signal else "finished"
        except Exception:
            if isinstance(algorithm, Asynchronous):  # a failed worker leaves the weights whole
                algorithm.close()
                loop.save()
            raise
        finally:
            result = {"status": status, **asdict(record), **about}
            result["steps_per_second"] = record.steps_per_second
            if checkpoints.path_in(job.path, "latest").exists():
                directory.write_json(job.path / "result.json", result)
    log.info("%s", _summary(job, record, stop, has_id=config.env.id is not None))
    if stop.signal:
        raise Interrupted(stop.signal)
    return record


def _summary(job: Job, record: Record, stop: StopRequest, has_id: bool) -> str:
    where, resume = shlex.quote(str(job.path)), shlex.quote(f"resume={quote(str(job.path))}")
    lines = [
        f"\n{'Stopped and saved' if stop.signal else 'Finished'} after {record.env_steps:,} steps "
        f"in {record.wall_seconds:.1f} s ({record.steps_per_second:,.0f} steps/s in training)."
    ]
    if record.eval_return_mean is not None:
        lines.append(
            f"Evaluation return: {record.eval_return_mean:.2f} +- {record.eval_return_std:.2f} "
            f"(best {record.best_eval_return:.2f})"
        )
    lines += [f"Run: {job.path}", "", "Next:", f"  {_command('tensorboard')} --logdir {where}"]
    program = _command("torchpolicy")
    if has_id:
        longer = "" if stop.signal else f" total_steps={2 * job.config.total_steps}"
        lines += [f"  {program} train {resume}{longer}", f"  {program} evaluate {where}"]
    return "\n".join([*lines, f"  {program} export {where} --output policy.onnx"])


def _command(name: str) -> str:
    """With its folder, if this Python's copy is not the one on the PATH, as under `make train`."""
    own = Path(sysconfig.get_path("scripts"), name)
    return name if shutil.which(name) == str(own) or not own.exists() else shlex.quote(str(own))
