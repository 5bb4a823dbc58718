"""From overrides to a run, through Hydra's command line or from Python."""

import argparse
import os
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from traceback import extract_tb, format_exc
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchpolicy.config import composition, resuming
from torchpolicy.config.flat import flatten
from torchpolicy.config.hydra_errors import explained
from torchpolicy.config.job_names import as_typed
from torchpolicy.config.references import hidden
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.errors import UserError
from torchpolicy.processes import sweep_signals
from torchpolicy.runs import checkpoints, directory
from torchpolicy.runs.listing import find_runs, read_run
from torchpolicy.training import sweeps
from torchpolicy.training.given import NOTHING, Given

_SWEEP_FLAGS = {"-m", "--multirun"}
_ONE_AT_A_TIME = threading.RLock()  # Hydra, the log and the global generators are per process
Outcome = tuple[Path, float | None]  # the run directory, and the final evaluation return


def train_from_command_line(arguments: list[str]) -> None:
    if resuming.run_named_in(arguments) and not _SWEEP_FLAGS & set(arguments):
        # Hydra would check the overrides against the default config, not against the run's own.
        _resume(arguments, NOTHING)
        return
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print our errors itself
    # Hydra's parser cannot take this flag between overrides.
    sys.argv[1:] = sorted(map(_with_home, arguments), key=lambda each: each not in _SWEEP_FLAGS)
    composition.register()
    flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_argument("--config-dir", "-cd", nargs="?")
    try:
        with (
            explained(arguments, flags.parse_known_args(arguments)[0].config_dir),
            # Hydra 1.3 gives argparse a help text that is no string, which this would refuse.
            mock.patch.object(argparse.ArgumentParser, "_check_help", create=True),
        ):
            hydra.main(str(composition.CONF), "config", version_base="1.3")(_hydra_task)()
    except OSError as error:
        if not any(
            "hydra" in x.filename and "mkdir" in (x.line or "")
            for x in extract_tb(error.__traceback__)
        ):
            raise
        raise directory.unwritable(error) from None
    finally:
        while sweeps.searches:
            _count_failed_trials(sweeps.searches.pop())


def _with_home(argument: str) -> str:
    """A shell leaves a ~ after the sign as it is."""
    match = re.fullmatch(r"""(hydra\.(?:run|sweep)\.dir)=['"]?(~.*?)['"]?""", argument)
    if match is None:
        return argument
    return f"{match[1]}={composition.quote(os.path.expanduser(match[2]))}"


def _count_failed_trials(folder: Path) -> None:
    """Optuna goes on past them, and its own last lines name only the best."""
    with suppress(UserError):  # none was started
        trials = find_runs(folder)
        if failed := [trial for trial in trials if trial.status == "failed"]:
            first = f"The first was {failed[0].path}: {failed[0].reason}"
            print(f"{len(failed)} of {len(trials)} trials failed. {first}", file=sys.stderr)


def train_from_overrides(
    overrides: Sequence[str], given: Given, config_dir: str | PathLike[str] | None
) -> Path:
    overrides = [_with_home(each) for each in overrides]
    with _ONE_AT_A_TIME:
        if resuming.run_named_in(overrides):
            return _resume(overrides, given)[0]
        with composition.hydra_context(), explained(overrides, config_dir):
            cfg, settings = composition.compose(overrides, config_dir)
            if settings.mode == RunMode.MULTIRUN:
                raise UserError(
                    "these overrides describe a sweep.\nRun it with `torchpolicy train`."
                )
            from_python = given.env is not None, given.eval_env is not None
            job = composition.make_job(cfg, settings, Path(settings.run.dir), *from_python)
        return _start(job, given)[0]


def _hydra_task(cfg: DictConfig) -> float | None:
    """Returns the final evaluation return, for sweepers to maximise."""
    with sweep_signals.as_a_job():
        return _run_job(cfg)


