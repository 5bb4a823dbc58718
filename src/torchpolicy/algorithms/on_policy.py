"""A2C and PPO: collect a rollout, then take epochs of minibatch steps on it."""

from collections.abc import Collection
from typing import Any

from torchpolicy.algorithms.base import Setup
from torchpolicy.algorithms.minibatches import EpochSettings, Minibatches
from torchpolicy.algorithms.policy_gradient import PolicyGradient
from torchpolicy.config.schema import Target
from torchpolicy.config.settings import Traits
from torchpolicy.config.targets import is_built_in
from torchpolicy.runs.stateful import RandomStream, Stateful

FINE_TUNING_KL = 0.02


class A2C(PolicyGradient):
    Settings = EpochSettings
    traits = Traits(data_parallel=True, divides_work=True)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.rollout = self.new_rollout()
        self.minibatches = Minibatches(self, self.rollout)

    def advance(self) -> None:
        if self.rollout.collect(self.steps):
            self.minibatches.learn(self.steps)
            self.steps += self.rollout.steps

    def parts(self) -> dict[str, Stateful]:
        return {"minibatches": RandomStream(self.minibatches.rng)}


class PPO(A2C):
    """The same loop. Its loss and its defaults, in conf/loss/ppo.yaml, make the difference."""

    @classmethod
    def fine_tune(cls, values: dict[str, Any], typed: Collection[str]) -> None:
        loss = values["loss"]
        if is_built_in(Target.model_validate(loss)) and "loss.target_kl" not in typed:
            loss["target_kl"] = loss.get("target_kl") or FINE_TUNING_KL
