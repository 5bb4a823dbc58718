"""Runs a traced graph with no compiler: library kernels, on memory that is allocated once.

Small networks spend their time on views, allocation and dispatch rather than on arithmetic. Since
every tensor here keeps its address, views and constants are computed once and never again.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torchpolicy.fastpath.kernels import Call, is_random, mutates, steps_for, storages
from torchpolicy.fastpath.numpy_kernels import Step
from torchpolicy.fastpath.recording import map_tensors, tensors
from torchpolicy.fastpath.tracing import Trace, UntraceableError

# Nothing is freed between operations, and past this size dispatch no longer matters.
MAX_BYTES = 64 * 2**20
LARGE_BYTES = 16 * 2**10
_IN_PLACE = ("tanh", "relu", "tanh_backward", "threshold_backward", "silu_backward")


def fits(trace: Trace) -> bool:
    operations = [node for node in trace.graph.nodes if node.op == "call_function"]
    fresh = [node for node in operations if not getattr(node.target, "is_view", True)]
    fresh = [node for node in fresh if not mutates(node.target)]
    return sum(t.nbytes for node in fresh for t in tensors(node.meta.get("val"))) <= MAX_BYTES


def replay(trace: Trace, exact: bool) -> tuple[Step, list[Tensor]]:
    """Runs the graph once. Returns a function that runs it again, into the same outputs."""
    values: dict[fx.Node, Any] = {}
    arguments = iter(trace.arguments)
    calls = []
    for node in trace.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(arguments)
        elif node.op == "output":
            outputs = list(args[0])
        elif torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            raise UntraceableError(f"{node.target} changes a tensor's shape in place")
        else:
            values[node] = node.target(*args, **kwargs)
            calls.append((node.target, args, kwargs, values[node]))

    changing = storages([values[node] for node in values if node.op != "call_function"])
    changing |= storages([kw.get("out", args[0]) for op, args, kw, _ in calls if mutates(op)])
    repeated = []
    for call in calls:
        op, args, kwargs, result = call
        reads, writes = storages((args, kwargs)), storages(result)
        is_view = writes <= reads and not mutates(op)
        if not is_view and (is_random(op) or (reads | writes) & changing):
            changing |= writes
            repeated.append(call)
    steps = [x for call in _sharing_memory(repeated, outputs) for x in steps_for(call, exact)]

    @np.errstate(all="ignore")  # as torch does
    def run() -> None:
        with torch._C._InferenceMode(True):  # skips autograd's share of each dispatch
            for step in steps:
                step()

    return run, outputs


def _sharing_memory(calls: list[Call], outputs: list[Tensor]) -> Iterator[Call]:
    """Puts each large result in the place of one that is done with, and is still in the cache."""
    last_use = {address: i for i, call in enumerate(calls) for address in storages(call[1:])}
    kept = storages(outputs)
    homes: dict[int, torch.UntypedStorage] = {}  # by the address that a result had at first
    spare: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size

    def rehoused(tensor: Tensor) -> Tensor:
        if (home := homes.get(_address(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(
            home, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    for index, (op, args, kwargs, result) in enumerate(calls):
        if (
            op.overloadpacket.__name__ in _IN_PLACE
            and last_use[first := _address(args[0])] == index
        ):
            alike = args[0].stride() == result.stride() and args[0].shape == result.shape
            if first in homes and alike and homes[first].nbytes() == result.nbytes:
                spare[result.nbytes].append(homes[first])
                last_use[first] = -1
        fresh = [] if mutates(op) else tensors(result)
        for tensor in fresh:
            own = tensor.untyped_storage()
            shares = tensor.dtype == torch.float32 and own.nbytes() >= LARGE_BYTES
            if shares and own.data_ptr() not in kept | storages((args, kwargs)):
                free = spare[own.nbytes()]
                homes[own.data_ptr()] = free.pop() if free else own
        yield op, *map_tensors(rehoused, (args, kwargs, result))
        for address, home in homes.items():
            if last_use[address] == index:
                spare[home.nbytes()].append(home)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
