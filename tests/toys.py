"""Tiny envs, models and losses whose right answers are known."""

import contextlib
import ctypes
import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from torchpolicy import Hooks, losses
from torchpolicy.models import Model


class Const(gym.Env):
    """A constant observation and a reward of 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return np.ones(1, np.float32)

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, False, False, {}


class Counter(Const):
    """Observes 0, 1, 2, ..., and ends after `length` steps."""

    def __init__(self, length=3, terminates=True, truncates=False):
        self.length, self.terminates, self.truncates = length, terminates, truncates

    def observe(self):
        return np.array([self.t], np.float32)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        end = self.t >= self.length
        return obs, reward, end and self.terminates, end and self.truncates, {"t": self.t}


class Faulty(Counter):
    """Goes wrong at step `at` of its life."""

    def __init__(self, fault, at=7):
        super().__init__(length=100)
        self.fault, self.at, self.steps = fault, at, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == self.at:
            if self.fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            obs = obs * np.nan if self.fault == "observation" else obs
            reward = np.nan if self.fault == "reward" else reward
        return obs, reward, *rest


class Recorder(Counter):
    """Observes random numbers, and writes each to a file named by its first seed."""

    def __init__(self, folder):
        super().__init__(length=5)
        self.folder, self.file = folder, None

    def reset(self, *, seed=None, options=None):
        self.file = self.file or f"{self.folder}/{seed}"
        return super().reset(seed=seed)

    def observe(self):
        self.last = self.np_random.normal(1000, 3, 1).astype(np.float32)
        return self.last

    def step(self, action):
        with open(self.file, "a") as file:
            print(self.last[0].item(), os.getpid(), torch.get_num_threads(), file=file)
        return super().step(action)


class OneSlowWorker(Recorder):
    """Slow in the first worker process that steps it."""

    def step(self, action):
        if self.t == 0 and not hasattr(self, "slow"):
            try:
                os.mkdir(f"{self.folder}.slow")
                self.slow = True
            except FileExistsError:
                self.slow = False
        time.sleep(0.05 * self.slow)
        return super().step(action)


class Strict(gym.Env):
    """Any spaces. Fails if an action is not in its space, dtype included."""

    def __init__(self, observation_space=None, action_space=None, reward=lambda action: 0.0):
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        done = self.np_random.random() < 0.2
        return self.observation_space.sample(), self.reward(action), done, False, {}


class Masked(gym.Env):
    """Fails if it is given a masked action. `source` says how it shows the mask."""

    action_space = spaces.Discrete(5)

    def __init__(self, source):
        self.source, self.observation_space = source, spaces.Box(0, 1, (2,))
        if source == "obs":
            entries = {"x": self.observation_space, "action_mask": spaces.MultiBinary(5)}
            self.observation_space = spaces.Dict(entries)
        if source == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        self.mask = (self.np_random.random(5) < 0.3).astype(np.int8)
        self.mask[self.np_random.integers(5)] = 1
        x = self.np_random.random(2, np.float32)
        obs = {"x": x, "action_mask": self.mask} if self.source == "obs" else x
        return obs, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show()

    def step(self, action):
        assert self.mask[action], "a masked action was chosen"
        obs, info = self.show()
        return obs, float(action), self.np_random.random() < 0.2, False, info


class Cue(Const):
    """Shows a sign on its first step alone, and pays for repeating it on the fourth."""

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return np.array([(2 * self.cue - 1) * (self.t == 0)], np.float32)

    def step(self, action):
        obs, *_ = super().step(action)
        return obs, float(self.t == 4 and action == self.cue), self.t == 4, False, {}


class Camera(Counter):
    """Noise, which a lossy format would not keep."""

    observation_space = spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def observe(self):
        return self.np_random.integers(256, size=(32, 32, 3), dtype=np.uint8)


gym.register("Const-v0", Const, max_episode_steps=5)
for env in (Counter, Faulty, Recorder, OneSlowWorker, Masked, Cue, Camera):
    gym.register(f"{env.__name__}-v0", env)


class Linear(Model):
    """The base of the odd models below."""

    def __init__(self, observation_space, action_space, num_outputs, config):
        super().__init__(observation_space, action_space, num_outputs, config)
        self.body = nn.Linear(observation_space.shape[0], 8)
        self.actor, self.critic = nn.Linear(8, num_outputs), nn.Linear(8, 1)
        self.build()

    def build(self):
        pass

    def hidden(self, features):
        return features

    def forward(self, obs):
        hidden = self.hidden(self.body(obs))
        return self.actor(hidden), self.critic(hidden)


class ValueIsObservation(Linear):
    def forward(self, obs):
        return super().forward(obs)[0], obs[:, 0]


class Regularized(Linear):
    def build(self):
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.5)

    def hidden(self, features):
        return self.dropout(self.norm(features))


class Odd(Linear):
    """Tied, frozen and unused parameters."""

    def build(self):
        self.first, self.second, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.second.weight = self.first.weight
        self.body.bias.requires_grad_(False)

    def hidden(self, features):
        return self.second(self.first(features))


class Branching(Linear):
    def hidden(self, features):
        return features.tanh() if features.sum() > 0 else -features


class Counting(Linear):
    calls = 0

    def hidden(self, features):
        self.calls += self.training
        return features * (1 + self.calls // 1000)


class PythonRandom(Linear):
    def hidden(self, features):
        return features * random.random()


class NewBuffer(Linear):
    def build(self):
        self.register_buffer("seen", torch.zeros(()))

    def hidden(self, features):
        if self.training:
            self.seen = self.seen + len(features)
        return features


def value_only(output, batch, *, weight):
    return weight * (output.value - batch["returns"]).square().mean(), {}


class Silencer(Hooks):
    def process_gradients(self, gradients):
        for name, gradient in gradients.items():
            if name.startswith("actor"):
                gradient.zero_()

    def extra_outputs(self, tensors, timestep):
        return {"later": tensors["value"] * 0 + timestep}


class Reporter(Hooks):
    def statistics(self, policy):
        return {"mine/answer": 42}


class SignalAt(Hooks):
    """Sends this process a signal during the update that `SignalAt.countdown` counts down to."""

    countdown = -1

    def process_gradients(self, gradients):
        SignalAt.countdown -= 1
        if SignalAt.countdown == 0:
            signal.raise_signal(signal.SIGTERM)


class Brittle(Const):
    """Pays 1 for action 0, which a clone takes, and nothing for action 1."""

    def step(self, action):
        obs, *_ = super().step(action)
        return obs, float(action == 0), self.t == 5, False, {}


gym.register("Brittle-v0", Brittle)


def prefers_one(output, batch):
    return -output.logits[:, 1].mean(), {}


def doubled(obs, action, next_obs):
    return 2 * next_obs[:, 0]


def past_one(obs, action, next_obs):
    return next_obs[:, 0] > 1.5


def one_number(obs, action, next_obs):
    return 1.0


def always_last(choices, rng, *, shift=0):
    return choices.greedy * 0 + 1 + shift


def by_rank(output, batch, *, first, second):
    """Its gradient for the critic's last bias is `first` on rank 0, and `second` on the others."""
    weight = first if os.environ["RANK"] == "0" else second
    return weight * output.value.mean(), {}


