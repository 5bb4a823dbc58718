"""A rollout in a tensor env. Acting, stepping and recording are one graph, on the policy's device,
so Python only launches each step and never waits for it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.devices import CPU, moved
from torchpolicy.envs.simulator import FINAL
from torchpolicy.envs.tensor import TensorEnvs
from torchpolicy.experience.actor import Wiring, bind
from torchpolicy.experience.draws import redraw
from torchpolicy.experience.rollout import Context, Rollout
from torchpolicy.fastpath import Program
from torchpolicy.spaces.columns import NEXT, matching
from torchpolicy.spaces.leaves import Leaves, Tensors, as_tensors
from torchpolicy.spaces.masks import MASK

_BUFFER = "buffer."


class TensorRollout(Rollout):
    env: TensorEnvs

    def __init__(self, context: Context, env: TensorEnvs, seed: int) -> None:
        policy, modes = context.policy, context.modes
        network, device = policy.network, policy.device
        self._policy, self.env, self._wiring = policy, env, Wiring(network, env)
        self._records_next_mask = env.spaces.masked and NEXT + MASK in context.columns
        simulator = env.simulator.to(device)
        self._recorded = [*Leaves("sample", policy.action_space), "logits", "value"]
        self._recorded += matching(network.actions, context.columns)
        # Between rollouts these hold the truth. On the CPU, the graph works on them directly.
        arrays = self._wiring.inputs | env.carried | env.frame
        self._arrays = as_tensors(arrays)
        self._carried = moved(self._arrays, device)
        saved = {name: tensor.clone() for name, tensor in self._carried.items()}

        rng = np.random.default_rng(0)
        first = network.distribution.noise(rng, env.num_envs) | simulator.draw(rng, env.num_envs)
        drawn = moved(as_tensors(first), device)
        self._drawn = list(drawn)
        torch_rng = torch.get_rng_state()
        columns, _ = self._transition({k: x.clone() for k, x in saved.items()} | drawn)
        # Evaluation would draw from the same generator, so a resume cannot count on it.
        env.may_replay = torch_rng.equal(torch.get_rng_state())
        super().__init__(context, env, self._wiring, columns | drawn, seed)
        for name, tensor in drawn.items():  # legal values, for the trial runs
            self._buffers[name][:] = tensor

        cursor = torch.zeros(1, dtype=torch.int64, device=device)
        inputs = {_BUFFER + name: buffer for name, buffer in self._buffers.items()}
        inputs |= self._carried | {"cursor": cursor}

        def written() -> list[Tensor]:
            row = int(cursor)
            return [cursor, *self._carried.values(), *(x[row] for x in self._buffers.values())]

        both = nn.ModuleList([network, simulator])
        mode = modes.with_model(env.is_users)
        self._new_stepper = partial(Program, self._step, both, inputs, mode, changes=written)
        self._stepper, self._version = self._new_stepper(), env.version

        final = {k: saved[k] for k in self._wiring.inputs if k != "episode_start"}
        self._final_value = bind(network, final, ["value"], modes.acting)

    def _transition(self, now: Tensors) -> tuple[Tensors, Tensors]:
        """What to record of one step, and what to carry to the next."""
        network, wiring = self._policy.network, self._wiring
        with torch.no_grad():
            chosen = network.act(now, [*wiring.needed, *self._recorded])
            outcome = self.env.simulator(now | chosen)
        row = {name: now[name] for name in wiring.inputs | self.env.frame}
        row |= {name: chosen[name] for name in self._recorded}
        row |= {name: x for name, x in outcome.items() if name not in self._carried}
        if self._records_next_mask:
            # An episode's last one is not kept, so the one before stands in.
            row[NEXT + MASK] = now[MASK].where(outcome["episode_start"][:, None], outcome[MASK])
        following = outcome | {name: chosen[output] for name, output in wiring.sources.items()}
        following["prev_reward"] = outcome["rewards"]
        return row, {name: following[name] for name in self._carried}

    def _step(self, inputs: Tensors) -> Tensors:
        cursor, now = inputs["cursor"], {name: inputs[name] for name in self._carried}
        drawn = {name: inputs[_BUFFER + name].index_select(0, cursor)[0] for name in self._drawn}
        row, following = self._transition(now | drawn)
        for name, tensor in row.items():
            inputs[_BUFFER + name].index_copy_(0, cursor, tensor.unsqueeze(0))
        for name, tensor in following.items():
            now[name].copy_(tensor)
        cursor.copy_((cursor + 1) % self._length)
        return {}

    def _fill(self) -> bool:
        env, buffers, apart = self.env, self._buffers, self._policy.device != CPU
        drawn = {name: buffers[name][:-1] for name in self._drawn}
        redraw(drawn, self._policy.network.distribution, env, self.rng)
        if apart:
            for name, array in self._arrays.items():
                self._carried[name].copy_(array)
        if self._version != env.version:
            self._stepper, self._version = self._new_stepper(), env.version
        for _ in range(self._length):
            self._stepper.run()
        for name, tensor in self._carried.items():
            if name in buffers:
                buffers[name][-1] = tensor
            if apart:
                self._arrays[name].copy_(tensor)

        # A step's frame is in the row after it.
        steps = {k: x[1:] if k in self._carried else x[:-1] for k, x in buffers.items()}
        env.check_steps(steps)
        ended = steps["episode_start"].flatten().nonzero()[:, 0]
        totals = [steps[FINAL + name].take(ended).tolist() for name in ("total_reward", "age")]
        self._context.tally.add_episode_totals(*totals)
        self._value_last_observations(steps)
        return True

    def _value_last_observations(self, steps: Tensors) -> None:
        """Of the episodes that were cut, and of the rollout; each in its own episode's state."""
        wanted, program = steps["truncated"].clone(), self._final_value
        wanted[-1] = True
        for rows in wanted.flatten().nonzero()[:, 0].split(self.env.num_envs):
            for name, tensor in program.inputs.items():
                source = steps[NEXT + name if name in self.env.obs else name].flatten(0, 1)
                torch.index_select(source, 0, rows, out=tensor[: len(rows)])
            program.run()
            steps["final_values"].put_(rows, program.outputs["value"][: len(rows)])
        self._buffers["value"][-1] = steps["final_values"][-1]
