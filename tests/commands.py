"""Runs `torchpolicy`, or another Python program, in a process group of its own."""

import os
import signal
import subprocess
import sys
import tempfile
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
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = process = FORKS.Process(target=_run, args=(*given, self._output.name))
        process.start()
        self.pid, self.terminate, self.kill = process.pid, process.terminate, process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("torchpolicy", timeout)
        with self._output as output:
            return output.read(), None


def _run(arguments, cwd, environment, before, output):
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the server may have begun with some blocked
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = ["torchpolicy", *arguments]
    if before is not None:
        before()
    cli.main()
