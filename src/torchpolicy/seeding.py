"""Independent random streams from one seed."""

import random
from enum import IntEnum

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


def derive_seed(seed: int, *path: int) -> int:
    """Hashed, since with `seed + index` neighbouring seeds would share most of their streams."""
    state = np.random.SeedSequence(seed, spawn_key=path).generate_state(1)
    return int(state[0]) >> 1  # some simulators take only a signed 32-bit seed


def seed_globals(seed: int) -> None:
    """For envs that draw from Python's or NumPy's global generator."""
    random.seed(seed)
    np.random.seed(seed)
