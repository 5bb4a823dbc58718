"""A policy wired to a batch of envs, through arrays that both sides use in place."""

from collections.abc import Sequence
from functools import partial

from torchpolicy.envs.base import BatchedEnv, Episode
from torchpolicy.fastpath import Mode, Program
from torchpolicy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Arrays, as_tensors, nearest_zero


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
        self.policy, self.env = policy, env
        network = policy.network
        previous = network.previous_action
        # What one step hands to the next.
        self.state = network.initial_state(env.num_envs)
        self.state |= nearest_zero(previous.leaves, env.num_envs) if previous else {}
        available = env.frame | self.state | {"prev_reward": env.rewards}
        self.inputs = {name: available[name] for name in network.env_inputs + network.state_inputs}
        wanted = [*network.actions, *network.state_outputs, *outputs]
        program = self.bind(self.inputs | noise, wanted, mode)
        self.decide = program.run
        self.outputs = {name: tensor.numpy() for name, tensor in program.outputs.items()}
        self._actions = [self.outputs[name] for name in network.actions]
        next_state = [self.outputs[name] for name in network.state_outputs]
        next_state += self._actions if previous else []
        self._carried = list(zip(self.state.values(), next_state, strict=True))

    def bind(self, inputs: Arrays, wanted: Sequence[str], mode: Mode) -> Program:
        network = self.policy.network
        act = partial(network.act, wanted=wanted)
        return Program(act, network, as_tensors(inputs), mode)

    def advance(self) -> list[Episode]:
        episodes = self.env.step(self._actions)
        for state, following in self._carried:
            state[...] = following
        return episodes
