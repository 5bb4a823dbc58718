"""A plain function as an agent: from one raw observation to one action."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from torchpolicy.envs.base import BatchedEnv
from torchpolicy.errors import UserError
from torchpolicy.experience.actor import Actor, Recorder
from torchpolicy.policy.batches import to_numpy
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.spaces.leaves import Arrays, Leaf
from torchpolicy.spaces.masks import MASK

Function = Callable[..., Any]
Expert = TorchPolicy | Function


class Controller(Recorder):
    """Acts in the first env of a batch alone, so that the function may keep state. Its `reset`
    method, if it has one, is called before each episode."""

    def __init__(self, function: Function, env: BatchedEnv) -> None:
        if env.num_envs > 1:
            raise UserError(
                f"{env.name} runs as {env.num_envs} envs, but a function needs a single one.\n"
                "Use env.num_envs=1, and no vector env."
            )
        self._function, self._takes_mask = function, False
        self._owner = getattr(function, "__self__", function)  # of a method
        self._name = getattr(function, "__name__", type(function).__name__)
        with suppress(ValueError):  # some built-in functions have no signature
            self._takes_mask = MASK in inspect.signature(function).parameters
        actions = {name: np.zeros((1, *x.shape), x.space.dtype) for name, x in env.actions.items()}
        super().__init__(env, partial(self._decide, env.frame), actions)

    def catch_up(self, frames: Arrays) -> int:
        """Shows a function that keeps state the [steps, 1, ...] of its episode so far. Returns how
        many calls that took."""
        count = len(frames["episode_start"]) if hasattr(self._owner, "reset") else 0
        for t in range(count):
            self._decide({name: column[t] for name, column in frames.items()})
        return count

    def _decide(self, frame: Arrays) -> None:
        env = self.env
        if frame["episode_start"][0] and hasattr(self._owner, "reset"):
            self._owner.reset()
        obs = {name: frame[name][0].astype(leaf.space.dtype) for name, leaf in env.obs.items()}
        mask = {MASK: frame[MASK][0].copy() if MASK in frame else None} if self._takes_mask else {}
        action, is_clipped = self._function(env.obs.nest(obs), **mask), False
        for name, leaf in env.actions.items():
            try:
                given = to_numpy(name, leaf.pick(action))
                self.outputs[name][0] = _legal(leaf, given)
            except (KeyError, IndexError, TypeError, ValueError):
                raise UserError(
                    f"{self._name} returned {action!r:.80}, which is not in {env.spaces.action}.\n"
                    "Return one action for one observation."
                ) from None
            if leaf.is_box:
                is_clipped |= bool(((given < leaf.space.low) | (given > leaf.space.high)).any())
        self.clipped += is_clipped


def _legal(leaf: Leaf, value: np.ndarray) -> np.ndarray:
    """Continuous actions are clipped to their bounds, as a policy's are."""
    is_single = value.size == 1 == np.prod(leaf.shape)
    value = value.reshape(leaf.shape) if is_single else value
    if value.shape != leaf.shape or not np.isfinite(value).all():
        raise ValueError
    if leaf.is_box:
        value = value.clip(leaf.space.low, leaf.space.high)
        return value if leaf.dtype.kind == "f" else value.round()
    action = value.astype(leaf.space.dtype)
    if (action != value).any() or not leaf.space.contains(action):
        raise ValueError
    return action


def actor_for(agent: TorchPolicy | Function, env: BatchedEnv, samples: bool = False) -> Recorder:
    if isinstance(agent, TorchPolicy):
        return Actor(agent, env, agent.modes.acting, samples)
    return Controller(agent, env)
