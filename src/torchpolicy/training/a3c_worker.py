"""An A3C worker. It knows only how to push a gradient and get weights back."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from torchpolicy.runs.metrics import Tally
from torchpolicy.training.collector import Collector
from torchpolicy.training.signals import StopRequest


class ParameterServer(Protocol):
    """Holds the run's weights, normalisers and optimizer."""

    timestep: int  # the run's env steps when the worker last got weights

    def wait_for_turn(self, before_waiting: Callable[[], None]) -> bool:
        """Returns at once unless the run is evaluating or saving. False when the run is over."""

    def push(self, gradient: Tensor) -> tuple[float, int]:
        """Applies the gradient and the rollout's moments, then loads the newest weights into the
        worker's policy. Returns the gradient's norm, and how many updates old its weights were."""


def work(
    collector: Collector,
    server: ParameterServer,
    send: Callable[[dict[str, tuple[float, int]]], None],
    report_due: Callable[[int], bool],
) -> None:
    tally, never = Tally(), StopRequest()
    tags = (*collector.minibatches.tags, "a3c/staleness")

    def report() -> None:
        if tally.rows:
            for tag, value in collector.rollout.statistics().items():
                tally.add((tag,), (value,))
        send(tally.take())

    while server.wait_for_turn(report):
        collector.rollout.collect(tally, never)
        for gradient, statistics in collector.minibatches.gradients(server.timestep):
            tally.add(tags, [*statistics, *server.push(gradient)])
        if report_due(server.timestep):
            report()
    report()
