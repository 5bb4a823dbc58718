"""A `TensorEnv` as a batched env."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchpolicy.devices import moved
from torchpolicy.envs.base import BatchedEnv, Endings
from torchpolicy.envs.classic_control import Classic
from torchpolicy.envs.reading import MisreadError
from torchpolicy.envs.simulator import FINAL, MISFIT, Simulator
from torchpolicy.envs.tensor_env import TensorEnv
from torchpolicy.errors import UserError
from torchpolicy.fastpath import Mode, Modes, Program
from torchpolicy.fastpath.tracing import is_our_own
from torchpolicy.fingerprints import fingerprints, first_change
from torchpolicy.spaces.columns import NEXT
from torchpolicy.spaces.leaves import Arrays, Tensors, as_tensors, nearest_zero


class TensorEnvs(BatchedEnv):
    """`step` serves evaluation. A rollout puts `simulator` in its own graph, updates `carried`,
    `frame` and `rewards` itself, and then shows its steps to `check_steps`."""

    backend = "tensor"
    version = 0  # rises when an attribute changes that a graph would hold as a constant

    def __init__(
        self, name: str, env: TensorEnv, count: int, use_masks: bool, modes: Modes
    ) -> None:
        """Call `reset` next."""
        # No check can see a Python counter that has stopped, so a user's env is traced on request.
        self.is_users = not is_our_own(env.step, env)
        self._mode = modes.of(self.is_users, hot=False)
        self.simulator = Simulator(env, name, use_masks, self._mode > Mode.EAGER)
        super().__init__(name, self.simulator.spaces, count, use_masks)
        self.rng, self.time_limit = np.random.default_rng(0), env.max_episode_steps
        self._states = self.simulator.first_states(self.rng, count)
        self.carried = self._states | {"age": np.zeros(count, int), "total_reward": np.zeros(count)}

    def _reset(self, seeds: Sequence[int]) -> None:
        """With a seed for each row, no start depends on the other rows. Or one may serve all."""
        rngs = [np.random.default_rng(seed) for seed in seeds]
        count, kept = (self.total, self.part) if len(rngs) == 1 else (1, slice(None))
        firsts = [self.simulator.first_states(rng, count) for rng in rngs]
        for name, array in self.carried.items():
            is_state = name in self._states
            array[...] = np.concatenate([x[name] for x in firsts])[kept] if is_state else 0
        self.rng = rngs[0]
        frame = self.simulator.first_frame(moved(as_tensors(self._states), self.simulator.device))
        _refuse_misfits(frame)
        _fill(self.frame, frame)

    def be_part_of(self, total: int, part: slice, seed: int) -> None:
        super().be_part_of(total, part, seed)
        self.reset([seed])

    @cached_property
    def _stepper(self) -> tuple[Arrays, Program]:
        given = nearest_zero(self.actions, self.num_envs)
        given |= self.simulator.draw(np.random.default_rng(0), self.num_envs)

        def step(inputs: Tensors) -> Tensors:
            copies = {name: tensor.clone() for name, tensor in inputs.items()}  # it may change them
            return self.simulator(moved(copies, self.simulator.device))

        return given, Program(step, self.simulator, as_tensors(self.carried | given), self._mode)

    def _step(self, actions: list[np.ndarray]) -> Endings:
        given, program = self._stepper
        drawn = self.simulator.draw(self.rng, self.num_envs)
        for name, array in [*zip(self.actions, actions, strict=True), *drawn.items()]:
            given[name][...] = array
        program.run()
        _refuse_misfits(outputs := dict(program.outputs))
        ended = outputs.pop("episode_start").numpy()
        _fill(self.carried | self.frame | self._outcome(), outputs)
        return {row: {} for row in np.flatnonzero(ended).tolist()}

    def _outcome(self) -> Arrays:
        flags = {"terminated": self.terminated, "truncated": self.truncated}
        return {"rewards": self.rewards, **flags, **{NEXT + k: x for k, x in self.final.items()}}

    def check_steps(self, steps: Tensors) -> None:
        """Takes [T, N] of the simulator's outputs, and finds what `step` would have found."""
        length, first = len(steps["rewards"]), self._steps
        floats = [steps[name] for name in (*self.obs, *self._outcome())]
        total = sum(x.sum() for x in floats if x.is_floating_point())
        misfit = any(x.any() for name, x in steps.items() if name.startswith(MISFIT))
        if misfit or not (self._floats_suffice and torch.as_tensor(total).isfinite()):
            ages = steps[FINAL + "age"].numpy(force=True)
            for t in range(length):
                _fill(self.frame | self._outcome(), step := {k: x[t] for k, x in steps.items()})
                self._steps, self._flags_set = first + t + 1, True
                self._started[:] = self._steps - ages[t]
                with self.naming_faults():
                    _refuse_misfits(step)
                self.check()
        self._steps = first + length

    def keep_final_masks(self) -> None:
        super().keep_final_masks()
        self.simulator.gives_final_masks = self.spaces.masked

    def set_attr(self, name: str, value: Any) -> None:
        env = self.simulator.env
        if isinstance(env, Classic) and name not in env.constants:
            raise UserError(
                f"{self.name} trains as its tensor version, which has {', '.join(env.constants)} "
                f"but no {name}.\nUse env.backend=sync."
            )
        if not hasattr(env, name):
            raise self._lacks(name, self._own_names() | env._buffers.keys())
        if isinstance(present := getattr(env, name), torch.Tensor):  # a graph sees that change
            try:
                given = torch.as_tensor(value)
                if not present.is_floating_point() and (given.to(present.dtype) != given).any():
                    raise ValueError(f"its type is {present.dtype}")
                present.detach().copy_(given)
            except (RuntimeError, TypeError, ValueError) as error:
                raise UserError(f"{self.name}'s {name} cannot take that value: {error}") from None
        elif not (np.isscalar(value) and np.isscalar(present) and value == present):
            setattr(env, name, copy.deepcopy(value))
            self.version += 1
            vars(self).pop("_stepper", None)

    def _snapshot(self) -> Any:
        arrays = as_tensors(self.carried | self.frame | {"rewards": self.rewards})
        arrays |= self.simulator.env.state_dict(prefix="buffer.")
        rng = self.rng.bit_generator.state
        return {"arrays": arrays, "rng": rng, "attributes": self._attributes()}

    def _attributes(self) -> dict[str, int]:
        env, own = self.simulator.env, self._own_names()
        return fingerprints({f"{type(env).__name__}.{name}": vars(env)[name] for name in own})

    def _own_names(self) -> set[str]:
        return vars(self.simulator.env).keys() - vars(TensorEnv()).keys()

    def _restore(self, snapshot: Any) -> bool:
        self._set_pending_attrs()
        for name, tensor in self._snapshot()["arrays"].items():
            saved = snapshot.get("arrays", {}).get(name)
            if saved is None or saved.shape != tensor.shape:  # the env's code has changed
                return False
            tensor.copy_(torch.tensor(saved))
        self.rng.bit_generator.state = snapshot["rng"]
        self.not_restored = first_change(snapshot.get("attributes", {}), self._attributes())
        return True

    def close(self) -> None:
        pass


def _refuse_misfits(outputs: Tensors) -> None:
    for name, rows in outputs.items():
        if name.startswith(MISFIT) and rows.any():
            what = "it holds a number that the type of its space, or a flag, cannot hold"
            raise MisreadError(name.removeprefix(MISFIT), int(rows.int().argmax()), what)


def _fill(arrays: Arrays, tensors: Tensors) -> None:
    for name in arrays.keys() & tensors.keys():
        arrays[name][...] = tensors[name].numpy(force=True)
