"""Owning a run directory: its lock, its log and its small files."""

import json
import logging
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from torchpolicy.config.references import hidden
from torchpolicy.errors import UserError
from torchpolicy.files import write_atomically
from torchpolicy.runs import checkpoints

log = logging.getLogger("torchpolicy")


@contextmanager
def claim(path: Path, resuming: bool) -> Iterator[None]:
    """Makes this process the run's only writer. The system frees the lock if the process dies."""
    lock = FileLock(path / ".lock", timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(
            f"another process is writing to {path}.\nWait for it or stop it, or use another folder."
        ) from None
    except OSError as error:
        raise unwritable(error) from error
    try:
        if not resuming and checkpoints.path_in(path, "latest").exists():
            raise UserError(
                f"{path} already holds a run.\n"
                f"Continue it with resume={path}, or choose another hydra.run.dir."
            )
        if not resuming and (best := checkpoints.path_in(path, "best")).exists():
            raise UserError(
                f"{path} already holds a run's best checkpoint.\n"
                f"Choose another hydra.run.dir; init_from={best} starts from it."
            )
        yield
    finally:
        lock.release()


def unwritable(error: OSError) -> UserError:
    reason = "it is no folder" if isinstance(error, FileExistsError) else error.strerror
    return UserError(f"cannot write to {error.filename}: {reason}.\nSet hydra.run.dir.")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hidden(super().format(record))


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            with suppress(OSError):  # a closed pager or terminal must not end the training
                tqdm.write(hidden(record.getMessage()))
                print(end="", flush=True)


@contextmanager
def logging_to(path: Path | None, quiet: bool = False) -> Iterator[None]:
    """Sends the package's messages to the terminal and to the run's train.log, with any failure."""
    handlers: list[logging.Handler] = [_Console(logging.WARNING if quiet else logging.INFO)]
    if path is not None:
        try:
            handlers.append(logging.FileHandler(path / "train.log", encoding="utf-8"))
        except OSError as error:
            raise unwritable(error) from error
        handlers[-1].setFormatter(_Formatter("%(asctime)s %(message)s"))
    level, propagate, others = log.level, log.propagate, log.handlers
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = handlers, False
    try:
        yield
    except Exception:
        log.exception("The run failed.", extra={"file_only": True})
        raise
    finally:
        log.setLevel(level)
        log.handlers, log.propagate = others, propagate
        for handler in handlers:
            with suppress(OSError):  # a full disk has been reported by now
                handler.close()


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(values, indent=2) + "\n").encode())


def provenance() -> dict[str, Any]:
    """Package versions, and the git commit of the folder that the run was started from."""
    packages = ("torchpolicy", "torch", "numpy", "gymnasium", "hydra-core", "mujoco", "ale-py")
    versions = {"python": platform.python_version()}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return {"versions": versions, "git_commit": commit}


def discard_if_unstarted(path: Path) -> None:
    """A mistake found at start-up should leave no empty run behind."""
    if {file.name for file in path.iterdir()} <= {"train.log", ".lock"} and path != Path.cwd():
        for file in path.iterdir():
            file.unlink()
        with suppress(OSError):  # a link to a folder stays
            path.rmdir()
