"""Child processes that report why they failed and never outlive their parent."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction, resource_tracker
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from torchpolicy.errors import UserError

# A fork would inherit the locks of OpenMP's and TensorBoard's threads in an unknown state.
CONTEXT = multiprocessing.get_context("spawn")
_SET_PARENT_DEATH_SIGNAL = 1


class _Failure(NamedTuple):
    error: UserError


class Child:
    """Runs `target(connection, *shared)` in a new interpreter.

    `target` may be a closure or come from a notebook. `shared` holds locks and shared memory.
    """

    def __init__(self, name: str, target: Callable[..., None], *shared: Any) -> None:
        self.name = name
        try:
            pickled = cloudpickle.dumps(target)
        except (TypeError, cloudpickle.pickle.PicklingError) as error:
            raise UserError(
                f"the env or model cannot be sent to another process: {error}\n"
                "Open files and connections inside the env's constructor, "
                "or stay in one process with loss=ppo env.backend=sync."
            ) from error
        try:
            self.connection, theirs = CONTEXT.Pipe()
            self._process = CONTEXT.Process(target=_run, args=(name, pickled, theirs, *shared))
            with theirs, _clean_start():
                self._process.start()
        except OSError as error:
            raise UserError(
                f"cannot start {name}: {error.strerror}.\n"
                "Raise the limit (see `ulimit -a`), or lower env.num_envs or workers."
            ) from None

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the next `receive` says why it has gone
            self.connection.send(message)

    def send_file(self, descriptor: int) -> None:
        with suppress(ConnectionError):
            reduction.send_handle(self.connection, descriptor, self._process.pid)

    def receive(self) -> Any:
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
            raise UserError(
                f"{self.name} {how}.\nCheck for a lack of memory, or a crash inside the env."
            ) from None
        if isinstance(message, _Failure):
            raise message.error
        return message

    def close(self, patience: float) -> None:
        self.connection.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def close_all(children: list[Child], patience: float) -> None:
    for child in children:
        child.connection.close()  # all at once, so that they close their envs together
    for child in children:
        child.close(patience)


def stop_signals() -> list[int]:
    """Ctrl-C, a kill, a closed terminal, and the warning that submitit asks Slurm for."""
    optional = [x for x in (signal.SIGHUP, signal.SIGUSR2) if signal.getsignal(x) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *optional]


def collect_garbage_rarely() -> None:
    """For a process of our own. Torch's imports make many objects that live to the end, and
    Python would go through them again and again, and once more at exit."""
    gc.set_threshold(100_000, 50, 100)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would print every object that was not collected
        gc.freeze()


@contextmanager
def _clean_start() -> Iterator[None]:
    """Keeps a child from rerunning the user's script, hearing Ctrl-C, or inheriting joblib's
    start method, which it would not know."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = ModuleType("__main__")
    multiprocessing.set_start_method("spawn", force=True)
    resource_tracker.ensure_running()  # starting it would undo the mask below
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        multiprocessing.set_start_method(method, force=True)
        sys.modules["__main__"] = main


def _run(name: str, pickled: bytes, connection: Connection, *shared: Any) -> None:
    collect_garbage_rarely()
    # A scheduler or a terminal signals the whole job, and the parent needs this process to save.
    for number in stop_signals():
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to an env's own children
    if sys.platform == "linux":  # the thread below cannot run while an env holds the GIL
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # nobody is left to tell
        try:
            cloudpickle.loads(pickled)(connection, *shared)
        except UserError as error:
            connection.send(_Failure(error))
        except Exception as error:
            connection.send(
                _Failure(UserError(f"{name} raised {error!r}\n{traceback.format_exc()}"))
            )


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
