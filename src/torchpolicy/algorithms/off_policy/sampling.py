"""Minibatches from a replay, with a share from a dataset and a share relabelled in hindsight."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchpolicy.algorithms.off_policy.settings import HINDSIGHT, SamplingSettings, no_memory
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.envs.vector import VectorEnvs
from torchpolicy.errors import UserError
from torchpolicy.experience.hindsight import ACHIEVED, DESIRED, Hindsight
from torchpolicy.experience.ring import Ring
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.columns import NEXT, info_keys
from torchpolicy.spaces.leaves import Arrays, nearest_zero

log = logging.getLogger(__name__)
MOST_BYTES = 8 * 2**20  # of the minibatches that are drawn at once, unless one is larger


class Share(NamedTuple):
    """Of each minibatch."""

    ring: Ring
    share: float
    recency: float = 1.0


class Sampler(Stateful):
    """`batch` holds several minibatches end to end, since one draw for all costs little more."""

    def __init__(
        self,
        settings: SamplingSettings,
        policy: TorchPolicy,
        frame: Arrays,
        minibatches: int,
        seed: int,
    ) -> None:
        """`frame` has legal rows of the network's inputs."""
        self._settings, self._rng = settings, np.random.default_rng(seed)
        example = {name: x[:1] for name, x in frame.items()}
        example |= {NEXT + name: x for name, x in example.items()}
        example |= nearest_zero(policy.network.actions, 1)
        example |= {"rewards": np.zeros(1, np.float32), "n_steps": np.ones(1, np.float32)}
        example["terminated"] = np.zeros(1, bool)
        size = settings.minibatch_size
        fitting = MOST_BYTES // (size * sum(x.nbytes for x in example.values()))
        self.rows = np.arange(max(min(minibatches, fitting), 1) * size).reshape(-1, size)
        self.batch = {name: x.repeat(self.rows.size, axis=0) for name, x in example.items()}
        self._by_minibatch = {k: x.reshape(-1, size, *x.shape[1:]) for k, x in self.batch.items()}
        self.hindsight: Hindsight | None = None
        self._gave_up = False  # on hindsight
        self._ratio, self._is_optional = 0.0, True

    def fill(self, count: int, shares: list[Share], gamma: float) -> None:
        """The first `count` minibatches, each with the same shares."""
        settings, rng, first = self._settings, self._rng, 0
        total = 0.0
        for ring, share, recency in shares:
            total += share
            size = round(settings.minibatch_size * total) - first
            relabelled = round(size * self._ratio / (self._ratio + 1)) if self.hindsight else 0
            if real := size - relabelled:
                places = ring.draw(rng, count * real, recency)
                first = self._put(ring.gather(places, settings.loss.n_step, gamma), count, first)
            if relabelled and self.hindsight:
                places = ring.draw(rng, count * relabelled, recency)
                first = self._put(self.hindsight.relabel(ring, places, rng), count, first)

    def _put(self, rows: Arrays, count: int, first: int) -> int:
        size = len(rows["rewards"]) // count
        for name, values in rows.items():
            shaped = values.reshape(count, size, *values.shape[1:])
            self._by_minibatch[name][:count, first : first + size] = shaped
        return first + size

    def look_for_goals(self, source: EnvSource, env: BatchedEnv, ratio: float | str) -> None:
        self._is_optional = ratio == "auto"
        self._ratio = HINDSIGHT if self._is_optional else float(ratio)
        try:
            if self._ratio:
                self.hindsight = _hindsight(source, env)
        except UserError as error:
            if not self._is_optional or DESIRED in env.obs:
                self._do_without_hindsight(error)
        if self.hindsight and self._is_optional:
            log.info("This is a goal env, so steps are relabelled in hindsight.")

    def check(self, steps: Mapping[str, np.ndarray]) -> float:
        """As `Hindsight.check`, or 0."""
        try:
            return self.hindsight.check(steps) if self.hindsight else 0.0
        except UserError as error:
            self._do_without_hindsight(error)
            self._gave_up = True
            return 0.0

    def _do_without_hindsight(self, reason: UserError) -> None:
        if not self._is_optional:
            raise UserError(
                f"replay.hindsight cannot work: {reason}.\nEvery reward must be "
                "compute_reward(achieved_goal, desired_goal, info) for any info; or remove it."
            ) from reason
        log.warning("Steps are not relabelled in hindsight, since %s.", reason)
        self.hindsight = None

    def state(self) -> dict[str, Any]:
        hindsight = self.hindsight and self.hindsight.state()
        return {
            "rng": self._rng.bit_generator.state,
            "hindsight": hindsight,
            "gave_up": self._gave_up,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        if self.hindsight and state["hindsight"]:
            self.hindsight.load_state(state["hindsight"])
        elif state["gave_up"] and self._is_optional:
            self.hindsight, self._gave_up = None, True


def refuse_what_needs_more(policy: TorchPolicy) -> None:
    """Than the single steps that it draws."""
    if policy.is_recurrent():
        raise no_memory(policy.config)
    if keys := info_keys(policy.objective.needs):
        raise UserError(f"the loss needs info['{keys[0]}'], but a replay keeps no info.")


def _hindsight(source: EnvSource, env: BatchedEnv) -> Hindsight:
    goals = [env.obs.get(name) for name in (ACHIEVED, DESIRED)]
    if goals[0] is None or goals[1] is None or goals[0].shape != goals[1].shape:
        raise UserError("the observation has no achieved_goal and desired_goal of one shape")
    try:
        return Hindsight(_methods(source, env), env.frame[DESIRED], source.config.reward_clip)
    except AttributeError:
        raise UserError(f"{env.name} has no method compute_reward") from None


def _methods(source: EnvSource, env: BatchedEnv) -> Callable[[str], Any]:
    """Gives the method of a name, of one env in this process."""
    if isinstance(env, TensorEnvs):

        def on_tensors(name: str) -> Any:
            method, device = getattr(env.simulator.env, name), env.simulator.device
            return lambda *x: method(*(torch.tensor(g).to(device) for g in x[:2]), x[2]).cpu()

        return on_tensors
    if isinstance(env, VectorEnvs):
        members = getattr(env.env.unwrapped, "envs", None)
        return members[0].get_wrapper_attr if members else env.env.unwrapped.__getattribute__
    one = env.envs[0] if isinstance(env, SyncEnvs) else source.factory()
    return one.get_wrapper_attr
