"""A policy wired to a batch of envs, through arrays that both sides use in place."""

from collections.abc import Sequence
from functools import partial

from torchpolicy.envs.base import BatchedEnv, Episode
from torchpolicy.fastpath import Mode, Program
from torchpolicy.network import Network
from torchpolicy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors, nearest_zero


class Wiring:
    """Where the network's `inputs` come from: the env, or the `state` that each step hands on."""

    def __init__(self, network: Network, env: BatchedEnv) -> None:
        previous = network.previous_action
        self.state = network.initial_state(env.num_envs)
        self.state |= nearest_zero(previous.leaves, env.num_envs) if previous else {}
        following = [*network.state_outputs, *(network.actions if previous else ())]
        self.sources = dict(zip(self.state, following, strict=True))  # outputs, by state
        available = env.frame | self.state | {"prev_reward": env.rewards}
        self.inputs = {name: available[name] for name in network.env_inputs + network.state_inputs}
        self.needed = [*network.actions, *network.state_outputs]  # outputs


def bind(network: Network, inputs: Tensors, wanted: Sequence[str], mode: Mode) -> Program:
    return Program(partial(network.act, wanted=wanted), network, inputs, mode)


class Actor:
    """Each step is `decide()`, which fills `outputs`, and then `advance()`."""

    def __init__(
        self,
        policy: TorchPolicy,
        env: BatchedEnv,
        mode: Mode,
        noise: Arrays,
        outputs: Sequence[str] = (),
    ) -> None:
        """With no `noise` it takes the most likely actions."""
        self.policy, self.env, network = policy, env, policy.network
        self.wiring = wiring = Wiring(network, env)
        program = bind(network, as_tensors(wiring.inputs | noise), [*wiring.needed, *outputs], mode)
        self.decide = program.run
        self.outputs = {name: tensor.numpy() for name, tensor in program.outputs.items()}
        self._actions = [self.outputs[name] for name in network.actions]
        self._carried = [(wiring.state[k], self.outputs[x]) for k, x in wiring.sources.items()]

    def advance(self) -> list[Episode]:
        episodes = self.env.step(self._actions)
        for state, following in self._carried:
            state[...] = following
        return episodes
