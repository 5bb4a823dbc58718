"""The one owner of stopping. A signal is a request, so that the run stops where it can be saved;
but an env that hangs is not waited for."""

import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torchpolicy.errors import Interrupted
from torchpolicy.processes.children import stop_signals

log = logging.getLogger(__name__)

# One call of an env counts as hung after this long, and five times the longest before it.
SECONDS_TO_WARN, SECONDS_AFTER_A_SIGNAL = 20.0, 5.0
SECONDS_TO_UNWIND = 2.0


class Watched(Protocol):
    waiting_for: int | None  # the row whose call is under way

    @property
    def steps(self) -> int: ...

    def describe(self, row: int) -> str: ...


class StopRequest:
    signal = 0  # the number of the signal that came, if one did

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._envs: Sequence[Watched] = ()
        self._gave_up = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = stop_signals() if _may_handle_signals() else []
        self._previous = {number: signal.signal(number, self._request) for number in numbers}
        try:
            yield
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _request(self, number: int, frame: object) -> None:
        asked_twice = self.signal and number == signal.SIGINT
        self.signal = number
        if (asked_twice or self._gave_up) and self._call_under_way():
            self._envs = ()
            raise Interrupted(number)  # out of the env, and the run is then saved
        if asked_twice:
            raise KeyboardInterrupt  # the last checkpoint will do

    def raise_if_stopped(self) -> None:
        """Once the run has been saved."""
        if self.signal in (signal.SIGHUP, signal.SIGUSR2):
            handler = self._previous.get(self.signal)
            if callable(handler) and handler is not signal.default_int_handler:
                handler(self.signal, None)  # submitit's requeues the job
        if self.signal:
            raise Interrupted(self.signal)

    @contextmanager
    def watching(self, envs: Sequence[Watched], save: Callable[[], None]) -> Iterator[None]:
        """Names an env that hangs. After a signal it breaks out of that env; and if the env is
        stuck in C, it calls `save` from another thread and ends the process."""
        with ExitStack() as stack:
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            stack.callback(os.close, writer)
            if _may_handle_signals():  # Python's own handler cannot run while C does
                os.set_blocking(writer, False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            self._envs = envs
            thread = threading.Thread(target=self._watch, args=(reader, save), daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._envs = ()
                os.write(writer, b"\0")
                thread.join()

    def _call_under_way(self) -> tuple[Watched, int, int] | None:
        calls = [(env, env.steps, env.waiting_for) for env in self._envs]
        return next(((env, steps, row) for env, steps, row in calls if row is not None), None)

    def _watch(self, reader: int, save: Callable[[], None]) -> None:
        call, since, longest, heard, warned = None, time.monotonic(), 0.0, 0, False
        while True:
            came = os.read(reader, 256) if select.select([reader], [], [], 0.5)[0] else b""
            if 0 in came:
                return
            heard = heard or next((number for number in came if number in self._previous), 0)
            latest, seconds = self._call_under_way(), time.monotonic() - since
            if latest != call or call is None:
                longest = max(longest, seconds if call else 0)
                call, since, warned = latest, time.monotonic(), False
            elif seconds > max(SECONDS_AFTER_A_SIGNAL if heard else SECONDS_TO_WARN, 5 * longest):
                if not warned:
                    name, step = call[0].describe(call[2]), call[1]
                    log.warning(
                        "%s has not answered for %d s, at its step %d.", name, seconds, step
                    )
                    warned = True
                if heard:
                    self._give_up(heard, call, save)

    def _give_up(self, number: int, call: object, save: Callable[[], None]) -> None:
        self._gave_up = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)
        deadline = time.monotonic() + SECONDS_TO_UNWIND
        while self._call_under_way() == call:
            if time.monotonic() > deadline:
                self.signal = number
                try:
                    save()
                finally:
                    os._exit(128 + number)
            time.sleep(0.05)


def _may_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
