"""Runs a traced graph with no compiler: library kernels, on memory that is allocated once.

Small networks spend their time on views, allocation and dispatch rather than on arithmetic. Since
every tensor here keeps its address, views and constants are computed once and never again.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from torchpolicy.fastpath.kernels import Step, is_random, mutates, steps_for, storages, tensors
from torchpolicy.fastpath.tracing import Trace, UntraceableError

# Nothing is freed between operations, and past this size dispatch no longer matters.
MAX_BYTES = 64 * 2**20


def fits(trace: Trace) -> bool:
    operations = [node for node in trace.graph.graph.nodes if node.op == "call_function"]
    fresh = [node for node in operations if not getattr(node.target, "is_view", True)]
    return sum(t.nbytes for node in fresh for t in tensors(node.meta.get("val"))) <= MAX_BYTES


def replay(trace: Trace) -> tuple[Step, list[Tensor]]:
    """Runs the graph once. Returns a function that runs it again, into the same outputs."""
    values: dict[fx.Node, Any] = {}
    arguments = iter(trace.arguments)
    calls = []
    for node in trace.graph.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(arguments)
        elif node.op == "get_attr":
            values[node] = getattr(trace.graph, node.target).detach()
        elif node.op == "output":
            outputs = list(args[0])
        elif torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            raise UntraceableError(f"{node.target} changes a tensor's shape in place")
        else:
            values[node] = node.target(*args, **kwargs)
            calls.append((node.target, args, kwargs, values[node]))

    changing = storages([values[node] for node in values if node.op != "call_function"])
    changing |= storages([args[0] for op, args, _, _ in calls if mutates(op)])
    steps = []
    for op, args, kwargs, result in calls:
        reads, writes = storages((args, kwargs)), storages(result)
        is_view = writes <= reads and not mutates(op)
        if not is_view and (is_random(op) or (reads | writes) & changing):
            changing |= writes
            steps += steps_for(op, args, kwargs, result)

    @np.errstate(all="ignore")  # as torch does
    def run() -> None:
        with torch._C._InferenceMode(True):  # skips autograd's share of each dispatch
            for step in steps:
                step()

    return run, outputs
