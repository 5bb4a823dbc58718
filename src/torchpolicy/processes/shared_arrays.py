"""Arrays that a process shares with its children. They have no name, so none is left behind."""

import math
import os
from multiprocessing import heap, reduction
from multiprocessing.connection import Connection

import numpy as np

from torchpolicy.processes.children import Child

Arrays = dict[str, np.ndarray]
_CACHE_LINE = 64


def share(like: Arrays, children: list[Child]) -> Arrays:
    """Zeros of the same shapes and types. Each child must call `attach` next."""
    layout, size = {}, 0
    for name, array in like.items():
        layout[name] = size, array.shape, array.dtype
        size += math.ceil(max(array.nbytes, 1) / _CACHE_LINE) * _CACHE_LINE
    arena = heap.Arena(size)  # in /dev/shm, or on disk where that is too small
    for child in children:
        child.send((size, layout))
        child.send_file(arena.fd)
    return _views(arena, layout)


def attach(connection: Connection) -> Arrays:
    size, layout = connection.recv()
    arena = heap.Arena(size, file := reduction.recv_handle(connection))
    os.close(file)
    return _views(arena, layout)


def _views(arena: heap.Arena, layout: dict[str, tuple]) -> Arrays:
    return {
        name: np.ndarray(shape, dtype, arena.buffer, offset)
        for name, (offset, shape, dtype) in layout.items()
    }
