"""The first half of an update: from a batch to one flat gradient."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.config.arguments import Arguments, arguments_for
from torchpolicy.config.schema import LossConfig
from torchpolicy.config.targets import is_built_in, locate
from torchpolicy.devices import moved
from torchpolicy.errors import UserError
from torchpolicy.losses.policy_gradient import Loss, Output
from torchpolicy.network import Network
from torchpolicy.schedules import interpolate
from torchpolicy.spaces.leaves import Tensors
from torchpolicy.spaces.masks import MASK

# What a loss sees of a masked logit: still a probability of 0, but safe to square.
LOWEST_LOGIT = -1e4
_NOT_BY_ROW = ("coefficients", "keep", "advantage_moments")


class Objective:
    """A function of named tensors, so that it can be compiled whole.

    Beside the batch's columns it takes `coefficients`; `rows`, which picks a minibatch ([B], or
    [B, steps] for sequences); and optionally `keep`, which picks the rows that are not padding.
    A sequence's state is that of its first row, unless `state_rows` says where to find it.
    With `advantage_moments`, the advantages are standardised by those rather than by the loss.
    """

    def __init__(self, network: Network, config: LossConfig) -> None:
        self._network, self._config = network, config
        self.calls_users_code = not is_built_in(config)
        self.statistics: tuple[str, ...] = ()  # the tags of the `statistics` output

    @cached_property
    def _loss(self) -> Callable[..., Loss]:
        return locate("loss", self._config)  # not sooner: acting needs no loss

    @cached_property
    def arguments(self) -> Arguments:
        return arguments_for("loss", self._config, self._loss)

    def coefficients(self, timestep: int) -> dict[str, float]:
        return {k: interpolate(points, timestep) for k, points in self.arguments.scheduled.items()}

    def coefficient_array(self, timestep: int) -> np.ndarray:
        return np.array(list(self.coefficients(timestep).values()), np.float32)

    def __call__(self, inputs: Tensors) -> Tensors:
        network, batch = self._network, dict(inputs)
        rows = batch.pop("rows", None)
        whole: Tensors = {name: batch.pop(name) for name in _NOT_BY_ROW if name in batch}
        steps, state = 1, {}
        if rows is not None:
            first, steps = (rows[:, 0], rows.shape[1]) if rows.ndim == 2 else (rows, 1)
            first = batch.pop("state_rows", first)
            state = {name: batch.pop(name).index_select(0, first) for name in network.state_inputs}
            batch = {name: x.index_select(0, rows.flatten()) for name, x in batch.items()}
        batch, state, whole = (moved(each, network.device) for each in (batch, state, whole))
        network.train()
        try:
            with torch.enable_grad():
                logits, value, following = network(batch | state, steps)
                if (keep := whole.get("keep")) is not None:
                    logits, value = logits.index_select(0, keep), value.index_select(0, keep)
                    batch = {name: x.index_select(0, keep) for name, x in batch.items()}
                total, statistics = self._evaluate(logits, value, batch, whole)
                if not self.statistics:  # the first call
                    _refuse_strays(total, network.model)
                gradient = flat_gradient(total, network.model)
        finally:
            network.eval()
        self._check(statistics := {"loss/total": total, **statistics})
        return dict(zip(network.state_outputs, following, strict=True)) | {
            "gradient": gradient,
            "statistics": torch.stack([x.detach().float() for x in statistics.values()]),
        }

    def _evaluate(self, logits: Tensor, value: Tensor, batch: Tensors, whole: Tensors) -> Loss:
        constants, scheduled = self.arguments
        arguments = constants | dict(zip(scheduled, whole["coefficients"].unbind(), strict=True))
        distribution, normalizer = self._network.distribution, self._network.value_normalizer
        if "returns" in batch:
            batch["returns"] = normalizer(batch["returns"])
        if "advantage_moments" in whole:
            mean, std = whole["advantage_moments"].unbind()
            batch["advantages"] = (batch["advantages"] - mean) / (std + 1e-8 / normalizer.scale)
            arguments["normalize_advantages"] = False
        elif "advantages" in batch:
            batch["advantages"] = batch["advantages"] * normalizer.scale
        logp, entropy = distribution.log_prob(logits, batch), distribution.entropy(logits)
        if MASK in batch or self._network.masks.observed:
            logits = logits.clamp(min=LOWEST_LOGIT)
            batch |= (
                {"logits": batch["logits"].clamp(min=LOWEST_LOGIT)} if "logits" in batch else {}
            )
        return self._loss(Output(logp, entropy, value, logits), _Columns(batch), **arguments)

    def _check(self, statistics: Tensors) -> None:
        self.statistics = self.statistics or tuple(statistics)
        scalars = all(isinstance(x, Tensor) and x.ndim == 0 for x in statistics.values())
        if not scalars or tuple(statistics) != self.statistics:
            raise UserError(
                f"{self._config.target} must return the same statistics on every call, each a "
                "scalar tensor.\nTake the mean of any that has rows, and do not call .item()."
            )


def flat_gradient(loss: Tensor, model: nn.Module) -> Tensor:
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.reshape(-1) for gradient in gradients])


def _refuse_strays(loss: Tensor, model: nn.Module) -> None:
    """Parameters that the loss depends on, and that no optimizer would ever move."""
    owned, seen, nodes = {*map(id, model.parameters())}, set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in owned:
            raise UserError(
                f"the loss uses a trainable parameter of shape {tuple(leaf.shape)} that the model "
                "does not own, so it would never move.\nMake its module an attribute of your model "
                "(several: in an nn.ModuleList), or freeze it with requires_grad_(False)."
            )


class _Columns(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise UserError(f"the loss needs batch['{name}'], but the batch has {', '.join(self)}.")
