"""Experience in preallocated buffers, and the batch that it gives to learn from."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt

from torchpolicy.config.arguments import function_of
from torchpolicy.config.schema import Config, Forgetting, NamedTarget
from torchpolicy.config.settings import Settings, Workload, fill_nulls
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.experience.actor import Wiring
from torchpolicy.experience.advantages import MOMENTS, STATISTIC, Advantages, Discounts
from torchpolicy.fastpath import Modes, Program
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.ranks import Ranks
from torchpolicy.processes.signals import StopRequest
from torchpolicy.processes.workers import Joined, Workers
from torchpolicy.runs.metrics import Tally
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.columns import matching
from torchpolicy.spaces.leaves import Leaves, Tensors, as_tensors

MAX_BYTES = 16 * 2**30
_USUAL = {  # for nulls, until an algorithm has seen the env
    "optimizer.lr": 2e-3,
    "loss.gamma": 0.995,
    "loss.entropy_coeff": 0.0,
    "loss.normalize_advantages": False,
    "model.activation": "relu",
    "forgetting.returns": 15,
}
ROLLOUTS_WANTED, SHORTEST, LONGEST, FEWEST_ROWS = 128, 32, 256, 256


class RolloutSettings(Settings):
    loss: Discounts
    rollout_length: PositiveInt
    postprocess: NamedTarget | None = None
    forgetting: Forgetting = Forgetting()

    may_change: ClassVar[tuple[str, ...]] = "postprocess", "forgetting"
    fixed: ClassVar[tuple[str, ...]] = ("postprocess._target_",)

    @classmethod
    def fill(cls, values: dict[str, Any], total_steps: float) -> None:
        super().fill(values, total_steps)
        fill_nulls(values, _USUAL)
        if values["loss"].get("bounds_coeff", 0) is None:  # a user's loss may not take it
            del values["loss"]["bounds_coeff"]
        if values.get("rollout_length", 0) is None:
            envs, sequence = values["env"].get("num_envs"), values["model"].get("sequence_length")
            values["rollout_length"] = _length_for(total_steps, _count(envs), _count(sequence))

    def rollout_size(self, config: Config) -> int:
        return config.env.num_envs * self.rollout_length

    def updates_per_rollout(self, config: Config) -> int:
        return 1

    def check(self, config: Config) -> None:
        if self.postprocess is not None:
            function_of("postprocess", self.postprocess)
        if (length := config.model.sequence_length) and self.rollout_length % length:
            raise UserError(
                f"model.sequence_length={length} must divide rollout_length={self.rollout_length}."
            )

    def workload(self, config: Config) -> Workload:
        size = self.rollout_size(config)
        # Compiling saves about as much on ten steps of acting as on one update.
        each = self.updates_per_rollout(config) + self.rollout_length / 10
        return Workload(config.total_steps / size * each, size, size)


def _count(value: object) -> int:
    """1 for a value that validation is about to refuse."""
    return value if isinstance(value, int) and value > 0 else 1


def _length_for(total_steps: float, envs: int, sequence_length: int) -> int:
    """A short run needs short rollouts, or its policy would improve only a few times."""
    wanted = max(total_steps / ROLLOUTS_WANTED, FEWEST_ROWS) / envs
    length = 2 ** round(math.log2(max(SHORTEST, min(LONGEST, wanted))))
    return sequence_length * math.ceil(length / sequence_length)


class Context(NamedTuple):
    """What a rollout takes from the run around it."""

    policy: TorchPolicy
    modes: Modes
    ranks: Ranks
    stop: StopRequest
    tally: Tally  # gets the episodes
    columns: frozenset[str]  # beyond those that every batch has


class Rollout(Stateful):
    """After `collect`, `batch` holds [T x N] rows, and the policy's normalisers have seen them."""

    def __init__(
        self, context: Context, env: BatchedEnv, wiring: Wiring, columns: Tensors, seed: int
    ) -> None:
        """`columns` is one step of each buffer: the network's inputs, `sample...`, `logits`,
        `rewards`, `terminated`, `truncated`, perhaps `value`, and whatever else `_fill` needs."""
        self._context, self._policy, self.env, self._wiring = context, context.policy, env, wiring
        self.rng, self._config = np.random.default_rng(seed), context.policy.config
        settings: RolloutSettings = self._config.settings
        self._length = length = settings.rollout_length
        self.size = length * env.total
        self.steps = self.size * context.ranks.replicas  # that one `collect` takes, over all ranks
        columns = columns | {"final_values": columns["rewards"].float()}
        if (length + 1) * sum(tensor.nbytes for tensor in columns.values()) > MAX_BYTES:
            raise UserError(
                "a rollout would take over 16 GiB.\nLower rollout_length or env.num_envs."
            )
        # One row more than the steps, for what follows the last one.
        self._buffers = {name: x.new_zeros((length + 1, *x.shape)) for name, x in columns.items()}
        self._joined, whole = None, self._buffers
        if isinstance(context.ranks, Workers):
            own = {name: buffer.numpy() for name, buffer in self._buffers.items()}
            self._joined = Joined(context.ranks, own, env.part, env.total)
            whole = as_tensors(self._joined.arrays)
        self._cursor = 0  # the steps of an unfinished rollout

        self._advantages = advantages = Advantages(
            self._policy,
            settings.loss,
            settings.postprocess,
            None if env.clips_rewards else self._config.env.reward_clip,
            merges=context.ranks.replicas == 1,
            gives_rewards="rewards" in context.columns,
        )
        self._scheduled = advantages.inputs_at(0)
        is_hot = settings.updates_per_rollout(self._config) == 1
        mode = context.modes.with_model(advantages.calls_users_code, is_hot)
        inputs = whole | as_tensors(self._scheduled)
        try:
            self._finish = Program(advantages, self._policy.objective.module, inputs, mode)
        except Exception as error:
            error.add_note("This was a trial at start-up, on a rollout of zeros.")
            raise
        outputs = dict(self._finish.outputs)
        self.moments, self._statistics = (
            {name: outputs.pop(name) for name in list(outputs) if name.startswith(prefix)}
            for prefix in (MOMENTS, STATISTIC)
        )
        kept = [*wiring.inputs, *Leaves("sample", self._policy.action_space), "logits"]
        kept += matching(columns, context.columns - {"noise"})
        self.batch = {name: whole[name][:-1].flatten(0, 1) for name in kept} | outputs

    @abstractmethod
    def _fill(self) -> bool:
        """Takes the steps. The extra row gets the next `value` or, with none, the next inputs."""

    def collect(self, timestep: int = 0) -> bool:
        """False if it was stopped part of the way; a later call goes on from there."""
        if not self._fill():
            return False
        if self._joined is not None:
            self._joined.fill()
        if self._advantages.varies:
            for name, values in self._advantages.inputs_at(timestep).items():
                self._scheduled[name][...] = values
        self._finish.run()
        if self._context.ranks.replicas > 1 and self.moments:
            self._merge_every_ranks_moments()
        return True

    def _merge_every_ranks_moments(self) -> None:
        widths = [moments.shape[1] for moments in self.moments.values()]
        for joined in self._context.ranks.stack(torch.cat(list(self.moments.values()), dim=1)):
            moments = dict(zip(self.moments, joined.split(widths, dim=1), strict=True))
            self._policy.network.merge(moments, self.size, self._config.settings.forgetting)

    def statistics(self) -> dict[str, float]:
        """Of the last batch."""
        own = {name.removeprefix(STATISTIC): x.item() for name, x in self._statistics.items()}
        errors, returns = (
            self.batch[name].var(correction=0).item() for name in ("advantages", "returns")
        )
        return own | ({"value/explained_variance": 1 - errors / returns} if returns > 0 else {})

    def abandon(self) -> None:
        self.env.abandon()
        self._cursor = 0

    def state(self) -> dict[str, Any]:
        return {
            "env": self.env.state(),
            "rng": self.rng.bit_generator.state,
            "model_state": self._wiring.state,
            "cursor": self._cursor,
            "buffers": self._buffers if self._cursor else {},
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        self.rng.bit_generator.state = state["rng"]
        if not self.env.load_state(state["env"]):
            return self.env.start_anew(self.rng)
        for name, saved in state["model_state"].items():
            self._wiring.state[name][...] = saved
        # A change of `compile` can change what is recorded; the unfinished rollout is then dropped.
        if state["buffers"].keys() == self._buffers.keys():
            self._cursor = state["cursor"]
            for name, saved in state["buffers"].items():
                self._buffers[name].copy_(torch.from_numpy(saved))
        return self.env.difference

    def close(self) -> None:
        self.env.close()
