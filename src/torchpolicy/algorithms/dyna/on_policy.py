"""The planner of any other world: PPO in an ensemble of networks."""

import math
from typing import Any

import numpy as np

from torchpolicy.algorithms.base import Algorithm
from torchpolicy.algorithms.dyna.behaviour import Behaviour
from torchpolicy.algorithms.dyna.dynamics import Dynamics
from torchpolicy.algorithms.dyna.fitting import ModelFitter
from torchpolicy.algorithms.dyna.imagination import ImaginedEnvs, Rules
from torchpolicy.algorithms.dyna.trials import ImaginedTrials
from torchpolicy.algorithms.minibatches import Minibatches
from torchpolicy.experience.replay import Replay
from torchpolicy.experience.tensor_rollout import TensorRollout
from torchpolicy.runs.metrics import Tally
from torchpolicy.runs.stateful import RandomStream, Stateful
from torchpolicy.schedules import interpolate
from torchpolicy.seeding import Stream
from torchpolicy.spaces.columns import info_keys


class PpoPlanner:
    def __init__(
        self,
        algorithm: Algorithm,
        replay: Replay,
        episodes: int,
        behaviour: Behaviour | None = None,
    ) -> None:
        """`episodes` are those of a trial."""
        policy, setup, settings = algorithm.policy, algorithm.setup, algorithm.settings
        self._algorithm, self._replay, modes = algorithm, replay, setup.modes
        saved = setup.saved["dynamics"].get("weights") if setup.saved else None
        dynamics = Dynamics.of_ensemble(policy.spaces, policy.config, saved, policy.device)
        self.fitter = ModelFitter(dynamics, replay, modes.of(users_code=False))
        count = settings.imagination.num_envs
        self._envs = ImaginedEnvs(dynamics, replay, count, modes, behaviour)
        context = algorithm.rollout_context()._replace(tally=Tally())  # its episodes are not logged
        self._envs.watch(info_keys(context.columns))
        self._episodes = context.tally
        self.rollout = TensorRollout(context, self._envs, algorithm.seed(Stream.IMAGINATION))
        self._minibatches = Minibatches(algorithm, self.rollout)
        self.trials = ImaginedTrials(policy, dynamics, replay, episodes, modes, behaviour)

    def fit(self) -> dict[str, float]:
        seed = self._algorithm.seed(Stream.DYNAMICS, self.fitter.learner.updates)
        return self.fitter.fit(np.random.default_rng(seed), self._algorithm.steps)

    def improve(self, timestep: int, curiosity: float = 0.0, pessimism: float = 0.0) -> None:
        """One rollout in the model, and its epochs. The two weights are in `reward_size`s."""
        algorithm, settings = self._algorithm, self._algorithm.settings.imagination
        rules = Rules(
            round(interpolate(settings.horizon, timestep)),
            math.inf if curiosity else self.penalty(timestep),
            settings.max_novelty or math.inf,
            curiosity * self.reward_size(),
            algorithm.config.env.reward_clip or math.inf,
            pessimism * self.reward_spread(),
        )
        self._envs.imagined.follow(np.arange(self._replay.size), rules)
        self._envs.reset([algorithm.seed(Stream.IMAGINATION, algorithm.updates)])
        self.rollout.collect(timestep)
        self._episodes.rows.clear()
        self._minibatches.learn(timestep)
        algorithm.tally.add_each(self.rollout.statistics())

    def reward_size(self) -> float:
        rewards = self.fitter.model.rewards
        return (rewards.mean.square() + rewards.var).sqrt().item() or 1.0

    def reward_spread(self) -> float:
        return max(self.fitter.model.rewards.var.sqrt().item(), self.reward_size() / 4)

    def penalty(self, timestep: int) -> float:
        """For leaving the range of real states: a low reward over (1 - gamma)."""
        model, gamma = self.fitter.model, self._algorithm.settings.loss.at(timestep)[0]
        poor = (model.rewards.mean - 2 * model.rewards.var.sqrt()).maximum(model.seen_rewards[0])
        limit = self._algorithm.config.env.reward_clip or math.inf
        return max(min(poor.item(), 0.0), -limit) / max(1 - gamma, 1e-3)

    def parts(self) -> dict[str, Stateful]:
        return {
            "dynamics": self.fitter,
            "actions": RandomStream(self.rollout.rng),
            "minibatches": RandomStream(self._minibatches.rng),
        }

    def results(self) -> dict[str, Any]:
        return {"planner": "ppo", "dynamics_updates": self.fitter.learner.updates}

    def summary(self) -> list[str]:
        return []
