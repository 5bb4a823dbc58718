"""The second half of an update: process the flat gradient, clip it, and step the optimizer."""

import inspect
import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from torchpolicy.config.schema import Config, DynamicsConfig
from torchpolicy.config.targets import check_arguments, locate
from torchpolicy.errors import DivergedError, UserError

# These treat every number alike, so one flat tensor gives the same result as many small ones.
_ELEMENTWISE = (optim.Adam, optim.AdamW, optim.RMSprop, optim.SGD)
_CAPTURE_CHECKS = "_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"


class Updater:
    """Makes the trainable parameters views of one tensor, `flat`, and keeps their optimizer."""

    def __init__(
        self,
        model: nn.Module,
        config: Config | DynamicsConfig,
        process: Callable[[dict[str, Tensor]], None] | None = None,
        uses_every_parameter: bool = False,
    ) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters or any(p.dtype != torch.float32 for p in self.parameters.values()):
            raise UserError("the model needs trainable parameters, and all must be float32.")
        self.config, self._process, self._all_used = config, process, uses_every_parameter
        self._key = "optimizer" if isinstance(config, Config) else "dynamics.optimizer"
        self.flat = torch.cat([p.detach().reshape(-1) for p in self.parameters.values()])
        self.link_parameters()
        self._gradient = torch.zeros_like(self.flat)
        self._gradients = self.split(self._gradient)
        self._saved_state: dict[str, Any] = {}

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        chunks = flat.split([parameter.numel() for parameter in self.parameters.values()])
        named = zip(self.parameters.items(), chunks, strict=True)
        return {name: chunk.view(parameter.shape) for (name, parameter), chunk in named}

    def link_parameters(self) -> None:
        for name, view in self.split(self.flat).items():
            self.parameters[name].data = view
        self._addresses = [*map(Tensor.data_ptr, self.parameters.values())]

    def follow_parameters(self) -> None:
        """Takes back those that were given other memory, as `vector_to_parameters` does."""
        if self._addresses != [*map(Tensor.data_ptr, self.parameters.values())]:
            self.flat.copy_(torch.cat([p.detach().reshape(-1) for p in self.parameters.values()]))
            self.link_parameters()

    def apply(self, gradient: Tensor, timestep: int) -> float:
        """Returns the gradient's norm before clipping."""
        self.follow_parameters()
        self._gradient.copy_(gradient)
        if self._process is not None:
            self._process(dict(self._gradients))
        norm = math.sqrt(self._gradient.dot(self._gradient).item())
        if not math.isfinite(norm):
            raise DivergedError(
                f"the gradient is not finite at step {timestep:,}, so it was not applied.\n"
                f"Lower {self._key}.lr, and check the scale of the rewards and any custom loss."
            )
        limit = self.config.grad_clip
        if limit is not None and norm > limit:
            self._gradient.mul_(limit / norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.learning_rate(timestep)
        self._step()
        return norm

    @cached_property
    def optimizer(self) -> optim.Optimizer:
        """Built on first use, since a deployed policy needs none."""
        section = self.config.optimizer
        kind = locate(self._key, section, optim.Optimizer)
        check_arguments(self._key, section, kind, given=1)
        closure = inspect.signature(kind.step).parameters.get("closure")  # type: ignore[attr-defined]
        if kind is optim.SparseAdam or (closure and closure.default is closure.empty):
            raise UserError(f"{section.target} cannot step on one dense gradient. Choose another.")
        options: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in section.options.items()
        }
        if kind in (optim.Adam, optim.AdamW) and "foreach" not in options:
            options.setdefault("fused", True)
        is_elementwise, kind = (
            kind in _ELEMENTWISE,
            _unwrapped(kind) if kind in _ELEMENTWISE else kind,
        )
        try:
            optimizer: optim.Optimizer = kind(self.parameters.values(), lr=section.lr, **options)
            # Weight decay would shrink parameters that the loss never touched, so it needs them
            # apart; without it, a zero gradient leaves them still.
            if is_elementwise and (self._all_used or not optimizer.defaults["weight_decay"]):
                self.flat.grad = self._gradient
                optimizer = kind([self.flat], lr=section.lr, **options)
        except (TypeError, ValueError) as error:
            raise UserError(f"{section.target} refused its settings: {error}.") from error
        if self.flat.device.type == "cpu":  # torch's check would start CUDA
            vars(optimizer).update(dict.fromkeys(_CAPTURE_CHECKS, _nothing))
        self._restore(optimizer)
        return optimizer

    @cached_property
    def _step(self) -> Callable[[], object]:
        optimizer = self.optimizer
        if self.flat.grad is None:
            return self._step_each
        return partial(inspect.unwrap(type(optimizer).step), optimizer)

    def _step_each(self) -> None:
        for name, parameter in self.parameters.items():
            gradient = self._gradients[name]
            parameter.grad = gradient if gradient.count_nonzero() else None
        self._step_as_given()

    def _step_as_given(self) -> None:
        with torch.no_grad():
            self.optimizer.step()

    def state(self) -> dict[str, Any]:
        if "optimizer" not in vars(self):
            return self._saved_state
        return {str(i): values for i, values in self.optimizer.state_dict()["state"].items()}

    def load_state(self, state: dict[str, Any]) -> None:
        self._saved_state = {
            index: {k: torch.tensor(v) if hasattr(v, "shape") else v for k, v in values.items()}
            for index, values in state.items()
        }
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
        self._step_as_given()
        self.flat.copy_(weights)
        if tensors[0] is self.flat:
            self.flat.grad = self._gradient
        for tensor in fresh:
            if isinstance(optimizer.state[tensor].get("step"), Tensor):
                optimizer.state[tensor]["step"].zero_()
        state = [v for p in tensors for _, v in sorted(optimizer.state[p].items()) if v is not None]
        if not all(isinstance(value, Tensor) for value in state):
            raise UserError(
                f"loss=a3c cannot share the state of {self.config.optimizer.target}, which is "
                "not all tensors.\nUse loss=a2c, or another optimizer."
            )
        return state


def _nothing() -> None:
    pass


@cache
def _unwrapped(kind: Any) -> Any:
    """Without the wrappers for the compiler and the profiler. They cost as much as a step, and
    import all of the compiler."""
    names = "add_param_group", "state_dict", "load_state_dict", "step"
    return type(kind.__name__, (kind,), {x: inspect.unwrap(getattr(kind, x)) for x in names})
