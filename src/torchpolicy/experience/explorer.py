"""Real steps for a replay, with actions as `exploration` says."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from torchpolicy.config.arguments import exploration_of
from torchpolicy.config.targets import is_built_in
from torchpolicy.devices import moved
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.experience.actor import Recorder
from torchpolicy.exploration import Choices
from torchpolicy.fastpath import Mode, Program
from torchpolicy.policy.batches import read_leaves
from torchpolicy.policy.network import Network
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs.metrics import Tally
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.actions import RANDOM
from torchpolicy.spaces.columns import NEXT, OUTCOMES, matching
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors
from torchpolicy.spaces.masks import MASK

KINDS = "sampled", "greedy", RANDOM
_RANDOM = KINDS.index(RANDOM)


class Explorer(Stateful):
    """After `collect`, `steps` holds columns of [length, envs, ...].

    A built-in exploration only picks among the three kinds of action, so it picks for all the
    steps at once, and the network's graph does the rest. A user's sees the actions at each step.
    """

    def __init__(
        self,
        policy: TorchPolicy,
        env: BatchedEnv,
        length: int,
        mode: Mode,
        seed: int,
        tally: Tally,
        stop: StopRequest,
    ) -> None:
        self.env, self._length, self._tally, self._stop = env, length, tally, stop
        self._rng, self._config = np.random.default_rng(seed), policy.config.exploration
        self._info_keys, network = policy.config.env.log_info, policy.network
        self._explore, self._arguments, self._longest = exploration_of(policy.config)
        self._distribution, self._is_users = network.distribution, not is_built_in(self._config)
        drawn = self._draw(np.random.default_rng(0), 1)
        noise = {name: x[0] for name, x in drawn.items()} | {"kind": np.zeros(env.num_envs, int)}
        inputs = as_tensors({name: env.frame[name] for name in network.env_inputs} | noise)
        program = Program(partial(_choices, network, self._is_users), network, inputs, mode)
        self._outputs = {name: tensor.numpy() for name, tensor in program.outputs.items()}
        self._recorder = recorder = Recorder(env, program.run, self._outputs, noise=noise)
        names = matching(recorder.columns, ["obs", NEXT + "obs", MASK, NEXT + MASK, *OUTCOMES])
        self._buffers = {
            name: np.zeros((length, *recorder.columns[name].shape), recorder.columns[name].dtype)
            for name in (*names, *env.actions, "episode_start", *noise)
        }
        recorder.record_into(self._buffers)
        self.steps = {name: x for name, x in self._buffers.items() if name not in noise}
        self._cursor = 0  # the steps of an unfinished `collect`
        self.taken = 0  # by the last one, even if it failed
        self._holding = np.zeros(env.num_envs, int)  # for how many more steps each repeats itself
        self.is_finished = False  # then a resume spends no step on bringing the envs back
        self._unused_state: dict[str, Any] | None = None

    def _draw(self, rng: np.random.Generator, length: int) -> Arrays:
        shape = length, self.env.num_envs
        return self._distribution.noise(rng, *shape) | self._distribution.uniform_noise(rng, *shape)

    def collect(
        self,
        timestep: int,
        at_random: bool = False,
        choose: Callable[[Arrays, np.random.Generator], Arrays] | None = None,
    ) -> bool:
        """False if it was stopped part of the way; a later call goes on from there. `choose` takes
        the env's frame, and acts in the policy's place."""
        step, env, stop = self._recorder.step, self.env, self._stop
        if self._cursor == 0:
            self._plan(timestep, at_random)
        for t in range(self._cursor, self._length):
            self.taken = t
            if stop.signal and t:  # at 0, a resume would plan again
                self._cursor = t
                return False
            other = choose and partial(choose, env.frame, self._rng)
            if self._is_users and not at_random:
                other = partial(self._ask, timestep + t * env.num_envs)
            if episodes := step(t, other):
                self._tally.add_episodes(episodes, self._info_keys)
        self._cursor, self.taken = 0, self._length
        return True

    def _plan(self, timestep: int, at_random: bool) -> None:
        buffers, kinds = self._buffers, self._buffers["kind"]
        drawn = self._draw(self._rng, self._length)
        if at_random or self._is_users:
            kinds[...] = _RANDOM
        else:
            labels = Choices(
                None, *np.arange(len(KINDS)).repeat(kinds.size).reshape(-1, kinds.size)
            )
            arguments = self._arguments.constants | self._arguments.at(timestep)
            kinds[...] = self._explore(labels, self._rng, **arguments).reshape(kinds.shape)
        if self._longest > 1:
            self._hold({k: x for k, x in drawn.items() if k.startswith(RANDOM)} | {"kind": kinds})
        for name, noise in drawn.items():
            buffers[name][...] = noise

    def _hold(self, plan: Arrays) -> None:
        """Repeats each draw for a Zipf(2) number of steps, as Dabney et al. 2021 repeat random
        actions. Greedy steps come in runs too, so epsilon stays the share of random ones."""
        length, envs = self._length, self.env.num_envs
        durations = np.minimum(self._rng.zipf(2, (length, envs)), self._longest)
        begins = self._holding + durations.cumsum(0) - durations
        times = np.arange(length)[:, None, None]
        draws = (begins <= times).sum(1)  # 0: the last step's goes on
        lanes = np.arange(envs)
        for name, drawn in plan.items():
            last = self._recorder.noise[name][None]
            drawn[...] = np.concatenate([last, drawn])[draws, lanes]
        ends = np.concatenate([self._holding[None], begins + durations])
        self._holding = ends[draws[-1], lanes] - length

    def _ask(self, timestep: int) -> Arrays:
        env, outputs = self.env, self._outputs
        choices = Choices(
            env.obs.nest({name: env.frame[name].copy() for name in env.obs}),
            *(
                env.actions.nest({k: outputs[f"{x}.{k}"].copy() for k in env.actions})
                for x in KINDS
            ),
        )
        arguments = self._arguments.constants | self._arguments.at(timestep)
        chosen = self._explore(choices, self._rng, **arguments)
        actions = read_leaves(self._config.target, env.actions, chosen, (env.num_envs,))
        for name, leaf in env.actions.items():
            actions[name] = actions[name].astype(leaf.space.dtype)
            if illegal := [each for each in actions[name] if not leaf.space.contains(each)]:
                raise UserError(
                    f"{self._config.target} chose {illegal[0]}, which is not in {leaf.space}.\n"
                    "Clip its actions to the space. The env was not given this one."
                )
        return actions

    def abandon(self) -> None:
        self.env.abandon()
        self._cursor = 0

    def state(self) -> dict[str, Any]:
        return self._unused_state or {
            "env": self.env.state(),
            "rng": self._rng.bit_generator.state,
            "holding": [self._holding, self._recorder.noise],
            "cursor": self._cursor,
            "buffers": self._buffers if self._cursor else {},
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        if self.is_finished:
            self._unused_state = state
            return None
        self._rng.bit_generator.state = state["rng"]
        if not self.env.load_state(state["env"]):
            return self.env.start_anew(self._rng)
        self._holding, noise = state.get("holding", (self._holding, {}))
        self._cursor = state.get("cursor", 0)
        for own, saved in (self._recorder.noise, noise), (self._buffers, state.get("buffers", {})):
            for name, array in saved.items():
                own[name][...] = array
        return self.env.difference

    def close(self) -> None:
        self.env.close()


@torch.no_grad()
def _choices(network: Network, gives_all: bool, inputs: Tensors) -> Tensors:
    """The actions of each env's `kind`, and perhaps those of every kind."""
    distribution, inputs = network.distribution, moved(inputs, network.device)
    logits = network(inputs)[0]
    sampled, greedy = distribution.choose(logits, inputs), distribution.choose(logits, {})
    kinds, outputs = (sampled, greedy, distribution.uniform(logits, inputs)), {}
    is_sampled, is_greedy = inputs["kind"] == 0, inputs["kind"] == 1
    for name, leaf in network.actions.items():
        first, second, third = options = [each[name] for each in kinds]
        shape = -1, *[1] * len(leaf.shape)
        outputs[name] = first.where(
            is_sampled.view(shape), second.where(is_greedy.view(shape), third)
        )
        if gives_all:
            outputs |= {f"{kind}.{name}": x for kind, x in zip(KINDS, options, strict=True)}
    return outputs
