"""Off-policy learning: take some steps into a replay, then update on minibatches from it.

SAC and DQN differ only in their loss, model and defaults, which conf/loss/ names.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from torchpolicy.algorithms.base import Algorithm, Setup
from torchpolicy.algorithms.off_policy.logged import logged_steps, ring_of
from torchpolicy.algorithms.off_policy.sampling import Sampler, Share, refuse_what_needs_more
from torchpolicy.algorithms.off_policy.scales import Scales
from torchpolicy.algorithms.off_policy.settings import OffPolicySettings, SacSettings
from torchpolicy.config.schema import Config
from torchpolicy.config.settings import Traits
from torchpolicy.data.dataset import Dataset
from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.experience.explorer import Explorer
from torchpolicy.experience.hindsight import ACHIEVED, DESIRED
from torchpolicy.experience.ring import Ring
from torchpolicy.fastpath import Program
from torchpolicy.runs.stateful import Attributes, Stateful
from torchpolicy.schedules import value_at
from torchpolicy.seeding import Stream
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, as_tensors

GOAL_HORIZON = 50  # steps, in a goal env that states no time limit


class OffPolicy(Algorithm):
    Settings: ClassVar[type[OffPolicySettings]] = OffPolicySettings
    traits = Traits(explores=True, values_actions=True)
    settings: OffPolicySettings

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        if "fine_tune.min_std" in typed:
            raise UserError("fine_tune.min_std has no effect on an off-policy run. Remove it.")
        if "model.layer_norm" in typed and values["model"].get("layer_norm"):
            raise UserError("the actor of init_from has no layer norm. Remove model.layer_norm.")
        # The clone's actor is kept as it is, so that the run starts from the same actions.
        values["model"] |= {"layer_norm": False}

    @classmethod
    def suit(cls, values: dict[str, Any], nulls: Collection[str], env: BatchedEnv) -> None:
        # Where a goal pays 1, a step toward it gains 1 - gamma, which must stand out of the noise.
        if "loss.gamma" in nulls and {ACHIEVED, DESIRED} <= env.obs.keys():
            horizon = max(env.time_limit / 2 if env.time_limit else GOAL_HORIZON, 2)
            values["loss"]["gamma"] = min(values["loss"]["gamma"], 1 - 1 / horizon)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        policy, config, settings, source = self.policy, self.config, self.settings, setup.source
        assert source is not None
        refuse_what_needs_more(policy)
        env = source.open_for_training(config.env.num_envs, partial(self.seed, Stream.ENVS))
        env.keep_final_masks()
        acting = settings.rollout_length, setup.modes.with_model(), self.seed(Stream.ACTIONS)
        self._explorer = Explorer(policy, env, *acting, self.tally, setup.stop)
        self._steps_at_once = settings.rollout_length * env.num_envs

        frame = {name: env.frame[name] for name in policy.network.env_inputs}
        actions = {name: self._explorer.steps[name][0] for name in env.actions}
        most = config.total_steps + self._steps_at_once
        self._replay = Ring("replay", frame, actions, settings.replay.capacity, most)

        at_once = math.ceil(self._steps_at_once * settings.replay.updates_per_step)
        self._sampler = Sampler(settings, policy, frame, at_once, self.seed(Stream.MINIBATCHES))
        self._sampler.look_for_goals(source, env, settings.replay.hindsight)
        self._dataset = self._read_dataset(frame, actions)
        self._scales = scales = self._new_scales(env.num_envs)
        self._gamma, self._least_reward = torch.zeros(()), np.zeros((), np.float32)
        inputs = as_tensors(self._explorer.steps | {"least_reward": self._least_reward})
        mode = setup.modes.of(users_code=False)
        self._rescale = Program(scales.forward, scales, inputs | {"gamma": self._gamma}, mode)
        self._learner = self.learner_on(as_tensors(self._sampler.batch), self._sampler.rows[:1])
        self._owed = 0.0  # updates, for the steps that have been taken
        self._filled_from = 0  # the step at which the replay was empty

    def _read_dataset(self, frame: Arrays, actions: Arrays) -> Ring | None:
        if self.settings.data.source is None:
            return None
        frame, actions = ({name: x[:1] for name, x in each.items()} for each in (frame, actions))
        if (saved := self.setup.saved) is not None:  # the run has its own copy
            if saved["dataset"] is None:
                raise UserError(
                    "the run's copy of its dataset, checkpoints/dataset-*, is missing.\n"
                    "Restore it, or start a new run from this one with init_from."
                )
            rows = saved["dataset"]["counts"][0]
            return Ring("dataset", frame, actions, rows - 1, rows)
        assert self.setup.dataset is not None
        steps, gamma = logged_steps(self.setup.dataset, self.policy), self.settings.loss.gamma
        scales, check = self._new_scales(1), self._sampler.check
        return ring_of(steps, frame, actions, scales, value_at(gamma, 0), check)

    def _new_scales(self, envs: int) -> Scales:
        relabels = self._sampler.hindsight is not None
        return Scales(self.policy.network, envs, self.settings.least_spread, relabels)

    def parts(self) -> dict[str, Stateful]:
        return {
            "explorer": self._explorer,
            "replay": self._replay,
            "scales": self._scales,
            "sampler": self._sampler,
            "position": Attributes(self, "_owed", "_filled_from"),
        } | ({"dataset": self._dataset} if self._dataset is not None else {})

    def load_state(self, state: dict[str, Any]) -> str | None:
        reason = super().load_state(state)
        if not len(self._replay):
            self._owed, self._filled_from = 0.0, self.steps
        return reason

    @property
    def busy(self) -> bool:
        return self._owed >= 1

    def advance(self) -> None:
        gamma = value_at(self.settings.loss.gamma, self.steps)
        if not self.busy:
            self._collect(gamma)
        if self.busy:
            self._learn(gamma)

    def _shares(self) -> list[Share]:
        recency, share = self.settings.replay.recency, self.settings.data.share
        if self._dataset is None:
            return [Share(self._replay, 1.0, recency)]
        return [Share(self._replay, 1 - share, recency), Share(self._dataset, share)]

    def _learn(self, gamma: float) -> None:
        count = min(int(self._owed), len(self._sampler.rows))
        self._sampler.fill(count, self._shares(), gamma)
        for rows in self._sampler.rows[:count]:
            self._learner.step(self.steps, rows)
            self._owed -= 1

    def _acts_at_random(self) -> bool:
        has_a_policy = self.config.init_from is not None or self.updates > 0
        return self.steps < self._filled_from + self.settings.replay.start and not has_a_policy

    def _collect(self, gamma: float) -> None:
        replay, steps = self.settings.replay, self._explorer.steps
        start = self._filled_from + replay.start
        if not self._explorer.collect(self.steps, self._acts_at_random()):
            return
        if (limit := self.config.env.reward_clip) is not None:
            steps["rewards"].clip(-limit, limit, out=steps["rewards"])
        self._replay.add(steps)
        self._gamma.fill_(gamma)
        self._least_reward[...] = self._sampler.check(steps)
        self._rescale.run()
        self.steps += self._steps_at_once
        self._owed += min(max(self.steps - start, 0), self._steps_at_once) * replay.updates_per_step

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {"replay/size": len(self._replay)}


class SAC(OffPolicy):
    Settings: ClassVar[type[SacSettings]] = SacSettings

    @classmethod
    def complete(cls, config: Config, spaces: Spaces, dataset: Dataset | None) -> dict[str, Any]:
        leaves = Leaves("action", spaces.action).values()
        if not all(leaf.is_box for leaf in leaves):
            raise _other_actions("sac", "continuous", spaces, any(x.is_box for x in leaves), "dqn")
        if any(np.abs([x.space.low, x.space.high]).max() >= 1e18 for x in leaves):
            raise UserError(
                f"loss=sac needs bounds on its actions, but they are {spaces.action}.\n"
                "Give the space the range that makes sense, or use loss=ppo."
            )
        return super().complete(config, spaces, dataset)

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        super().fine_tune(values, typed)
        if values["model"]["distribution"] is not None:
            values["model"]["distribution"]["mean_is_action"] = True


class DQN(OffPolicy):
    @classmethod
    def complete(cls, config: Config, spaces: Spaces, dataset: Dataset | None) -> dict[str, Any]:
        leaves = Leaves("action", spaces.action).values()
        if any(leaf.is_box for leaf in leaves):
            raise _other_actions(
                "dqn", "discrete", spaces, not all(x.is_box for x in leaves), "sac"
            )
        return super().complete(config, spaces, dataset)


def _other_actions(name: str, kind: str, spaces: Spaces, is_mixed: bool, other: str) -> UserError:
    return UserError(
        f"loss={name} needs {kind} actions, but the env's are {spaces.action}.\n"
        f"Use loss={'ppo' if is_mixed else other}."
    )
