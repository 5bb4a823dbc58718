import itertools
import os
import tempfile

import numpy as np
import pytest
import shortcuts
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import torchpolicy
from torchpolicy.processes import children

os.environ["XDG_STATE_HOME"] = (_STATE := tempfile.TemporaryDirectory()).name
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "SDL_VIDEODRIVER": "dummy"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # dozens of processes would each compile the source
children.collect_garbage_rarely()
shortcuts.take()
torch.set_num_threads(1)
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Hypothesis also draws the literals of whichever modules are imported by then, so the examples
# would depend on the order of the tests.
providers.is_local_module_file = lambda path: False


@pytest.fixture(autouse=True)
def datasets_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


@pytest.fixture
def save(tmp_path):
    """Writes arrays as a .npz file, and returns the override that names it."""
    numbers = itertools.count()

    def save(**arrays):
        np.savez(path := tmp_path / f"data{next(numbers)}.npz", **arrays)
        return f"data.source={path}"

    return save


@pytest.fixture
def train(tmp_path):
    """A short run, in a new directory each time."""
    numbers = itertools.count()

    def train(*overrides, env=None, config_dir=None):
        length = "epochs=2" if "loss=bc" in overrides else "total_steps=200"
        short = [length, "eval.every=0", "eval.episodes=2"]
        where = f"hydra.run.dir={tmp_path}/run{next(numbers)}"
        return torchpolicy.train([*short, where, *overrides], env, config_dir)

    return train
