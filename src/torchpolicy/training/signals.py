"""Ctrl-C and SIGTERM as a request, so that the run stops where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StopRequest:
    signal = 0  # the number of the signal that came, if one did

    @contextmanager
    def listening(self) -> Iterator[None]:
        def request(number: int, frame: object) -> None:
            if self.signal and number == signal.SIGINT:
                raise KeyboardInterrupt  # asked twice: the last checkpoint will do
            self.signal = number

        # Python lets only the main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, request) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
