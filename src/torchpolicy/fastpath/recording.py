"""Writes down the operations of one real run of a function, as a graph.

`make_fx` imports torch's whole compiler, which takes as long as torch itself and 70 MB. But only
its fake tensors stop code that reads a tensor through NumPy, so this is for the package's own.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from torchpolicy.fastpath.rewrites import Rewrites


def record(
    function: Callable[[], Iterable[Tensor]], rewrites: Rewrites
) -> tuple[fx.Graph, list[Tensor]]:
    """The graph, and its arguments: the tensors that the function used but did not make."""
    with _Recorder(rewrites) as recorder:
        outputs = list(function())
    recorder.graph.output([recorder.node_of(output) for output in outputs])
    return recorder.graph, recorder.arguments


class _Recorder(TorchDispatchMode):
    def __init__(self, rewrites: Rewrites) -> None:
        super().__init__()
        self.graph, self._nodes, self._rewrites = fx.Graph(), WeakIdKeyDictionary(), rewrites
        self.arguments: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor`, which is new on every run
            op = torch.ops.aten.clone.default
        if op in self._rewrites:
            with self:
                if (result := self._rewrites[op](*args, **kwargs)) is not NotImplemented:
                    return result
        node = self.graph.call_function(op, *map_tensors(self.node_of, (args, kwargs)))
        self._remember(result := op(*args, **kwargs), node)
        return result

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            with self.graph.inserting_before(None):
                self._remember(tensor, self.graph.placeholder(f"input_{len(self.arguments)}"))
            self.arguments.insert(0, tensor)
        node: fx.Node = self._nodes[tensor]
        return node

    def _remember(self, value: Any, node: fx.Node) -> None:
        node.meta["val"] = map_tensors(_outline, value)
        if isinstance(value, Tensor):
            self._nodes[value] = node
        elif isinstance(value, tuple | list):
            for index, each in enumerate(value):
                self._remember(each, self.graph.call_function(operator.getitem, (node, index)))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return fx.node.map_aggregate(tree, lambda x: function(x) if isinstance(x, Tensor) else x)


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
