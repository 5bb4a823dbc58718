"""A `TensorEnv` with autoreset, as a function of named tensors that can join a larger graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.devices import moved
from torchpolicy.envs.base import may_give_masks
from torchpolicy.envs.tensor_env import TensorEnv
from torchpolicy.errors import UserError
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.distributions import torch_dtype
from torchpolicy.spaces.leaves import Arrays, Leaves, Spaces, Tensors, as_tensors
from torchpolicy.spaces.masks import MASK, MaskLayout

STATE, START, NOISE, FINAL = "env_state", "env_start", "env_noise", "final."
MISFIT = "misfit."


class Simulator(nn.Module):
    """Takes `env_state...`, `age`, `total_reward`, the actions, and what `draw` gave.

    Returns the first three for the next step, the frame to act on, `rewards`, `terminated`,
    `truncated`, `next_obs...`, and as `final.NAME` the age and total reward before any reset.
    `misfit.NAME` flags the rows where whole numbers did not fit NAME's narrower type.
    """

    gives_final_masks = False
    anchor: Tensor  # shows the device, also where the env has no tensors of its own

    def __init__(self, env: TensorEnv, name: str, use_masks: bool, traced: bool) -> None:
        super().__init__()
        self.env, self.name, self._traced = env, name, traced
        self._misfits: Tensors = {}
        self.register_buffer("anchor", next(env.buffers(), torch.empty(0)).new_empty(0))
        for kind in ("observation_space", "action_space"):
            if not hasattr(env, kind):
                raise UserError(f"{name} has no {kind}. Give it that of one env.")
        spaces = env.observation_space, env.action_space
        self._obs, self._actions = Leaves("obs", spaces[0]), Leaves("action", spaces[1])
        self._flags = MaskLayout(*spaces).size
        first = self.first_states(np.random.default_rng(0), 2)
        first_masks = env.action_masks(_nested(STATE, moved(as_tensors(first), self.device)))
        self.spaces = Spaces(
            *spaces, may_give_masks(*spaces, use_masks) and first_masks is not None
        )

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def first_states(self, rng: np.random.Generator, count: int, prefix: str = STATE) -> Arrays:
        return self._arrays("reset", prefix, rng, count)

    def noise(self, rng: np.random.Generator, count: int) -> Arrays:
        return self._arrays("noise", NOISE, rng, count)

    def draw(self, rng: np.random.Generator, count: int) -> Arrays:
        """For `count` steps: their noise, and the start that follows each if it ends an episode."""
        return self.noise(rng, count) | self.first_states(rng, count, START)

    def _attributes(self) -> dict[str, Any]:
        return vars(self.env) | self.env._buffers

    def _arrays(self, method: str, prefix: str, rng: np.random.Generator, count: int) -> Arrays:
        before = self._attributes()
        values = getattr(self.env, method)(rng, count)
        for name, value in self._attributes().items():
            if self._traced and before.get(name, value) is not value:
                raise UserError(
                    f"{self.name}'s {method} sets self.{name}, but a traced step would keep the "
                    "first value.\nReturn it as state or noise, or change a buffer in place."
                )
        named = _named(prefix, None if isinstance(values, tuple) and method == "reset" else values)
        arrays = {name: np.asarray(value) for name, value in named.items()}
        if any(x.shape[:1] != (count,) or x.dtype.kind not in "biuf" for x in arrays.values()) or (
            method == "reset" and not arrays
        ):
            raise UserError(
                f"{self.name}'s {method} must return an array, or a dict of arrays, with `count` "
                "rows of numbers."
            )
        return {
            name: np.array(x, self.env.float_type if x.dtype.kind == "f" else None, order="C")
            for name, x in arrays.items()
        }

    def forward(self, inputs: Tensors) -> Tensors:
        age = inputs["age"] + 1
        self._misfits.clear()
        actions = self._actions.nest({name: inputs[name].clone() for name in self._actions})
        outcome = self.env.step(_nested(STATE, inputs), actions, _nested(NOISE, inputs))
        if not (isinstance(outcome, tuple) and len(outcome) == 3):
            raise UserError(f"{self.name}'s step must return (state, reward, terminated).")
        state, reward, terminated = outcome
        reward = self._like("reward", reward, age.shape, torch.float64)
        terminated = self._like("terminated", terminated, age.shape, torch.bool)
        starts = {k: inputs[START + k.removeprefix(STATE)] for k in inputs if k.startswith(STATE)}
        named = _named(STATE, state)
        reached = {
            name: self._like(name.removeprefix("env_"), named.get(name), start.shape, start.dtype)
            for name, start in starts.items()
        }
        state = _nested(STATE, reached)
        truncated = self._like("truncated", self.env.truncated(state, age), age.shape, torch.bool)
        ended, total = terminated | truncated, inputs["total_reward"] + reward
        final = {NEXT + name: value for name, value in self._observe(state, len(age)).items()}
        if self.gives_final_masks:
            final[NEXT + MASK] = self._frame(reached)[MASK]
        final |= {FINAL + "age": age, FINAL + "total_reward": total}
        following = {
            name: torch.where(ended.view(-1, *[1] * (start.ndim - 1)), start, reached[name])
            for name, start in starts.items()
        }
        return {
            **following,
            **self._frame(following),
            **self._misfits,
            **final,
            "age": torch.where(ended, 0, age),
            "total_reward": torch.where(ended, 0.0, total),
            "episode_start": ended,
            "rewards": reward,
            "terminated": terminated,
            "truncated": truncated,
        }

    def first_frame(self, states: Tensors) -> Tensors:
        self._misfits.clear()
        return self._frame(states) | self._misfits

    def _frame(self, states: Tensors) -> Tensors:
        state, rows = _nested(STATE, states), len(next(iter(states.values())))
        frame = self._observe(state, rows)
        if self.spaces.masked:
            masks = self.env.action_masks(state)
            frame[MASK] = self._like(MASK, masks, (rows, self._flags), torch.bool)
        return frame

    def _observe(self, state: Any, rows: int) -> Tensors:
        obs, observed = self.env.observe(state), {}
        for name, leaf in self._obs.items():
            try:
                value = leaf.pick(obs)
            except (KeyError, IndexError, TypeError):
                raise UserError(f"{self.name}'s observation lacks its space's {name}.") from None
            observed[name] = self._like(name, value, (rows, *leaf.shape), torch_dtype(leaf.dtype))
        return observed

    def _like(self, what: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Never by broadcasting, which would hide a wrong size."""
        wanted = [size for size in shape if size != 1]
        if not isinstance(value, Tensor) or [size for size in value.shape if size != 1] != wanted:
            got = (
                f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise UserError(
                f"{self.name} returned {got} as its {what}.\n"
                f"For these {shape[0]} envs, return a tensor of shape {tuple(shape)}."
            )
        if value.is_floating_point() and not dtype.is_floating_point:
            other = ", or start it as floats in reset" if what.startswith("state") else ""
            raise UserError(
                f"{self.name} returned floats as its {what}, which has the type {dtype}.\n"
                f"Return that type{other}."
            )
        value, result = value.reshape(shape), value.reshape(shape).to(dtype)
        if not dtype.is_floating_point and torch.promote_types(value.dtype, dtype) != dtype:
            changed = (result != value).reshape(shape[0], -1).any(1)
            self._misfits[MISFIT + what] = changed | self._misfits.get(MISFIT + what, False)
        return result


def _named(prefix: str, values: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        return {f"{prefix}.{key}": value for key, value in values.items()}
    return {} if values is None else {prefix: values}


def _nested(prefix: str, named: Tensors) -> Any:
    inner = {
        k.removeprefix(f"{prefix}."): x for k, x in named.items() if k.startswith(f"{prefix}.")
    }
    return named.get(prefix, inner or None)
