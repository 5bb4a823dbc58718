"""Between collecting and learning: the user's own step if there is one, GAE, and the statistics."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Discriminator, Field, NonNegativeFloat, Tag
from pydantic.functional_validators import AfterValidator
from torch import Tensor

from torchpolicy.config.arguments import Arguments, function_of
from torchpolicy.config.schema import Fraction, Section, Target, sorted_points
from torchpolicy.config.targets import is_built_in
from torchpolicy.devices import moved
from torchpolicy.errors import UserError
from torchpolicy.losses.advantages import bootstrap_values, gae
from torchpolicy.losses.interface import Columns
from torchpolicy.policy.objective import OWN_INPUTS
from torchpolicy.policy.output import NetworkOutput
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.schedules import value_at
from torchpolicy.spaces.leaves import Arrays, Tensors

MOMENTS, STATISTIC = "moments.", "statistic."
_MAY_CHANGE = "rewards", "advantages", "returns"
_FractionPoints = Annotated[
    list[tuple[NonNegativeFloat, Fraction]], Field(min_length=1), AfterValidator(sorted_points)
]
Discount = Annotated[
    Annotated[Fraction, Tag("number")] | Annotated[_FractionPoints, Tag("points")],
    Discriminator(lambda value: "points" if isinstance(value, list) else "number"),
]


class Discounts(Section):
    gamma: Discount
    gae_lambda: Discount

    def at(self, step: int) -> list[float]:
        return [value_at(self.gamma, step), value_at(self.gae_lambda, step)]


class Advantages:
    """From a rollout's buffers, [T + 1, N], to the columns that its batch adds, [T x N]."""

    def __init__(
        self,
        policy: TorchPolicy,
        discounts: Discounts,
        postprocess: Target | None,
        reward_clip: float | None,
        merges: bool,
        gives_rewards: bool,
    ) -> None:
        """Unless it `merges` the rollout's moments into the normalisers, it only returns them."""
        self._policy, self._discounts, self._reward_clip = policy, discounts, reward_clip
        self._merges, self._gives_rewards = merges, gives_rewards
        self._function: Callable[..., Any] | None = None
        self._arguments = Arguments({}, {})
        if postprocess is not None:
            self._function, self._arguments = function_of("postprocess", postprocess)
        self.calls_users_code = not is_built_in(postprocess)
        is_scheduled = any(isinstance(x, list) for x in (discounts.gamma, discounts.gae_lambda))
        self.varies = is_scheduled or self._arguments.vary

    def inputs_at(self, timestep: int) -> Arrays:
        """As inputs, they can follow a schedule, and other runs share the compiled code."""
        inputs = {"discounts": np.array(self._discounts.at(timestep), np.float32)}
        if self._function is not None:
            inputs["coefficients"] = self._arguments.array_at(timestep)
        return inputs

    @torch.no_grad()
    def __call__(self, buffers: Tensors) -> Tensors:
        network = self._policy.network
        if "value" in buffers and self._function is None:  # images need not be sent to a GPU
            unused = network.obs.keys() - network.normalizers.keys()
            buffers = {name: buffer for name, buffer in buffers.items() if name not in unused}
        buffers = dict(moved(buffers, network.device))
        discounts, coefficients = buffers.pop("discounts"), buffers.pop("coefficients", None)
        steps = {name: buffer[:-1] for name, buffer in buffers.items()}
        rows = {name: tensor.flatten(0, 1) for name, tensor in steps.items()}
        if (values := buffers.get("value")) is None:
            inputs = {name: buffers[name].flatten(0, 1) for name in network.env_inputs}
            values = network.act(inputs, ["value"])["value"].view(buffers["rewards"].shape)
        final_values, ends = steps["final_values"], (steps["terminated"], steps["truncated"])
        if "returns" in network.normalizers:  # the critic has no units before the first reward
            known = network.value_normalizer.knows_units().float()
            values, final_values = values * known, final_values * known
        limit, rewards = self._reward_clip, steps["rewards"].float()
        added = {"rewards": rewards if limit is None else rewards.clamp(-limit, limit)}
        if self._function is not None:
            batch = {k: x for k, x in steps.items() if k not in ("value", "final_values")}
            batch |= added | {"values": values[:-1], "gamma": discounts[0]}
            batch["next_values"] = bootstrap_values(values, final_values, *ends)
            added |= self._postprocess(rows, batch, coefficients)
        if "advantages" not in added:
            added["advantages"] = gae(added["rewards"], values, final_values, *ends, *discounts)
        if "returns" not in added:
            added["returns"] = added["advantages"] + values[:-1]
        if not self._gives_rewards:
            del added["rewards"]
        added = {k: x if k.startswith(STATISTIC) else x.flatten(0, 1) for k, x in added.items()}
        moments = network.measure(rows | {"returns": added["returns"]})
        # Only now: the values and logits must come from the statistics that were acted on.
        if self._merges:
            network.merge(moments, rewards.numel(), self._policy.config.settings.forgetting)
        return moments | added | {"logp": network.distribution.log_prob(rows["logits"], rows)}

    def _postprocess(self, rows: Tensors, batch: Tensors, coefficients: Any) -> Tensors:
        assert self._function is not None
        shape = batch["rewards"].shape
        output = NetworkOutput(self._policy.network, rows, self._policy.targets)
        returned = self._function(output, Columns(batch), **self._arguments.given(coefficients))
        if not isinstance(returned, dict):
            raise UserError(
                "postprocess must return a dict of the columns that it changes or adds."
            )
        columns = {}
        for name, value in returned.items():
            is_number = name in _MAY_CHANGE
            if not is_number and (
                name in (*batch, "logp", *OWN_INPUTS) or f"{name}s" in _MAY_CHANGE
            ):
                raise UserError(
                    f"postprocess cannot return {name}.\n"
                    f"It may change {', '.join(_MAY_CHANGE)}, or add columns with other names."
                )
            if isinstance(value, Tensor) and value.ndim == 0 and not is_number:
                columns[STATISTIC + name] = value
                continue
            is_flat = isinstance(value, Tensor) and value.shape[:1] == (shape.numel(),)
            if is_flat and value.shape[:2] != shape:
                value = value.unflatten(0, shape)
            if not isinstance(value, Tensor) or value.shape[: None if is_number else 2] != shape:
                raise UserError(
                    f"postprocess returned {getattr(value, 'shape', type(value))} as {name}.\n"
                    f"Return a tensor of {tuple(shape)} steps and envs, or of {shape.numel()} "
                    "rows, or a scalar tensor to log."
                )
            columns[name] = value.float() if is_number else value
        return columns
