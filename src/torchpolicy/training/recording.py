"""A policy's episodes, step by step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchpolicy.envs.base import BatchedEnv
from torchpolicy.policy import TorchPolicy
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.leaves import Arrays
from torchpolicy.spaces.masks import MASK
from torchpolicy.training.actor import Actor
from torchpolicy.training.evaluation import MOST_CUT


def record_episodes(
    policy: TorchPolicy, env: BatchedEnv, count: int, seed: int, explore: bool
) -> Iterator[dict[str, Any]]:
    """From one env, in Minari's layout: T actions, and T + 1 observations."""
    distribution = policy.network.distribution
    rng = np.random.default_rng(derive_seed(seed, Stream.RECORDING))
    noise = distribution.noise(rng, 1) if explore else {}
    actor = Actor(policy, env, policy.acting_mode, noise)
    shown = [*env.obs, *[MASK] * env.spaces.masked]
    longest = policy.config.eval.max_steps or max(env.time_limit or 0, MOST_CUT)
    for index in range(count):
        env.reset([episode_seed := derive_seed(seed, Stream.RECORDING, index)])
        rewards: list[float] = []
        frames, actions, ended = [], [], False
        while not ended and len(rewards) < longest:
            for name, drawn in (distribution.noise(rng, 1) if explore else {}).items():
                noise[name][...] = drawn
            frames.append({name: env.frame[name].copy() for name in shown})
            actor.decide()
            actions.append({name: actor.outputs[name].copy() for name in env.actions})
            ended = bool(actor.advance())
            rewards.append(env.rewards.item())
        # An env's mask after its last step is not kept, so the one before it stands in.
        frames.append(frames[-1] | (env.final if ended else {k: env.frame[k] for k in env.obs}))
        stacked, is_last = _stack(frames), np.arange(len(rewards)) == len(rewards) - 1
        observations = {k: stacked[k].astype(leaf.space.dtype) for k, leaf in env.obs.items()}
        yield {
            "seed": episode_seed,
            "observations": env.obs.nest(observations),
            "actions": env.actions.nest(_stack(actions)),
            "rewards": np.array(rewards),
            "terminations": is_last & env.terminated,
            "truncations": is_last & (env.truncated | (not ended)),
            "infos": {MASK: stacked[MASK].astype(np.int8)} if env.spaces.masked else {},
        }


def _stack(steps: list[Arrays]) -> Arrays:
    return {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
