"""The first half of an update: from a batch to one flat gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.config.arguments import Arguments, loss_of
from torchpolicy.config.schema import Config
from torchpolicy.config.targets import is_built_in
from torchpolicy.devices import moved
from torchpolicy.errors import UserError
from torchpolicy.losses.interface import Columns, Loss, needs_of
from torchpolicy.losses.policy_gradient import kl_from_actor
from torchpolicy.policy.groups import is_in
from torchpolicy.policy.network import Network
from torchpolicy.policy.output import LOWEST_LOGIT, RESAMPLE, NetworkOutput
from torchpolicy.seeding import Stream, derive_seed
from torchpolicy.spaces.leaves import Arrays, Tensors
from torchpolicy.spaces.masks import MASK

_NOT_BY_ROW = "coefficients", "keep", "advantage_moments"
OWN_INPUTS = *_NOT_BY_ROW, "rows", "state_rows"  # so no column may have these names


class Objective(ABC):
    """A function of named tensors, so that it can be compiled whole."""

    calls_users_code = False
    varies = False  # whether `inputs_at` gives other values from one update to the next

    def __init__(self, model: nn.Module, module: nn.Module) -> None:
        """It trains `model`, and reads the parameters and buffers of `module`."""
        self.model, self.module = model, module
        # The tags of the `statistics` output, by the groups that were skipped.
        self.statistics: dict[frozenset[str], tuple[str, ...]] = {}

    @abstractmethod
    def evaluate(self, inputs: Tensors, skipped: frozenset[str]) -> tuple[Loss, Tensors]:
        """The loss, and any further outputs."""

    def inputs_at(self, timestep: int, update: int, rows: int) -> Arrays:
        """What it takes beside a batch: scheduled values and noise."""
        return {}

    def warm_up(self, batch: Tensors) -> tuple[int, Tensor] | None:
        """Until which step only some parameters learn, and a flat mask of those."""
        return None

    def __call__(self, inputs: Tensors, skipped: frozenset[str] = frozenset()) -> Tensors:
        """The groups that are `skipped` get a gradient of zero, at no cost."""
        self.model.train()
        try:
            with torch.enable_grad():
                (total, statistics), outputs = self.evaluate(inputs, skipped)
                if not self.statistics:  # the first call
                    _refuse_strays(total, self.model)
                gradient = _flat_gradient(total, self.model, skipped)
        finally:
            self.model.eval()
        statistics = {"loss/total": total, **statistics}
        tags = self.statistics.setdefault(skipped, tuple(statistics))
        scalars = all(isinstance(x, Tensor) and x.ndim == 0 for x in statistics.values())
        if not scalars or tuple(statistics) != tags:
            raise UserError(
                "a loss must return the same statistics on every call, each a scalar tensor.\n"
                "Take the mean of any that has rows, and do not call .item()."
            )
        values = torch.stack([x.detach().float() for x in statistics.values()])
        return outputs | {"gradient": gradient, "statistics": values}


class PolicyObjective(Objective):
    """The config's loss, of the policy's network.

    Beside the batch's columns it takes `coefficients`; `rows`, which picks a minibatch ([B], or
    [B, steps] for sequences); and optionally `keep`, which picks the rows that are not padding.
    A sequence's state is that of its first row, unless `state_rows` says where to find it.
    With `advantage_moments`, the advantages are standardised by those rather than by the loss.
    """

    def __init__(self, network: Network, targets: nn.ModuleDict, config: Config) -> None:
        super().__init__(network.model, nn.ModuleList([network, targets]) if targets else network)
        self._network, self._targets, self._config = network, targets, config
        self.calls_users_code = not is_built_in(config.loss)
        self._needs_kl = any(
            (config.loss.model_extra or {}).get(k) for k in ("max_kl", "target_kl")
        )

    @cached_property
    def _loss(self) -> tuple[Callable[..., Loss], Arguments]:
        return loss_of(self._config)  # not sooner: acting needs no loss

    @property
    def needs(self) -> frozenset[str]:
        return needs_of(self._loss[0])

    @property
    def arguments(self) -> Arguments:
        return self._loss[1]

    @cached_property
    def varies(self) -> bool:  # type: ignore[override]
        return self.arguments.vary or "noise" in self.needs

    def inputs_at(self, timestep: int, update: int, rows: int) -> Arrays:
        inputs = {"coefficients": self.arguments.array_at(timestep)}
        if "noise" in self.needs:
            rng = np.random.default_rng(derive_seed(self._config.seed, Stream.RESAMPLING, update))
            noise = self._network.distribution.noise(rng, rows)
            inputs |= {RESAMPLE + name: array for name, array in noise.items()}
        return inputs

    def evaluate(self, inputs: Tensors, skipped: frozenset[str]) -> tuple[Loss, Tensors]:
        network, batch = self._network, dict(inputs)
        rows = batch.pop("rows", None)
        whole = {
            name: batch.pop(name)
            for name in inputs
            if name in _NOT_BY_ROW or name.startswith(RESAMPLE)
        }
        steps, state = 1, {}
        if rows is not None:
            first, steps = (rows[:, 0], rows.shape[1]) if rows.ndim == 2 else (rows, 1)
            first = batch.pop("state_rows", first)
            state = {name: batch.pop(name).index_select(0, first) for name in network.state_inputs}
            batch = {name: x.index_select(0, rows.flatten()) for name, x in batch.items()}
        batch, state, whole = (moved(each, network.device) for each in (batch, state, whole))
        given = batch | state | whole
        output = NetworkOutput(network, given, self._targets, steps, whole.get("keep"), skipped)
        batch = Columns(output.kept(batch))
        arguments = self.arguments.given(whole["coefficients"])

        normalizer = network.value_normalizer
        if "returns" in batch:
            batch["returns"] = normalizer(batch["returns"])
        if "advantage_moments" in whole:
            mean, std = whole["advantage_moments"].unbind()
            batch["advantages"] = (batch["advantages"] - mean) / (std + 1e-8 / normalizer.scale)
            arguments["normalize_advantages"] = False
        elif "advantages" in batch:
            batch["advantages"] = batch["advantages"] * normalizer.scale
        if "logits" in batch and (MASK in batch or network.masks.observed):
            batch["logits"] = batch["logits"].clamp(min=LOWEST_LOGIT)
        total, statistics = self._loss[0](output, batch, **arguments)
        if self._needs_kl and "logp" in batch and "policy/kl" not in statistics:
            statistics = {**statistics, "policy/kl": kl_from_actor(output, batch)}
        following = output.recurrence[1] if network.state_inputs else []
        return (total, statistics), dict(zip(network.state_outputs, following, strict=True))

    def warm_up(self, batch: Tensors) -> tuple[int, Tensor] | None:
        steps = self._config.critic_steps
        return (steps, self.critic_mask(batch)) if steps else None

    def critic_mask(self, batch: Tensors) -> Tensor:
        """Flat, and 1 for the parameters that actions do not depend on."""
        network, parameters = self._network, [p for p in self.model.parameters() if p.requires_grad]
        names = [*network.env_inputs, *network.state_inputs]
        with torch.backends.cudnn.flags(enabled=False):  # its RNNs have no gradient in eval mode
            logits, _, _ = network({name: batch[name][:1] for name in names if name in batch})
        acting = logits.sum() + sum(p.sum() for p in network.distribution.parameters())
        gradients = torch.autograd.grad(acting, parameters, allow_unused=True)
        pairs = zip(parameters, gradients, strict=True)
        return torch.cat([p.new_full((p.numel(),), float(x is None)) for p, x in pairs])


def _flat_gradient(loss: Tensor, model: nn.Module, skipped: frozenset[str]) -> Tensor:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    due = {name: p for name, p in parameters.items() if not is_in(skipped, name)}
    found = torch.autograd.grad(loss, [*due.values()], materialize_grads=True) if due else ()
    gradients = dict(zip(due, found, strict=True))
    parts = (gradients[k] if k in due else torch.zeros_like(p) for k, p in parameters.items())
    return torch.cat([part.reshape(-1) for part in parts])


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
