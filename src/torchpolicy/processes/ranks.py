"""The processes of a `torchrun` job, and everything that passes between them."""

import atexit
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from torchpolicy.errors import UserError, first_line
from torchpolicy.processes.machine import torchrun_size


class Ranks:
    """Every rank must make the same calls in the same order. Alone, they cost nothing."""

    workers = 1  # that divide one set of envs, and each minibatch

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leads = rank, size, rank == 0
        self._groups: dict[str, Any] = {"cpu": None}
        self.replicas = size  # that each have envs and minibatches of their own
        self._connected = size > 1

    @classmethod
    def join(cls) -> "Ranks":
        if (size := torchrun_size()) == 1:
            return cls()
        if not dist.is_initialized():
            # Or NCCL would abort the process when a rank is lost, with nothing saved.
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
            try:
                dist.init_process_group("gloo")
            except (RuntimeError, ValueError) as error:
                raise UserError(
                    f"the ranks could not connect: {_first_line(error)}\n"
                    "Check torchrun's --master-addr and --master-port, and GLOO_SOCKET_IFNAME."
                ) from error
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), size)

    def configure(self, device: torch.device, seconds: float) -> None:
        """Once the config is known: how long to wait for each other, and where gradients are."""
        backends = {"cpu": "gloo"} | ({"cuda": "nccl"} if device.type == "cuda" else {})
        if self.size == 1:
            return
        for kind, backend in backends.items():
            with _contact():
                limit = timedelta(seconds=seconds)
                self._groups[kind] = dist.new_group(timeout=limit, backend=backend)

    def _call(self, collective: Any, *arguments: Any, device: str = "cpu") -> None:
        """After a failure it does nothing, so that rank 0 can still save the run."""
        if self._connected:
            self._connected = False
            with _contact():
                collective(*arguments, group=self._groups[device])
            self._connected = True

    def part_of(self, count: int) -> tuple[slice, float]:
        """This rank's part of so many rows, and its weight. If none is left for it, it gets one
        with a weight of 0."""
        first, end = (count * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(first, max(end, first + 1)), (end - first) / count

    def were_saved_in(self, state: dict[str, Any]) -> bool:
        """Whether an algorithm's state has a part for each of these ranks."""
        saved = len(state.get("ranks", [None])), state.get("workers", 1)
        return saved == (self.size, self.workers)

    def disconnect(self) -> None:
        self._connected = False

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        self._call(dist.all_reduce, tensor, device=tensor.device.type)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's, [ranks, ...]."""
        rows = tensor.new_zeros((self.size, *tensor.shape))
        rows[self.rank] = tensor
        return self.add_up(rows)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's. For rare messages, since it pickles."""
        values = [value] * (self.size if self._connected else 1)
        self._call(dist.all_gather_object, values, value)
        return values

    def broadcast[T](self, value: T) -> T:
        """The value that rank 0 gave."""
        box = [value]
        self._call(dist.broadcast_object_list, box, 0)
        return box[0]

    def check_same(self, what: str, value: object) -> None:
        first, *others = self.gather(value)
        if rank := next((rank for rank, other in enumerate(others, 1) if other != first), None):
            raise UserError(
                f"rank {rank} has another {what} than rank 0.\n"
                "Give every host the same command and the same files."
            )


ALONE = Ranks()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        timed_out = re.search("timed out|timeout", str(error), re.IGNORECASE)
        raise UserError(
            f"another rank {'did not answer in time' if timed_out else 'has gone'}.\n"
            "See its output for the cause, then resume. If it was only slow, raise rank_timeout.\n"
            f"torch says: {_first_line(error)}"
        ) from error


def _first_line(error: Exception) -> str:
    return re.sub(r"^\[.*?\] ", "", first_line(error))  # without the C++ source
