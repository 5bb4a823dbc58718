import itertools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchpolicy

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "SDL_VIDEODRIVER": "dummy"}
torch.set_num_threads(1)
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def train(tmp_path):
    """A short run, in a new directory each time."""
    numbers = itertools.count()

    def train(*overrides, env=None, config_dir=None):
        short = ["total_steps=200", "eval.every=0", "eval.episodes=2"]
        where = f"hydra.run.dir={tmp_path}/run{next(numbers)}"
        return torchpolicy.train([*short, where, *overrides], env, config_dir)

    return train
