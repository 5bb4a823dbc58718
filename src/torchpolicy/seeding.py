"""Independent random streams from one seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 0
    ENVS = 1
    EVALUATION = 2
    ACTIONS = 3
    MINIBATCHES = 4
    GLOBALS = 5
    VALIDATION = 6
    RECORDING = 7
    DYNAMICS = 8
    IMAGINATION = 9
    TRIALS = 10
    RESAMPLING = 11
    ALGORITHM = 12  # for a user's own


def derive_seed(seed: int, *path: int) -> int:
    """Hashed, since with `seed + index` neighbouring seeds would share most of their streams."""
    state = np.random.SeedSequence(seed, spawn_key=path).generate_state(1)
    return int(state[0]) >> 1  # some simulators take only a signed 32-bit seed


def seed_globals(seed: int) -> None:
    """For code that draws from the global generator of Python, NumPy or torch on the CPU."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # an env's own process may never import it
        torch.default_generator.manual_seed(seed)


def seed_process(seed: int) -> None:
    """A GPU's generator too, which torch seeds only if it is ever used."""
    import torch

    seed_globals(seed)
    torch.manual_seed(seed)


def global_random_state(device: Any) -> dict[str, Any]:
    import torch

    numpy = np.random.get_state(legacy=False)
    state = {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if on_gpu else {})


def restore_global_random_state(state: dict[str, Any], device: Any) -> None:
    import torch

    torch.set_rng_state(torch.tensor(np.asarray(state["torch"])))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(torch.tensor(np.asarray(state["cuda"])), device)
    np.random.set_state(state["numpy"])
    version, internal, gauss = state["python"]
    random.setstate((version, tuple(internal), gauss))


@contextmanager
def own_global_streams(seed: int, device: Any) -> Iterator[None]:
    """The block has the global generators to itself, and leaves them as it found them."""
    state = global_random_state(device)
    seed_globals(seed)
    try:
        yield
    finally:
        restore_global_random_state(state, device)
