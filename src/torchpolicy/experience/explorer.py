"""Real steps for a replay, with actions as `exploration` says."""

from functools import partial
from typing import Any

import numpy as np
import torch

from torchpolicy.config.arguments import function_of
from torchpolicy.envs.base import BatchedEnv, Episode
from torchpolicy.errors import UserError
from torchpolicy.experience.actor import Actor
from torchpolicy.experience.replay import Replay
from torchpolicy.exploration import Choices
from torchpolicy.policy.batches import read_leaves
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs.stateful import Stateful
from torchpolicy.spaces.leaves import Arrays


class Explorer(Stateful):
    def __init__(self, policy: TorchPolicy, env: BatchedEnv, replay: Replay, seed: int) -> None:
        self.env, self._replay, self._rng = env, replay, np.random.default_rng(seed)
        self._distribution, self._config = policy.network.distribution, policy.config.exploration
        self._explore, self._arguments = function_of("exploration", self._config)
        self._actor = Actor(policy, env, policy.modes.acting, samples=True, outputs=["logits"])
        self._previous = np.full(env.num_envs, -1)
        self.is_finished = False  # then a resume spends no step on bringing the envs back
        self._unused_state: dict[str, Any] | None = None

    def step(self, timestep: int) -> list[Episode]:
        rows, episodes = self._actor.transition(self._rng, partial(self._choose, timestep))
        rows = {name: column for name, column in rows.items() if name in self._replay.columns}
        previous = np.where(rows["episode_start"], -1, self._previous)
        known = np.ones(len(previous), bool)
        self._previous = self._replay.add(rows | {"previous": previous, "known": known})
        return episodes

    def _choose(self, timestep: int) -> Arrays:
        env, actor, distribution = self.env, self._actor, self._distribution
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
        arguments = self._arguments.constants | self._arguments.at(timestep)
        chosen = self._explore(choices, self._rng, **arguments)
        actions = read_leaves(self._config.target, env.actions, chosen, (env.num_envs,))
        for name, leaf in env.actions.items():
            actions[name] = actions[name].astype(leaf.space.dtype)
            if illegal := [each for each in actions[name] if not leaf.space.contains(each)]:
                raise UserError(
                    f"{self._config.target} chose {illegal[0]}, which is not in {leaf.space}.\n"
                    "Clip its actions to the space. The env was not given this one."
                )
        return actions

    def state(self) -> dict[str, Any]:
        rng = self._rng.bit_generator.state
        return self._unused_state or {
            "env": self.env.state(),
            "rng": rng,
            "previous": self._previous,
        }

    def load_state(self, state: dict[str, Any]) -> str | None:
        if self.is_finished:
            self._unused_state = state
            return None
        self._rng.bit_generator.state, self._previous = state["rng"], state["previous"]
        is_back = self.env.load_state(state["env"])
        return self.env.difference if is_back else self.env.start_anew(self._rng)

    def close(self) -> None:
        self.env.close()
