"""A rollout in envs that Python steps, between calls of the policy."""

import numpy as np

from torchpolicy.envs.base import BatchedEnv
from torchpolicy.fastpath import Mode
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import Ranks
from torchpolicy.runs.metrics import Tally
from torchpolicy.spaces.leaves import Arrays, Leaves, as_tensors
from torchpolicy.training.actor import Actor, bind
from torchpolicy.training.rollout import Rollout
from torchpolicy.training.signals import StopRequest


class SteppedRollout(Rollout):
    def __init__(
        self, policy: TorchPolicy, env: BatchedEnv, seed: int, mode: Mode, ranks: Ranks
    ) -> None:
        network = policy.network
        # A small MLP costs by the operation, so its critic waits for one pass at the end.
        small = env.num_envs <= 32 and sum(x.size for x in env.final.values()) <= 8192
        is_mlp = not (network.has_images or network.state_inputs)
        self._values_later = policy.acting_mode > Mode.EAGER and small and is_mlp
        recorded = [*Leaves("sample", policy.action_space), "logits"]
        recorded += ["value"] * (not self._values_later)
        noise = network.distribution.noise(np.random.default_rng(0), env.num_envs)
        self._actor = actor = Actor(policy, env, mode, noise, recorded)
        before = actor.wiring.inputs | {name: actor.outputs[name] for name in recorded}
        ends: Arrays = {"terminated": env.terminated, "truncated": env.truncated}
        columns = as_tensors(before | ends | {"rewards": env.rewards} | noise)
        super().__init__(policy, env, actor.wiring, columns, seed, mode, ranks)
        self._arrays = {name: buffer.numpy() for name, buffer in self._buffers.items()}
        self._noise, self._before = (
            [(self._arrays[name], array) for name, array in group.items()]
            for group in (noise, before)
        )
        # The value of the observation that ended an episode, in that episode's state.
        final = actor.wiring.inputs | env.final
        final.pop("episode_start", None)
        self._final_value = bind(network, as_tensors(final), ["value"], policy.acting_mode)

    def _fill(self, tally: Tally, stop: StopRequest) -> bool:
        actor, env, buffers = self._actor, self._env, self._arrays
        rewards, terminated = buffers["rewards"], buffers["terminated"]
        truncated, info_keys = buffers["truncated"], self._policy.config.env.log_info
        if stop.signal:
            return False
        if self._cursor == 0:
            terminated[:] = truncated[:] = False
            drawn = self._policy.network.distribution.noise(self.rng, self._length, env.num_envs)
            for name, noise in drawn.items():
                buffers[name][:-1] = noise
        for t in range(self._cursor, self._length):
            if stop.signal and t:  # at 0, a resume would draw the noise again
                self._cursor = t
                return False
            for buffer, current in self._noise:
                current[...] = buffer[t]
            actor.decide()
            for buffer, current in self._before:
                buffer[t] = current
            episodes = actor.advance()
            rewards[t] = env.rewards
            if episodes:
                terminated[t], truncated[t] = env.terminated, env.truncated
                tally.add_episodes(episodes, info_keys)
                if any(env.truncated[episode.row] for episode in episodes):
                    buffers["final_values"][t] = self._value_of_final()
        self._cursor = 0
        if self._values_later:
            for name, current in actor.wiring.inputs.items():
                buffers[name][-1] = current
        else:  # rows that have just started an episode get a wrong value here, which GAE never uses
            for name, final in env.final.items():
                final[...] = env.frame[name]
            buffers["value"][-1] = self._value_of_final()
        return True

    def _value_of_final(self) -> np.ndarray:
        self._final_value.run()
        return self._final_value.outputs["value"].numpy()
