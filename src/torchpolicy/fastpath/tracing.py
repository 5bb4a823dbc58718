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
from torchpolicy.fingerprints import fingerprints
from torchpolicy.spaces.leaves import Tensors

Function = Callable[[Tensors], Tensors]

aten = torch.ops.aten
_FILLS = {aten.ones_like.default: 1, aten.zeros_like.default: 0, aten.new_zeros.default: 0}
_READS_A_VALUE = "it reads a tensor's value. Use torch.where in place of `if`, masks and .item()."
_TORCHS_ATTRIBUTES = vars(nn.Module()).keys()
_TRACING = threading.Lock()  # torch patches nn.Module for the whole process while it traces


class UntraceableError(Exception):
    """The function depends on something that a graph would freeze."""


class Trace(NamedTuple):
    graph: fx.Graph
    arguments: list[Tensor]  # the module's and the caller's own tensors, so changes to them count


class _Bound(nn.Module):
    def __init__(self, module: nn.Module, function: Function) -> None:
        super().__init__()
        self.module, self.forward = module, function


def trace(function: Function, module: nn.Module, inputs: Tensors, rewrites: Rewrites) -> Trace:
    """`function` may read `module`'s parameters and buffers, and change the buffers in place."""
    if any(hook_tables(module)) or any(p._backward_hooks for p in module.parameters()):
        raise UntraceableError("it has hooks, which a graph would not call")
    on_host = all(tensor.device.type == "cpu" for tensor in inputs.values())
    if on_host and is_our_own(function, module):
        return _pruned(*record(lambda: _results(function(inputs)), rewrites))
    return _pruned(*_trace_with_fake_tensors(function, module, inputs, rewrites))


def is_our_own(function: object, module: nn.Module) -> bool:
    """A function or module that calls a user's function says so by `calls_users_code`."""
    homes = (type(each).__module__ for each in module.modules())
    parts = getattr(function, "func", function), *module.modules()  # through a partial
    marked = any(getattr(part, "calls_users_code", False) for part in parts)
    return not marked and all(home.startswith(("torch.nn.", "torchpolicy.")) for home in homes)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    everywhere = [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
    return everywhere + [getattr(x, f"_{kind}") for x in module.modules() for kind in kinds]


def python_state(module: nn.Module) -> dict[str, int]:
    """Fingerprints of what a graph would leave as it is, by name."""
    attributes: dict[str, Any] = {"NumPy's generator": np.random.get_state()}
    attributes["Python's generator"] = hash(random.getstate()[1])
    for path, child in module.named_modules():
        if not type(child).__module__.startswith("torchpolicy."):
            own = vars(child).keys() - _TORCHS_ATTRIBUTES
            attributes |= {f"{path}.{name}".lstrip("."): vars(child)[name] for name in own}
    return fingerprints(attributes)


def _results(outputs: Tensors) -> list[Tensor]:
    """Contiguous, since eager mode may later have to write to them."""
    return [output.detach().contiguous() for output in outputs.values()]


def _trace_with_fake_tensors(
    function: Function, module: nn.Module, inputs: Tensors, rewrites: Rewrites
) -> tuple[fx.Graph, list[Tensor]]:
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
        return _results(outputs)

    arguments = [*state.values(), *inputs.values()]
    attributes = [(child, dict(vars(child))) for child in module.modules()]
    with _TRACING:
        before = _identities(module), python_state(module)
        try:
            # Fake tensors hold no data, so a branch on data fails here rather than being frozen.
            graph = make_fx(flat, rewrites, "fake", _allow_non_fake_inputs=True)(*arguments)
            if (_identities(module), python_state(module)) != before:
                raise UntraceableError("it changes Python state or draws Python random numbers")
        except Exception as error:
            for child, saved in attributes:  # so that no fake tensor stays behind
                vars(child).clear()
                vars(child).update(saved)
            branches = "data-dependent expression" in (reason := first_line(error))
            raise UntraceableError(_READS_A_VALUE if branches else reason) from error
    return _without_constants(graph, arguments)


def _identities(module: nn.Module) -> list[int]:
    return [id(value) for child in module.modules() for value in vars(child).values()]


def _without_constants(
    module: fx.GraphModule, arguments: list[Tensor]
) -> tuple[fx.Graph, list[Tensor]]:
    """As arguments, they need no new build."""
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        if not isinstance(constant := getattr(module, str(node.target)), Tensor):
            raise UntraceableError(f"it uses a {type(constant).__name__}")
        with graph.inserting_before(None):
            node.replace_all_uses_with(argument := graph.placeholder(node.name))
        argument.meta, arguments = node.meta, [constant, *arguments]
        graph.erase_node(node)
    return graph, arguments


def _pruned(graph: fx.Graph, arguments: list[Tensor]) -> Trace:
    """Drops what no output needs, such as the critic when acting."""
    for node in graph.nodes:
        if _depends_on_data(node):
            raise UntraceableError(_READS_A_VALUE)
        # These take only a shape from their first argument, so they are constants.
        if node.target in _FILLS and (like := node.meta["val"]).is_contiguous():
            node.target, node.args = aten.full.default, (list(like.shape), _FILLS[node.target])
            node.kwargs = {"dtype": like.dtype, "device": "cpu" if like.is_meta else like.device}
    graph.eliminate_dead_code(_has_effect)
    used = []
    for node, tensor in zip(graph.find_nodes(op="placeholder"), arguments, strict=True):
        if node.users:
            used.append(tensor.detach())
        else:
            graph.erase_node(node)
    return Trace(graph, used)


def _depends_on_data(node: fx.Node) -> bool:
    """Whether it gives a Python value, or a shape, that a graph would keep from the first run."""
    if node.target is aten.index.Tensor:  # only a mask makes its shape vary
        indices: Any = node.args[1]
        return any(x.meta["val"].dtype in (torch.bool, torch.uint8) for x in filter(None, indices))
    tags = getattr(node.target, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def _has_effect(node: fx.Node) -> bool:
    # Batch norm updates its running statistics without its schema saying so.
    return node.is_impure() or "batch_norm" in str(node.target)
