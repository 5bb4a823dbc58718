import json
import resource
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchpolicy
from torchpolicy import TorchPolicy
from torchpolicy.algorithms.base import Setup
from torchpolicy.config import composition
from torchpolicy.config.hydra_errors import explained
from torchpolicy.envs.source import EnvSource
from torchpolicy.fastpath import Modes
from torchpolicy.spaces.leaves import Spaces
from torchpolicy.training.given import NOTHING
from torchpolicy.training.resolution import resolve
from torchpolicy.training.starting import adapt_to_start

ROOT = Path(__file__).parents[1]
VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)
RAW = ("model.normalize_observations=false", "model.normalize_values=false")


def make_job(*overrides, config_dir=None):
    with composition.hydra_context(), explained(overrides):
        cfg, settings = composition.compose(list(overrides), config_dir)
        return composition.make_job(cfg, settings, Path("unused"), False)


def configure(*overrides, config_dir=None):
    return adapt_to_start(make_job(*overrides, config_dir=config_dir), None, False)


def prepared(*overrides):
    """The dataset, spaces and config that a run would get; by default, of cloning."""
    with ExitStack() as stack:
        return resolve(make_job("loss=bc", "eval.episodes=1", *overrides), None, NOTHING, stack)


def make_policy(*overrides, obs=VECTOR, action=CHOICE, masked=False):
    return TorchPolicy(Spaces(obs, action, masked), configure("loss=ppo", *overrides))


def sample(space, *shape, seed=0):
    for size in reversed(shape):
        space = batch_space(space, size)
    space.seed(seed)
    return space.sample()


def make_batch(policy, *shape, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "obs": sample(policy.observation_space, *shape, seed=seed),
        "actions": sample(policy.action_space, *shape, seed=seed + 1),
        "advantages": rng.normal(size=shape),
        "returns": rng.normal(size=shape),
        "logp": -rng.uniform(0.5, 2, size=shape),
    }


class NeverCompiled(Modes):
    def of(self, users_code, hot=True):
        return super().of(users_code, hot=False)


def collect(*overrides, env=None):
    """The policy, algorithm and tally after one rollout. `compile=true` only traces."""
    config = configure("loss=a2c", "total_steps=100", *overrides)
    source = EnvSource(config.env, env, modes=Modes(config.compile))
    probe = source.open(1, lambda row: 0)
    probe.close()
    policy = TorchPolicy(probe.spaces, config)
    modes = NeverCompiled(**asdict(policy.modes))
    algorithm = config.algorithm(Setup(policy, source, modes))
    algorithm.rollout.collect()
    algorithm.close()
    return policy, algorithm, algorithm.tally


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def result_of(run):
    return json.loads((run / "result.json").read_text())


def scalars(run):
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


@contextmanager
def files_up_to(size):
    """As good as a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # or it would be cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def weights(run):
    return torchpolicy.load(run, "latest").get_weights()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
