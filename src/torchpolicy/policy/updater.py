"""The second half of an update: process the flat gradient, clip it, and step the optimizer."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from torchpolicy.config.schema import GroupConfig, OptimizerConfig
from torchpolicy.config.targets import check_arguments, locate
from torchpolicy.errors import DivergedError, UserError
from torchpolicy.policy.groups import TargetCopy, split_into_groups
from torchpolicy.policy.optimizers import bare_step, is_fused_adam, step_fused_adam, unwrapped

# These treat every number alike, so one flat tensor gives the same result as many small ones.
_ELEMENTWISE = (optim.Adam, optim.AdamW, optim.RMSprop, optim.SGD)
_CAPTURE_CHECKS = "_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"


class Optimization(NamedTuple):
    key: str  # of the optimizer's section, for messages
    optimizer: OptimizerConfig
    grad_clip: float | None
    groups: Mapping[str, GroupConfig] = {}
    rate: Callable[[int, float], float] = lambda step, lr: lr  # the schedule
    process: Callable[[dict[str, Tensor]], None] | None = None
    uses_every_parameter: bool = False
    meets_users_code: bool = False  # which may give a parameter other memory


class Updater:
    """Makes the trainable parameters views of one tensor, `flat`, and keeps their optimizer."""

    def __init__(self, model: nn.Module, config: Optimization) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters or any(p.dtype != torch.float32 for p in self.parameters.values()):
            raise UserError("the model needs trainable parameters, and all must be float32.")
        self._config = config
        self.flat = torch.cat([p.detach().reshape(-1) for p in self.parameters.values()])
        self._gradient = torch.zeros_like(self.flat)
        self._gradients = self.split(self._gradient)
        self._groups = split_into_groups(model, self.parameters, config.groups)
        for group in self._groups.values():
            group.weights = [self.flat[span].detach() for span in group.spans]
            group.gradients = [self._gradient[span] for span in group.spans]
        self.targets = {
            name: TargetCopy(model, name, group)
            for name, group in self._groups.items()
            if group.config.target_rate is not None
        }
        self._limits = [
            x.config.grad_clip if "grad_clip" in x.config.model_fields_set else config.grad_clip
            for x in self._groups.values()
        ]
        self.periodic = {k: x.config.every for k, x in self._groups.items() if x.config.every > 1}
        self._saved_state: dict[str, Any] = {}
        self.updates = 0
        self.rate_limit = math.inf  # a share of each configured rate, that overrules its schedule
        self.link_parameters()

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        chunks = flat.split([parameter.numel() for parameter in self.parameters.values()])
        named = zip(self.parameters.items(), chunks, strict=True)
        return {name: chunk.view(parameter.shape) for (name, parameter), chunk in named}

    def link_parameters(self) -> None:
        for name, view in self.split(self.flat).items():
            self.parameters[name].data = view
        for group in self._groups.values():
            for weights, span in zip(group.weights, group.spans, strict=True):
                weights.data = self.flat[span]
        for target in self.targets.values():
            target.link_parameters()
        self._addresses = [*map(Tensor.data_ptr, self.parameters.values())]

    def follow_parameters(self) -> None:
        """Takes back those that were given other memory, as `vector_to_parameters` does."""
        if self._addresses != [*map(Tensor.data_ptr, self.parameters.values())]:
            self.flat.copy_(torch.cat([p.detach().reshape(-1) for p in self.parameters.values()]))
            self.link_parameters()

    def skipped(self, ahead: int = 0) -> frozenset[str]:
        """The names of the groups that are not due at the next update, or one further `ahead`."""
        update = self.updates + ahead
        return frozenset([name for name, every in self.periodic.items() if update % every])

    def every_skipped(self) -> list[frozenset[str]]:
        """What `skipped` gives over the next updates, with an update of every group first."""
        return [*dict.fromkeys([frozenset[str](), *map(self.skipped, range(8))])]

    def rate(self, timestep: int, configured: float) -> float:
        scheduled = self._config.rate(timestep, configured)
        return scheduled and min(scheduled, self.rate_limit * configured)

    def apply(
        self, gradient: Tensor, timestep: int, lr: float | None = None, is_limited: bool = True
    ) -> float:
        """Returns the norm, before clipping, of the gradient of the groups that are due. `lr`
        stands in for the configured rates and their schedule."""
        config, optimizer, update = self._config, self.optimizer, self.updates
        if config.meets_users_code:
            self.follow_parameters()
        self._gradient.copy_(gradient)
        if config.process is not None:
            config.process(dict(self._gradients))
        total = 0.0
        groups = zip(self._groups.values(), self._limits, optimizer.param_groups, strict=True)
        for group, limit, options in groups:
            own, is_due = group.config, update % group.config.every == 0
            if is_due:
                squares = 0.0
                for part in group.gradients:
                    squares += part.dot(part).item()
                total += squares
                if limit is not None and (norm := math.sqrt(squares)) > limit:
                    for part in group.gradients:
                        part.mul_(limit / norm)
                configured = config.optimizer.lr if own.lr is None else own.lr
                rate = self.rate if is_limited else config.rate
                options["lr"] = rate(timestep, configured) if lr is None else lr
            if not self._is_flat:  # a parameter that the loss never touched must not move
                for name, parameter in group.parameters.items():
                    part = self._gradients[name]
                    parameter.grad = part if is_due and part.count_nonzero() else None
            elif own.every > 1:
                for weights, part in zip(group.weights, group.gradients, strict=True):
                    weights.grad = part if is_due else None
        if not math.isfinite(total):
            raise DivergedError(
                f"the gradient is not finite at step {timestep:,}, so it was not applied.\n"
                f"Lower {config.key}.lr, and check the scale of the rewards and any custom loss."
            )
        self._step()
        for name, target in self.targets.items():
            own = self._groups[name].config
            if own.target_rate is not None and update % own.every == 0:
                target.follow(own.target_rate)
        self.updates += 1
        return math.sqrt(total)

    @cached_property
    def optimizer(self) -> optim.Optimizer:
        """Built on first use, since a deployed policy needs none."""
        key, section, groups = self._config.key, self._config.optimizer, self._groups.values()
        kind = locate(key, section, optim.Optimizer)
        check_arguments(key, section, kind, given=1)
        closure = inspect.signature(kind.step).parameters.get("closure")  # type: ignore[attr-defined]
        if kind is optim.SparseAdam or (closure and closure.default is closure.empty):
            raise UserError(f"{section.target} cannot step on one dense gradient. Choose another.")
        options = _as_arguments(section.options)
        if kind in (optim.Adam, optim.AdamW) and "foreach" not in options:
            options.setdefault("fused", True)
        is_elementwise = kind in _ELEMENTWISE
        kind = unwrapped(kind) if is_elementwise else kind

        def build(tensors: list[Any]) -> optim.Optimizer:
            extras = [_as_arguments(group.config.model_extra or {}) for group in groups]
            given = [{"params": x, **own} for x, own in zip(tensors, extras, strict=True)]
            optimizer: optim.Optimizer = kind(given, lr=section.lr, **options)
            if names := sorted({k for own in extras for k in own} - {*optimizer.defaults}):
                raise TypeError(f"a group has {names[0]}, which is none of its settings")
            for part, own in zip(tensors, extras, strict=True):
                if own:  # an optimizer checks only its own arguments, and not a group's
                    kind(part, lr=section.lr, **(options | own))
            return optimizer

        try:
            optimizer = build([[*group.parameters.values()] for group in groups])
            # Weight decay would shrink parameters that the loss never touched, so it needs them
            # apart; without it, a zero gradient leaves them still.
            decays = any(each.get("weight_decay") for each in optimizer.param_groups)
            self._is_flat = is_elementwise and (self._config.uses_every_parameter or not decays)
            if self._is_flat:
                optimizer = build([group.weights for group in groups])
                self._link_gradients()
        except (TypeError, ValueError) as error:
            raise UserError(f"{section.target} refused its settings: {error}.") from error
        if self.flat.device.type == "cpu":  # torch's check would start CUDA
            vars(optimizer).update(dict.fromkeys(_CAPTURE_CHECKS, lambda: None))
        self._restore(optimizer)
        return optimizer

    def _link_gradients(self) -> None:
        for group in self._groups.values():
            for weights, gradient in zip(group.weights, group.gradients, strict=True):
                weights.grad = gradient

    @cached_property
    def _step(self) -> Callable[[], object]:
        optimizer = self.optimizer
        if self._is_flat and is_fused_adam(optimizer):
            return partial(step_fused_adam, optimizer)
        if self._is_flat:
            return bare_step(optimizer)
        return torch.no_grad()(optimizer.step)

    def state(self) -> dict[str, Any]:
        state = self._saved_state
        if "optimizer" in vars(self):
            state = {str(i): values for i, values in self.optimizer.state_dict()["state"].items()}
        if self.rate_limit < math.inf:
            state = state | {"rate": {"limit": self.rate_limit}}
        return state | {f"target.{k}": x.module.state_dict() for k, x in self.targets.items()}

    def load_state(self, state: dict[str, Any]) -> None:
        self._saved_state = {
            index: {k: torch.tensor(v) if hasattr(v, "shape") else v for k, v in values.items()}
            for index, values in state.items()
        }
        self.rate_limit = self._saved_state.pop("rate", {"limit": math.inf})["limit"]
        for name, target in self.targets.items():
            if (weights := self._saved_state.pop(f"target.{name}", None)) is not None:
                target.module.load_state_dict(weights)
        if "optimizer" in vars(self):
            self._restore(self.optimizer)

    def _restore(self, optimizer: optim.Optimizer) -> None:
        groups = optimizer.state_dict()["param_groups"]  # settings come from the config
        state = {int(index): values for index, values in self._saved_state.items()}
        if state:
            optimizer.load_state_dict({"state": state, "param_groups": groups})

    def shareable_state(self) -> list[Tensor]:
        """The optimizer's state, created now rather than by its first step."""
        optimizer = self.optimizer
        tensors = [p for group in optimizer.param_groups for p in group["params"]]
        fresh = [tensor for tensor in tensors if not optimizer.state.get(tensor)]
        weights = self.flat.clone()
        self.flat.zero_()  # with zero weights and gradients, a step accumulates nothing
        for tensor in tensors:
            tensor.grad = torch.zeros_like(tensor) if any(tensor is f for f in fresh) else None
        self._step()
        self.flat.copy_(weights)
        if self._is_flat:
            self._link_gradients()
        for tensor in fresh:
            if isinstance(optimizer.state[tensor].get("step"), Tensor):
                optimizer.state[tensor]["step"].zero_()
        state = [v for p in tensors for _, v in sorted(optimizer.state[p].items()) if v is not None]
        if not all(isinstance(value, Tensor) for value in state):
            raise UserError(
                f"workers cannot share the state of {self._config.optimizer.target}, which is "
                "not all tensors.\nUse loss=a2c, or another optimizer."
            )
        return state


def _as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in options.items()}
