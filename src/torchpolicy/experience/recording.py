"""An agent's episodes, step by step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchpolicy.envs.base import BatchedEnv, Episode
from torchpolicy.experience.controller import Function, actor_for
from torchpolicy.experience.evaluation import MOST_CUT
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.spaces.masks import MASK


def record_episodes(
    agent: TorchPolicy | Function, env: BatchedEnv, count: int, seed: int, explore: bool
) -> Iterator[dict[str, Any]]:
    """From one env, in Minari's layout: T actions, and T + 1 observations."""
    rng = np.random.default_rng(derive_seed(seed, Stream.RECORDING))
    actor = actor_for(agent, env, explore)
    given = agent.config.eval.max_steps if isinstance(agent, TorchPolicy) else None
    longest = given or max(env.time_limit or 0, MOST_CUT)
    for index in range(count):
        env.reset([episode_seed := derive_seed(seed, Stream.RECORDING, index)])
        steps: list[Arrays] = []
        ended: list[Episode] = []
        while not ended and len(steps) < longest:
            step, ended = actor.transition(rng)
            last = {name: step.pop(name) for name in [*step] if name.startswith(NEXT)}
            steps.append(step)
        rows = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
        rows["truncated"][-1] |= not ended
        shown = {
            k.removeprefix(NEXT): np.concatenate([rows[k.removeprefix(NEXT)], x])
            for k, x in last.items()
        }
        observations = {k: shown[k].astype(leaf.space.dtype) for k, leaf in env.obs.items()}
        yield {
            "seed": episode_seed,
            "observations": env.obs.nest(observations),
            "actions": env.actions.nest(rows),
            "rewards": rows["rewards"],
            "terminations": rows["terminated"],
            "truncations": rows["truncated"],
            "infos": {MASK: shown[MASK].astype(np.int8)} if env.spaces.masked else {},
        }
