"""Signals in a joblib sweep, which would kill its jobs while they save, or leave them running."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from torchpolicy.errors import Interrupted
from torchpolicy.processes.children import collect_garbage_rarely, stop_signals

SECONDS_TO_SAVE = 60
_at_work = threading.Lock()
_stopped: list[KeyboardInterrupt] = []  # in a worker, which goes on to the jobs that it has queued


def wait_for_jobs_when_stopped(sweep_dir: Path) -> None:
    """In the process that launches them."""

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second one does not wait
        workers = multiprocessing.active_children()
        for pid in (worker.pid for worker in workers if worker.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        if workers:
            for lock in sweep_dir.glob("*/.lock"):
                with suppress(Timeout), FileLock(lock, timeout=SECONDS_TO_SAVE):
                    pass  # its job has saved and let go
        raise Interrupted(number)

    for number in stop_signals():
        signal.signal(number, stop)


@contextmanager
def as_a_job() -> Iterator[None]:
    """In a worker, which must not die of a signal: joblib would kill the others at once."""
    if multiprocessing.parent_process() is None:
        yield
        return
    numbers = _become_a_worker()
    if _stopped:
        raise _stopped[0]
    try:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        with _at_work:
            yield
    except KeyboardInterrupt as interruption:
        _stopped.append(interruption)
        raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)


@cache
def _become_a_worker() -> list[int]:
    """Returns the signals that stop a job."""
    collect_garbage_rarely()
    threading.Thread(target=_end_with_the_sweep, args=(os.getppid(),), daemon=True).start()
    return stop_signals()


def _end_with_the_sweep(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    _at_work.acquire(timeout=SECONDS_TO_SAVE)
    os._exit(1)