def _run_job(cfg: DictConfig) -> float | None:
    settings: Any = HydraConfig.get()
    path, overrides = Path(settings.runtime.output_dir), as_typed(settings.overrides.task)
    if settings.runtime.cwd not in sys.path:  # a launcher's process may have started elsewhere
        sys.path.append(settings.runtime.cwd)
    try:
        if cfg.get("resume"):
            return _resume(overrides, NOTHING)[1]
        # A sweep's job keeps even an early error in its log, since other jobs' output buries it.
        early_log = path if settings.mode == RunMode.MULTIRUN else None
        with directory.logging_to(early_log), explained(overrides):
            job = composition.make_job(cfg, settings, path, env_from_python=False)
        if _was_requeued(job, settings):
            return _resume([f"resume={path}", f"trust={job.trusts}"], NOTHING)[1]
        return _start(job, NOTHING, keep_log=settings.mode == RunMode.MULTIRUN)[1]
    except Exception as error:
        if settings.mode == RunMode.MULTIRUN:
            print(hidden(f"The job in {path} failed: {error}"), file=sys.stderr)
            if hidden(text := format_exc()) != text:  # a launcher may write it to a file
                raise UserError(hidden(str(error))) from None
        elif isinstance(error, UserError):
            error.exit()  # here, or Hydra would put a line of its own first
        raise
    finally:
        with suppress(OSError):  # Hydra has made it, but only an empty one goes
            path.rmdir()


def _was_requeued(job: composition.Job, settings: Any) -> bool:
    """Whether a scheduler is starting the same job again, in the folder of its unfinished run."""
    by_submitit = "submitit" in settings.launcher._target_ and settings.mode == RunMode.MULTIRUN
    if not (by_submitit or int(os.environ.get("SLURM_RESTART_COUNT") or 0)):
        return False
    if not checkpoints.path_in(job.path, "latest").exists():
        return False
    run, overrides = read_run(job.path), (job.path / ".hydra/overrides.yaml").read_text()
    return run.status != "finished" and overrides == OmegaConf.to_yaml(job.overrides)


def _start(job: composition.Job, given: Given, keep_log: bool = False) -> Outcome:
    # Not sooner: the process that launches a sweep's jobs should not wait for torch.
    from torchpolicy.processes.ranks import Ranks
    from torchpolicy.training.run import run

    ranks = Ranks.join()
    if not ranks.leads:
        path = ranks.broadcast(job.path)
        with suppress(OSError):  # Hydra has made one for each rank
            job.path.rmdir()
        return path, run(job, given, None, ranks).eval_return_mean
    was_empty = not (
        os.path.isdir(job.path) and os.access(job.path, os.R_OK) and os.listdir(job.path)
    )
    with directory.claim(job.path, resuming=False):
        try:
            with directory.logging_to(job.path, given.quiet):
                return ranks.broadcast(job.path), run(job, given, None, ranks).eval_return_mean
        except (UserError, KeyboardInterrupt):
            if was_empty and not keep_log:
                directory.discard_if_unstarted(job.path)
            raise


def _resume(overrides: list[str], given: Given) -> Outcome:
    from torchpolicy.processes.ranks import Ranks
    from torchpolicy.training.run import run

    ranks, saved = Ranks.join(), {}
    path = Path(str(resuming.run_named_in(overrides))).expanduser().absolute()
    if path.is_file():
        raise UserError(f"resume takes a run directory.\nTo start from {path}, use init_from.")
    with ExitStack() as stack:
        if ranks.leads:  # only its host needs to have the run
            file = checkpoints.find(path)
            stack.enter_context(directory.claim(path, resuming=True))
            saved = checkpoints.read(file, whole=True)
        saved = ranks.broadcast(saved)
        if "training" not in saved:
            raise UserError(f"{path} holds a policy but no run.\nUse init_from={path}.")
        if given.eval_env is not None and not parse(saved["config"]).eval.env.from_python:
            raise UserError("eval_env= cannot be added when a run is resumed. Remove it.")
        if given.env is not None and saved["config"]["env"]["id"] is not None:
            raise UserError("env= has no effect: the run's env comes from its env.id. Remove it.")
        origin = Origin.of_run(path, resuming.is_trusted(overrides))
        choices = saved["training"]["choices"]
        job = resuming.make_job(saved["config"], choices, overrides, path, origin)
        record, budget = saved["training"]["record"], job.config.settings.length
        before = flatten(saved["config"])[budget] or 1
        length = flatten(job.config.to_dict())[budget] or before
        total = saved["config"]["total_steps"] * length // before
        if record["steps"] >= total and job.overrides:
            raise UserError(
                f"{job.overrides[0]} has no effect: the run has used up its {budget}.\n"
                f"Give a larger {budget}; it counts from the start of the run."
            )
        if ranks.leads:
            stack.enter_context(directory.logging_to(path, given.quiet))
        return path, run(job, given, saved, ranks).eval_return_mean
