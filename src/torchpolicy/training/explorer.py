"""DYNA's real steps: picks actions as `exploration` says, and stores what happens."""

from typing import Any

import numpy as np
import torch

from torchpolicy.batches import read_leaves
from torchpolicy.config.arguments import arguments_for
from torchpolicy.config.targets import locate
from torchpolicy.data.replay import Replay
from torchpolicy.envs.base import BatchedEnv, Episode
from torchpolicy.errors import UserError
from torchpolicy.exploration import Choices
from torchpolicy.policy import TorchPolicy
from torchpolicy.schedules import interpolate
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.spaces.states import NEXT
from torchpolicy.training.actor import Actor


class Explorer:
    def __init__(self, policy: TorchPolicy, env: BatchedEnv, replay: Replay, seed: int) -> None:
        self.env, self._replay, self._rng = env, replay, np.random.default_rng(seed)
        self._distribution, self._config = policy.network.distribution, policy.config.exploration
        self._explore = locate("exploration", self._config)
        self._arguments = arguments_for("exploration", self._config, self._explore)
        self._noise = self._distribution.noise(np.random.default_rng(0), env.num_envs)
        self._actor = Actor(policy, env, policy.acting_mode, self._noise, ["logits"])
        self._previous = np.full(env.num_envs, -1)

    def step(self, timestep: int) -> list[Episode]:
        env, actions = self.env, self._choose(timestep)
        starts = env.frame["episode_start"].copy()
        rows = {name: env.frame[name].copy() for name in self._replay.states} | actions
        episodes = env.step(list(actions.values()))
        ended = env.terminated | env.truncated
        for name in self._replay.states:
            rows[NEXT + name] = following = env.frame[name].copy()
            following[ended] = env.final.get(name, rows[name])[ended]
        rows |= {"reward": env.rewards, "terminated": env.terminated, "ended": ended}
        rows |= {"episode_start": starts, "previous": np.where(starts, -1, self._previous)}
        self._previous = self._replay.add(rows | {"known": np.ones_like(ended)})
        return episodes

    def _choose(self, timestep: int) -> Arrays:
        env, actor, distribution = self.env, self._actor, self._distribution
        for name, noise in distribution.noise(self._rng, env.num_envs).items():
            self._noise[name][...] = noise
        actor.decide()
        logits = torch.from_numpy(actor.outputs["logits"]).to(actor.policy.device)
        with torch.no_grad():
            others = distribution.choose(logits, {}), distribution.uniform(logits, self._rng)
        choices = Choices(
            env.obs.nest({name: env.frame[name].copy() for name in env.obs}),
            env.actions.nest(actor.outputs),
            *(
                env.actions.nest({name: x.numpy(force=True) for name, x in each.items()})
                for each in others
            ),
        )
        scheduled = {k: interpolate(x, timestep) for k, x in self._arguments.scheduled.items()}
        chosen = self._explore(choices, self._rng, **(self._arguments.constants | scheduled))
        actions = read_leaves(self._config.target, env.actions, chosen, (env.num_envs,))
        for name, leaf in env.actions.items():
            actions[name] = actions[name].astype(leaf.space.dtype)
            for action in (each for each in actions[name] if not leaf.space.contains(each)):
                raise UserError(
                    f"{self._config.target} chose {action}, which is not in {leaf.space}.\n"
                    "Clip its actions to the space. The env was not given this one."
                )
        return actions

    def state(self) -> dict[str, Any]:
        rng = self._rng.bit_generator.state
        return {"env": self.env.state(), "rng": rng, "previous": self._previous}

    def load_state(self, state: dict[str, Any]) -> bool:
        """Whether the episodes in progress came back exactly."""
        self._rng.bit_generator.state, self._previous = state["rng"], state["previous"]
        return self.env.load_state(state["env"])
