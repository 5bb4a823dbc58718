"""Torch's optimizers, without the costs of each call that would outweigh a small model's step."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import optim


@cache
def unwrapped(kind: Any) -> Any:
    """Without the wrappers for the compiler and the profiler. They cost as much as a step, and
    import all of the compiler."""
    names = "add_param_group", "state_dict", "load_state_dict", "step"
    return type(kind.__name__, (kind,), {x: inspect.unwrap(getattr(kind, x)) for x in names})


def bare_step(optimizer: optim.Optimizer) -> Callable[[], object]:
    """Making an optimizer wraps its class's `step` for the profiler again."""
    return partial(inspect.unwrap(type(optimizer).step), optimizer)


def is_fused_adam(optimizer: optim.Optimizer) -> bool:
    is_adam = isinstance(optimizer, optim.Adam)
    return is_adam and all(x["fused"] and not x["amsgrad"] for x in optimizer.param_groups)


def step_fused_adam(optimizer: Any) -> None:
    """The kernel that its `step` calls, with none of the sorting and checking before it."""
    due = [(x, p) for x in optimizer.param_groups for p in x["params"] if p.grad is not None]
    states = [optimizer.state[weights] for _, weights in due]
    if not all(states):  # a first step creates them
        bare_step(optimizer)()
        return
    for (group, weights), state in zip(due, states, strict=True):
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(
            [weights],
            [weights.grad],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"].add_(1)],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