def nan_on_one_rank(output, batch):
    return output.value.mean() * (torch.nan if os.environ["RANK"] == "1" else 1), {}


def actor_on_one_rank(output, batch):
    return (output.logp if os.environ["RANK"] == "1" else output.value).mean(), {}


class OnlyBias(Linear):
    def build(self):
        for parameter in self.parameters():
            parameter.requires_grad_(parameter is self.critic.bias)
        nn.init.zeros_(self.critic.bias)


class KilledOnce(Counter):
    """Kills the first process that gets 40 steps into it."""

    def __init__(self, marker):
        super().__init__()
        self.marker, self.steps = marker, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and os.environ.get("RANK") != "0" and not os.path.exists(self.marker):
            with open(self.marker, "w") as file:
                file.write(os.environ["HOME"])
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Coin(gym.Env):
    """Shows a coin, and pays 1 for naming it, ten times. `show` turns it into an observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, show=lambda coin, rng: np.float32([coin, 1 - coin]), pay=float):
        self.observation_space = space or spaces.Box(-np.inf, np.inf, (2,))
        self.show, self.pay = show, pay

    def toss(self):
        self.coin = int(self.np_random.integers(2))
        return self.show(self.coin, self.np_random)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.toss(), {}

    def step(self, action):
        self.t += 1
        reward = self.pay(int(action == self.coin))
        return self.toss(), reward, self.t == 10, False, {}


class Hanging(Counter):
    """The first one to get to step `at` leaves `marker`, and hangs: in Python, or in C."""

    def __init__(self, marker, at=300, how="python"):
        super().__init__()
        self.marker, self.left, self.how = marker, at, how

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.marker)
                if self.how == "python":
                    time.sleep(1000)
                mutex = ctypes.create_string_buffer(64)
                library = (ctypes.PyDLL if self.how == "gil" else ctypes.CDLL)(None)
                library.pthread_mutex_lock(mutex), library.pthread_mutex_lock(mutex)
        return super().step(action)


class Split(Counter):
    """Pays by the split that it is made for."""

    def __init__(self, split="train", token=None):
        super().__init__(length=1)
        self.reward = {"train": 1.0, "test": 7.0}[split] + len(token or "")

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.reward, *rest


class Global(Counter):
    """Its reward is a draw from the global generators, which it seeds if it `seeds`."""

    def __init__(self, seeds=False, starts=None):
        super().__init__()
        self.seeds, self.starts = seeds, [] if starts is None else starts

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.seeds:
            np.random.seed(seed)
        self.start = np.random.random() + random.random() + torch.rand(()).item()
        self.starts += [self.start] * (seed is None)
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.start + np.random.random(), *rest


class Scripted(gym.Env):
    """Returns `value` as its `field`, on the second step."""

    action_space = spaces.Discrete(3)

    def __init__(self, space, field, value):
        self.observation_space, self.field, self.value = space, field, value

    def usual(self):
        obs = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        flags = {"terminated": False, "truncated": False}
        return {"observation": obs, "reward": 0.0, **flags, "action_mask": [1, 1, 1]}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.usual()["observation"], {"action_mask": [1, 1, 1]}

    def step(self, action):
        self.t += 1
        *outcome, mask = (
            self.usual() | ({self.field: self.value} if self.t == 2 and self.field else {})
        ).values()
        return *outcome, {"action_mask": mask}


for env in (KilledOnce, Global, Coin, Hanging, Split):
    gym.register(f"{env.__name__}-v0", env)
gym.register("TestSplit-v0", Split, kwargs={"split": "test"})


@losses.needs("rewards", "terminated", "next_obs", "noise")
def temporal_difference(output, batch, **_):
    following = output.target("critic", output.next.features).squeeze(1) * ~batch["terminated"]
    error = (output.value - batch["rewards"] - 0.9 * following).square().mean()
    action, logp = output.resample()
    return error + action.square().mean() + logp.mean(), {}


@losses.needs("rewards", "terminated", "truncated", "next_obs", "action")
def reads_outcomes(output, batch, **_):
    return output.value.mean(), {"next": batch["next_obs"].mean(), "r": batch["rewards"].mean()}


@losses.needs("info.t")
def reads_info(output, batch, **_):
    return output.value.mean(), {"t": batch["info.t"].mean()}


def scaled_rewards(output, batch, *, factor):
    return {"rewards": batch["rewards"] * factor, "own": batch["obs"] + 1, "f": factor * 1}


def one_step_advantages(output, batch):
    target = batch["rewards"] + batch["gamma"] * batch["next_values"]
    return {"advantages": target - batch["values"]}


def misshapen(output, batch):
    return {"rewards": batch["rewards"][..., None]}


class Privileged(Counter):
    observation_space = spaces.Dict(
        hint=spaces.Box(-9, 9, (2,)), seen=spaces.Box(-np.inf, np.inf, (1,))
    )

    def observe(self):
        return {"hint": np.float32(self.np_random.normal(size=2)), "seen": super().observe()}


class Peeking(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = nn.Linear(2, 3)

    def forward(self, features):
        outputs = self.layer(features["hint"])
        return outputs[:, :2], outputs[:, 2]
