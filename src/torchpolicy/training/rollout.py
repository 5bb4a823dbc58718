"""Collects experience into preallocated buffers, and turns it into a batch to learn from."""

from typing import Any

import numpy as np
import torch

from torchpolicy.devices import moved
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode, Program
from torchpolicy.losses import gae
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import ALONE, Ranks
from torchpolicy.runs.metrics import Tally
from torchpolicy.spaces.leaves import Arrays, Leaves, Tensors, as_tensors
from torchpolicy.training.actor import Actor
from torchpolicy.training.signals import StopRequest

MAX_BYTES = 16 * 2**30


class Rollout:
    """After `collect`, `batch` holds [T x N] rows, and the policy's normalisers have seen them."""

    def __init__(
        self, policy: TorchPolicy, env: BatchedEnv, seed: int, mode: Mode, ranks: Ranks = ALONE
    ) -> None:
        self._ranks = ranks
        self._policy, self._env, self.rng = policy, env, np.random.default_rng(seed)
        network = policy.network
        self._length = length = policy.config.rollout_length
        self.size = length * env.num_envs
        # A small MLP costs by the operation, so its critic waits for one pass at the end.
        self._values_later = policy.acting_mode > Mode.EAGER and not (
            network.has_images or network.state_inputs or env.num_envs > 32
        )
        samples = list(Leaves("sample", policy.action_space))
        recorded = [*samples, "logits", *["value"] * (not self._values_later)]
        noise = network.distribution.noise(np.random.default_rng(0), env.num_envs)
        self._actor = actor = Actor(policy, env, mode, noise, recorded)

        before = actor.inputs | {name: actor.outputs[name] for name in recorded}
        ends: Arrays = {"terminated": env.terminated, "truncated": env.truncated}
        final_values = np.zeros(env.num_envs, np.float32)
        ends |= {"rewards": env.rewards, "final_values": final_values}
        columns = before | ends | noise
        if (length + 1) * sum(array.nbytes for array in columns.values()) > MAX_BYTES:
            raise UserError(
                "a rollout would take over 16 GiB.\nLower rollout_length or env.num_envs."
            )
        # One row more than the steps, for what follows the last one.
        self._buffers = {k: np.zeros((length + 1, *x.shape), x.dtype) for k, x in columns.items()}
        self._noise, self._before = (
            [(self._buffers[name], array) for name, array in group.items()]
            for group in (noise, before)
        )
        self._cursor = 0

        # The value of the observation that ended an episode, in that episode's state.
        final = actor.inputs | env.final
        final.pop("episode_start", None)
        self._final_value = actor.bind(final, ["value"], policy.acting_mode)
        if policy.config.epochs * policy.config.minibatches > 1:
            mode = policy.acting_mode  # too small a share of the work to repay a build
        # As tensors, so that runs with other values share the compiled code.
        discounts = torch.tensor([policy.config.loss.gamma, policy.config.loss.gae_lambda])
        inputs = as_tensors(self._buffers) | {"discounts": discounts}
        self._finish = Program(self._advantages, network, inputs, mode)
        outputs = dict(self._finish.outputs)
        self.moments = {k: outputs.pop(k) for k in list(outputs) if k.startswith("moments.")}
        kept = {name: self._buffers[name][:length] for name in [*actor.inputs, *samples, "logits"]}
        self.batch = {name: x.flatten(0, 1) for name, x in as_tensors(kept).items()} | outputs

    def collect(self, tally: Tally, stop: StopRequest) -> bool:
        """False if it was stopped part of the way; a later call goes on from there."""
        actor, env, buffers = self._actor, self._env, self._buffers
        rewards, terminated, truncated = (
            buffers[k] for k in ("rewards", "terminated", "truncated")
        )
        if self._cursor == 0:
            terminated[:] = truncated[:] = False
            drawn = self._policy.network.distribution.noise(self.rng, self._length, env.num_envs)
            for name, noise in drawn.items():
                buffers[name][:-1] = noise
        for t in range(self._cursor, self._length):
            if stop.signal:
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
                tally.add_episodes(episodes, self._policy.config.env.log_info)
                if any(env.truncated[episode.row] for episode in episodes):
                    buffers["final_values"][t] = self._value_of_final()
        self._cursor = 0
        if self._values_later:
            for name, current in actor.inputs.items():
                buffers[name][-1] = current
        else:  # rows that have just started an episode get a wrong value here, which GAE never uses
            for name, final in env.final.items():
                final[...] = env.frame[name]
            buffers["value"][-1] = self._value_of_final()
        self._finish.run()
        if self._ranks.size > 1 and self.moments:
            self._merge_every_ranks_moments()
        return True

    def _merge_every_ranks_moments(self) -> None:
        widths = [moments.shape[1] for moments in self.moments.values()]
        for joined in self._ranks.stack(torch.cat(list(self.moments.values()), dim=1)):
            moments = dict(zip(self.moments, joined.split(widths, dim=1), strict=True))
            self._policy.network.merge(moments, self.size)

    def statistics(self) -> dict[str, float]:
        """Of the last batch."""
        errors, returns = (self.batch[name].numpy().var() for name in ("advantages", "returns"))
        return {"value/explained_variance": float(1 - errors / returns)} if returns > 0 else {}

    def _value_of_final(self) -> np.ndarray:
        self._final_value.run()
        return self._final_value.outputs["value"].numpy()

    def _advantages(self, buffers: Tensors) -> Tensors:
        network, config = self._policy.network, self._policy.config
        if not self._values_later:  # images need not be sent to a GPU
            unused = network.obs.keys() - network.normalizers.keys()
            buffers = {name: buffer for name, buffer in buffers.items() if name not in unused}
        buffers = dict(moved(buffers, network.device))
        gamma, gae_lambda = buffers.pop("discounts").unbind()
        steps = {name: buffer[:-1] for name, buffer in buffers.items()}
        rows = {name: tensor.flatten(0, 1) for name, tensor in steps.items()}
        with torch.no_grad():
            if self._values_later:
                inputs = {name: buffers[name].flatten(0, 1) for name in network.env_inputs}
                values = network.act(inputs, ["value"])["value"].view(self._length + 1, -1)
            else:
                values = buffers["value"]
            rewards, limit = (
                steps["rewards"].float(),
                None if config.dynamics else config.env.reward_clip,
            )
            rewards = rewards if limit is None else rewards.clamp(-limit, limit)
            ends = steps["final_values"], steps["terminated"], steps["truncated"]
            advantages = gae(rewards, values, *ends, gamma, gae_lambda)
            returns = (advantages + values[:-1]).flatten()
            moments = network.measure(rows | {"returns": returns})
            # Only now: the values and logits must come from the statistics that were acted on.
            if self._ranks.size == 1:
                network.merge(moments, self.size)
            return moments | {
                "advantages": advantages.flatten(),
                "returns": returns,
                "logp": network.distribution.log_prob(rows["logits"], rows),
            }

    def state(self) -> dict[str, Any]:
        return {
            "env": self._env.state(),
            "rng": self.rng.bit_generator.state,
            "model_state": self._actor.state,
            "cursor": self._cursor,
            "buffers": self._buffers if self._cursor else {},
        }

    def load_state(self, state: dict[str, Any]) -> bool:
        """Whether the episodes in progress came back exactly."""
        self.rng.bit_generator.state = state["rng"]
        if not self._env.load_state(state["env"]):
            return False
        for name, saved in state["model_state"].items():
            self._actor.state[name][...] = saved
        # A change of `compile` can change what is recorded; the unfinished rollout is then dropped.
        if state["buffers"].keys() == self._buffers.keys():
            self._cursor = state["cursor"]
            for name, saved in state["buffers"].items():
                self._buffers[name][...] = saved
        return True
