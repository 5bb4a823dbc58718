"""Envs, buffers and programs' inputs and outputs are always in host memory; modules may not be."""

import ctypes
import os
import threading
from functools import cache

import torch
from threadpoolctl import threadpool_info
from torch import Tensor

CPU = torch.device("cpu")
MOST_ROWS_DRAWN_ON_HOST = 16_384


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    if count > 1:
        _stop_spinning()


@cache
def _stop_spinning() -> None:
    """OpenMP's threads spin while they wait, which is many times slower beside a busy process.

    OMP_WAIT_POLICY is read too early to help a program that has imported torch. But libgomp also
    stops spinning once it has more threads than cores (see GOMP_SPINCOUNT), so it gets idle ones.
    """

    def hold_a_team(library: ctypes.CDLL, ready: threading.Event) -> None:
        library.GOMP_parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
        ready.set()
        threading.Event().wait()

    for pool in threadpool_info():
        if pool["prefix"] == "libgomp":
            arguments = ctypes.CDLL(pool["filepath"]), threading.Event()
            threading.Thread(target=hold_a_team, args=arguments, daemon=True).start()
            arguments[1].wait()


def moved(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return tensors if device == CPU else {name: x.to(device) for name, x in tensors.items()}


def draws_on(device: torch.device, rows: int) -> bool:
    """NumPy gives a seed the same numbers on any device, but a GPU would wait for this many."""
    return device != CPU and rows > MOST_ROWS_DRAWN_ON_HOST
