"""The one way to act in an env from Python and record it, through arrays that are used in place."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from torchpolicy.envs.base import BatchedEnv, Episode
from torchpolicy.fastpath import Mode, Program
from torchpolicy.policy.network import Network
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors, nearest_zero
from torchpolicy.spaces.masks import MASK


class Wiring:
    """Where the network's `inputs` come from: the env, or the `state` that each step hands on."""

    def __init__(self, network: Network, env: BatchedEnv) -> None:
        self.state, following = network.initial_state(env.num_envs), [*network.state_outputs]
        if network.previous_action is not None:
            self.state |= nearest_zero(network.previous_action.leaves, env.num_envs)
            following += network.actions
        self.sources = dict(zip(self.state, following, strict=True))  # outputs, by state
        available = env.frame | self.state | {"prev_reward": env.rewards}
        self.inputs = {name: available[name] for name in network.env_inputs + network.state_inputs}
        self.needed = [*network.actions, *network.state_outputs]  # outputs


def bind(network: Network, inputs: Tensors, wanted: Sequence[str], mode: Mode) -> Program:
    return Program(partial(network.act, wanted=wanted), network, inputs, mode)


class Recorder:
    """Steps an env with the actions that `decide` puts in `outputs`."""

    clipped = 0  # of its actions, to their bounds

    def __init__(
        self,
        env: BatchedEnv,
        decide: Callable[[], None],
        outputs: Arrays,
        inputs: Arrays | None = None,
        noise: Arrays | None = None,
    ) -> None:
        self.env, self._decide_now, self.outputs, self.noise = env, decide, outputs, noise or {}
        self._actions = [outputs[name] for name in env.actions]
        self._carried: list[tuple[np.ndarray, np.ndarray]] = []  # a state, and its next value

        # One step of every column that it can record, from before the env's step and after it.
        self._before = (inputs or {}) | env.frame | outputs
        self._after = {"rewards": env.rewards, **env.info}
        self._endings = {"terminated": env.terminated, "truncated": env.truncated}
        self._after |= {NEXT + k: x for k, x in env.frame.items() if k in env.obs or k == MASK}
        self.columns = self._before | self._after | self._endings | self.noise
        self.record_into({})

    def _draw_noise(self, rng: np.random.Generator) -> Arrays:
        return {}

    def record_into(self, buffers: Arrays) -> None:
        """`buffers` are [steps, envs, ...], by column. Those of the noise are read, not written."""
        self._buffers = buffers
        self._given, self._first, self._last, self._flags = (
            [(buffers[name], array) for name, array in group.items() if name in buffers]
            for group in (self.noise, self._before, self._after, self._endings)
        )

    def step(self, t: int = 0, choose: Callable[[], Arrays] | None = None) -> list[Episode]:
        """`choose` may replace the policy's actions. Returns the episodes that ended."""
        if t == 0:  # they are then written only where an episode ends
            for buffer, _ in self._flags:
                buffer.fill(False)
        for buffer, current in self._given:
            current[...] = buffer[t]
        self._decide_now()
        if choose is not None:
            for name, actions in choose().items():
                self.outputs[name][...] = actions
        for buffer, current in self._first:
            buffer[t] = current
        episodes = self.env.step(self._actions)
        for buffer, current in self._last:
            buffer[t] = current
        for state, following in self._carried:
            state[...] = following
        if episodes:
            self._record_endings(t, [episode.row for episode in episodes])
        return episodes

    def advise(self) -> Arrays:
        """What it would do in an env that another steps. Call `follow` next."""
        self._decide_now()
        return {name: self.outputs[name].copy() for name in self.env.actions}

    def follow(self, taken: Arrays) -> None:
        for name, actions in taken.items():
            self.outputs[name][...] = actions
        for state, following in self._carried:
            state[...] = following

    def _record_endings(self, t: int, rows: list[int]) -> None:
        buffers = self._buffers
        for buffer, current in self._flags:
            buffer[t] = current
        for name, last in self.env.final.items():
            if NEXT + name in buffers:
                buffers[NEXT + name][t, rows] = last[rows]
        if NEXT + MASK in buffers:  # where there is no last mask, the one before stands in
            last = buffers[NEXT + MASK][t]
            for row in rows:
                if MASK not in self.env.final or not last[row].any():
                    last[row] = buffers[MASK][t, row]

    @cached_property
    def _one_step(self) -> Arrays:
        self.record_into({name: array[None].copy() for name, array in self.columns.items()})
        return self._buffers

    def transition(
        self, rng: np.random.Generator, choose: Callable[[], Arrays] | None = None
    ) -> tuple[Arrays, list[Episode]]:
        """One step, as a copy of every column."""
        buffers = self._one_step
        for name, noise in self._draw_noise(rng).items():
            buffers[name][0] = noise
        episodes = self.step(0, choose)
        return {name: buffer[0].copy() for name, buffer in buffers.items()}, episodes


class Actor(Recorder):
    def __init__(
        self,
        policy: TorchPolicy,
        env: BatchedEnv,
        mode: Mode,
        samples: bool = False,
        outputs: Sequence[str] = (),
    ) -> None:
        """Unless it `samples`, it takes the most likely actions."""
        self.policy, network = policy, policy.network
        self.wiring = wiring = Wiring(network, env)
        noise = (
            network.distribution.noise(np.random.default_rng(0), env.num_envs) if samples else {}
        )
        inputs = as_tensors(wiring.inputs | noise)
        self.program = bind(network, inputs, [*wiring.needed, *outputs], mode)
        arrays = {name: tensor.numpy() for name, tensor in self.program.outputs.items()}
        super().__init__(env, self.program.run, arrays, wiring.inputs, noise)
        self._carried = [(wiring.state[k], arrays[x]) for k, x in wiring.sources.items()]

    def _draw_noise(self, rng: np.random.Generator) -> Arrays:
        return self.policy.network.distribution.noise(rng, self.env.num_envs) if self.noise else {}
