"""Records a function of tensors, backward pass included, as one graph of torch operations."""

import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from torchpolicy.errors import first_line
from torchpolicy.fastpath.recording import record
from torchpolicy.fastpath.rewrites import Rewrites
from torchpolicy.spaces.leaves import Tensors

Function = Callable[[Tensors], Tensors]

aten = torch.ops.aten
_FILLS = {aten.ones_like.default: 1, aten.zeros_like.default: 0, aten.new_zeros.default: 0}
_TRACING = threading.Lock()  # torch patches nn.Module for the whole process while it traces


class UntraceableError(Exception):
    """The function depends on something that a graph would freeze."""


class Trace(NamedTuple):
    graph: fx.GraphModule
    arguments: list[Tensor]  # the module's and the caller's own tensors, so changes to them count


class _Bound(nn.Module):
    def __init__(self, module: nn.Module, function: Function) -> None:
        super().__init__()
        self.module, self.forward = module, function


def trace(function: Function, module: nn.Module, inputs: Tensors, rewrites: Rewrites) -> Trace:
    """`function` may read `module`'s parameters and buffers, and change the buffers in place."""
    on_host = all(tensor.device.type == "cpu" for tensor in inputs.values())
    if on_host and all(map(_is_our_own, module.modules())):
        return _pruned(*record(lambda: function(inputs).values(), rewrites))
    return _pruned(*_trace_warily(function, module, inputs, rewrites))


def _is_our_own(module: nn.Module) -> bool:
    """A module that is used with a user's function says so by `calls_users_code`."""
    built_in = type(module).__module__.startswith(("torch.nn.", "torchpolicy."))
    return built_in and not getattr(module, "calls_users_code", False)


def _trace_warily(
    function: Function, module: nn.Module, inputs: Tensors, rewrites: Rewrites
) -> tuple[fx.GraphModule, list[Tensor]]:
    from torch.fx.experimental.proxy_tensor import make_fx

    bound = _Bound(module, function)
    state: Tensors = {**dict(bound.named_parameters()), **dict(bound.named_buffers())}

    def flat(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(state, tensors, strict=False))
        swapped = dict(given)
        named = dict(zip(inputs, tensors[len(state) :], strict=True))
        outputs = torch.func.functional_call(bound, swapped, (named,))
        if any(swapped[name] is not tensor for name, tensor in given.items()):
            raise UntraceableError("it replaces a buffer instead of changing it in place")
        return [output.detach() for output in outputs.values()]

    arguments = [*state.values(), *inputs.values()]
    attributes = [(child, dict(vars(child))) for child in module.modules()]
    with _TRACING:
        before = _python_state(module)
        try:
            # Fake tensors hold no data, so a branch on data fails here rather than being frozen.
            graph = make_fx(flat, rewrites, "fake", _allow_non_fake_inputs=True)(*arguments)
            if _python_state(module) != before:
                raise UntraceableError("it changes Python state or draws Python random numbers")
        except Exception as error:
            for child, saved in attributes:  # so that no fake tensor stays behind
                vars(child).clear()
                vars(child).update(saved)
            branches = "data-dependent expression" in (reason := first_line(error))
            hint = "it reads a tensor's value. Use torch.where in place of `if`."
            raise UntraceableError(hint if branches else reason) from error
    return graph, arguments


def _python_state(module: nn.Module) -> list[Any]:
    def summary(value: Any) -> Any:
        if isinstance(value, np.random.Generator):
            return repr(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return repr(value.get_state())
        if isinstance(value, random.Random):
            return value.getstate()
        return (id(value), len(value)) if isinstance(value, list | dict | set) else id(value)

    attributes = [summary(value) for child in module.modules() for value in vars(child).values()]
    return [random.getstate(), repr(np.random.get_state()), *attributes]


def _pruned(graph: fx.GraphModule, arguments: list[Tensor]) -> Trace:
    """Drops what no output needs, such as the critic when acting."""
    for node in graph.graph.nodes:
        # These take only a shape from their first argument, so they are constants.
        if node.target in _FILLS and (like := node.meta["val"]).is_contiguous():
            node.target, node.args = aten.full.default, (list(like.shape), _FILLS[node.target])
            node.kwargs = {"dtype": like.dtype, "device": "cpu" if like.is_meta else like.device}
    graph.graph.eliminate_dead_code(_has_effect)
    used = []
    for node, argument in zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True):
        if node.users:
            used.append(argument.detach())
        else:
            graph.graph.erase_node(node)
    graph.recompile()
    return Trace(graph, used)


def _has_effect(node: fx.Node) -> bool:
    # Batch norm updates its running statistics without its schema saying so.
    return node.is_impure() or "batch_norm" in str(node.target)
