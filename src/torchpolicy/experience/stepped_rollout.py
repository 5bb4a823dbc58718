"""A rollout in envs that Python steps, between calls of the policy."""

import numpy as np

from torchpolicy.envs.base import BatchedEnv
from torchpolicy.experience.actor import Actor, bind
from torchpolicy.experience.rollout import Context, Rollout
from torchpolicy.fastpath import Mode
from torchpolicy.spaces.columns import OUTCOMES, matching
from torchpolicy.spaces.leaves import Leaves, as_tensors


class SteppedRollout(Rollout):
    def __init__(self, context: Context, env: BatchedEnv, seed: int) -> None:
        policy, modes, network = context.policy, context.modes, context.policy.network
        # A small MLP costs by the operation, so its critic waits for one pass at the end.
        small = env.total <= 32 and env.total * sum(x[0].size for x in env.final.values()) <= 8192
        is_mlp = not (network.has_images or network.state_inputs)
        self._values_later = modes.acting > Mode.EAGER and small and is_mlp
        outputs = [*Leaves("sample", policy.action_space), "logits"]
        if not self._values_later:
            outputs.append("value")
        self._actor = actor = Actor(policy, env, modes.with_model(), samples=True, outputs=outputs)
        names = [*actor.wiring.inputs, *outputs, *OUTCOMES, *actor.noise]
        names += matching(actor.columns, context.columns)
        columns = as_tensors({name: actor.columns[name] for name in names})
        super().__init__(context, env, actor.wiring, columns, seed)
        self._arrays = {name: buffer.numpy() for name, buffer in self._buffers.items()}
        actor.record_into(self._arrays)
        # The value of the observation that ended an episode, in that episode's state.
        final = actor.wiring.inputs | env.final
        final.pop("episode_start", None)
        self._final_value = bind(network, as_tensors(final), ["value"], modes.acting)

    def _fill(self) -> bool:
        actor, env, buffers = self._actor, self.env, self._arrays
        tally, stop, info_keys = self._context.tally, self._context.stop, self._config.env.log_info
        if stop.signal:
            return False
        if self._cursor == 0:
            distribution = self._policy.network.distribution
            for name, noise in distribution.noise(self.rng, self._length, env.total).items():
                buffers[name][:-1] = noise[:, env.part]
        for t in range(self._cursor, self._length):
            if stop.signal and t:  # at 0, a resume would draw the noise again
                self._cursor = t
                return False
            if episodes := actor.step(t):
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
