"""Experience in preallocated buffers, and the batch that it gives to learn from."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from torchpolicy.devices import moved
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode, Program
from torchpolicy.losses import gae
from torchpolicy.policy import TorchPolicy
from torchpolicy.ranks import Ranks
from torchpolicy.runs.metrics import Tally
from torchpolicy.spaces.leaves import Leaves, Tensors
from torchpolicy.training.actor import Wiring
from torchpolicy.training.signals import StopRequest

MAX_BYTES = 16 * 2**30


class Rollout(ABC):
    """After `collect`, `batch` holds [T x N] rows, and the policy's normalisers have seen them."""

    def __init__(
        self,
        policy: TorchPolicy,
        env: BatchedEnv,
        wiring: Wiring,
        columns: Tensors,
        seed: int,
        mode: Mode,
        ranks: Ranks,
    ) -> None:
        """`columns` is one step of each buffer: the network's inputs, `sample...`, `logits`,
        `rewards`, `terminated`, `truncated`, perhaps `value`, and whatever else `_fill` needs."""
        self._policy, self._env, self._wiring, self._ranks = policy, env, wiring, ranks
        self.rng, config = np.random.default_rng(seed), policy.config
        self._length = length = config.rollout_length
        self.size = length * env.num_envs
        columns = columns | {"final_values": columns["rewards"].float()}
        if (length + 1) * sum(tensor.nbytes for tensor in columns.values()) > MAX_BYTES:
            raise UserError(
                "a rollout would take over 16 GiB.\nLower rollout_length or env.num_envs."
            )
        # One row more than the steps, for what follows the last one.
        self._buffers = {name: x.new_zeros((length + 1, *x.shape)) for name, x in columns.items()}
        self._cursor = 0  # the steps of an unfinished rollout

        if config.epochs * config.minibatches > 1:
            mode = min(mode, Mode.REPLAY)  # too small a share of the work to repay a build
        # As an input, so that they can follow a schedule, and other runs share the compiled code.
        self._discounts = np.array(config.loss.discounts(0), np.float32)
        self._scheduled = any(
            isinstance(x, list) for x in (config.loss.gamma, config.loss.gae_lambda)
        )
        inputs = self._buffers | {"discounts": torch.from_numpy(self._discounts)}
        self._finish = Program(self._advantages, policy.network, inputs, mode)
        outputs = dict(self._finish.outputs)
        self.moments = {k: outputs.pop(k) for k in list(outputs) if k.startswith("moments.")}
        kept = [*wiring.inputs, *Leaves("sample", policy.action_space), "logits"]
        self.batch = {name: self._buffers[name][:-1].flatten(0, 1) for name in kept} | outputs

    @abstractmethod
    def _fill(self, tally: Tally, stop: StopRequest) -> bool:
        """Takes the steps. The extra row gets the next `value` or, with none, the next inputs."""

    def collect(self, tally: Tally, stop: StopRequest, timestep: int = 0) -> bool:
        """False if it was stopped part of the way; a later call goes on from there."""
        if not self._fill(tally, stop):
            return False
        if self._scheduled:
            self._discounts[:] = self._policy.config.loss.discounts(timestep)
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
        errors, returns = (
            self.batch[name].var(correction=0).item() for name in ("advantages", "returns")
        )
        return {"value/explained_variance": 1 - errors / returns} if returns > 0 else {}

    def _advantages(self, buffers: Tensors) -> Tensors:
        network, config = self._policy.network, self._policy.config
        if "value" in buffers:  # images need not be sent to a GPU
            unused = network.obs.keys() - network.normalizers.keys()
            buffers = {name: buffer for name, buffer in buffers.items() if name not in unused}
        buffers = dict(moved(buffers, network.device))
        gamma, gae_lambda = buffers.pop("discounts").unbind()
        steps = {name: buffer[:-1] for name, buffer in buffers.items()}
        rows = {name: tensor.flatten(0, 1) for name, tensor in steps.items()}
        with torch.no_grad():
            if (values := buffers.get("value")) is None:
                inputs = {name: buffers[name].flatten(0, 1) for name in network.env_inputs}
                values = network.act(inputs, ["value"])["value"].view(self._length + 1, -1)
            # An imagined env clips its own rewards, but not its penalties.
            limit = None if config.dynamics else config.env.reward_clip
            rewards = steps["rewards"].float()
            rewards = rewards if limit is None else rewards.clamp(-limit, limit)
            final_values = steps["final_values"]
            if "returns" in network.normalizers:  # the critic has no units before the first reward
                known = network.value_normalizer.knows_units().float()
                values, final_values = values * known, final_values * known
            ends = final_values, steps["terminated"], steps["truncated"]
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

    def state(self, is_whole: bool = True) -> dict[str, Any]:
        """After a failure it is not whole, and a resume starts new episodes."""
        return {
            "env": self._env.state() if is_whole else {"snapshot": None},
            "rng": self.rng.bit_generator.state,
            "model_state": self._wiring.state,
            "cursor": self._cursor,
            "buffers": self._buffers if self._cursor and is_whole else {},
        }

    def load_state(self, state: dict[str, Any]) -> bool:
        """Whether the episodes in progress came back exactly."""
        self.rng.bit_generator.state = state["rng"]
        if not self._env.load_state(state["env"]):
            return False
        for name, saved in state["model_state"].items():
            self._wiring.state[name][...] = saved
        # A change of `compile` can change what is recorded; the unfinished rollout is then dropped.
        if state["buffers"].keys() == self._buffers.keys():
            self._cursor = state["cursor"]
            for name, saved in state["buffers"].items():
                self._buffers[name].copy_(torch.from_numpy(saved))
        return True
