"""Runs `torchpolicy`, or another Python program, in a process group of its own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from shortcuts import FORKS

from torchpolicy import cli
from torchpolicy.processes import signals

TORCHPOLICY = "-m", "torchpolicy"


def start(*arguments, cwd, program=None, before=None, **environment):
    """Unless a `program` is named, the process is a fork of one that has imported torch. It then
    calls `before` first."""
    arguments = [*map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
    if program is None:
        return _Fork(arguments, cwd, environment, before)
    return subprocess.Popen(
        [sys.executable, *map(str, program), *arguments],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def command(*arguments, **options):
    """The exit code and the output."""
    process = start(*arguments, **options)
    try:
        output = process.communicate(timeout=120)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, output


def impatient():
    signals.SECONDS_AFTER_A_SIGNAL = 0.5


class _Fork:
    """As much of a `Popen` as the tests use."""

    def __init__(self, *given):
        self._output, theirs = FORKS.Pipe(duplex=False)
        with theirs:
            self._process = process = FORKS.Process(target=_run, args=(*given, theirs))
            process.start()
        self.pid, self.terminate, self.kill = process.pid, process.terminate, process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout=None):
        """Also waits for any descendant that could still write."""
        chunks, deadline = [], timeout and time.monotonic() + timeout
        while not chunks or chunks[-1]:
            if not self._output.poll(deadline and max(deadline - time.monotonic(), 0)):
                raise subprocess.TimeoutExpired("torchpolicy", timeout)
            chunks.append(os.read(self._output.fileno(), 2**16))
        self._process.join()
        return b"".join(chunks).decode(), None


def _run(arguments, cwd, environment, before, output):
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the server may have begun with some blocked
    multiprocessing.process._parent_process = None  # or it would act as a sweep's worker
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    sys.argv = ["torchpolicy", *arguments]
    if before is not None:
        before()
    cli.main()
