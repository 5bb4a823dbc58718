"""For one operation of a replayed graph, the cheapest calls that leave its result in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchpolicy.fastpath.numpy_kernels import Step, in_numpy
from torchpolicy.fastpath.recording import map_tensors, tensors

Call = tuple[Any, ...]  # an operator, its arguments, its keywords and its result

# The only ones that an `exact` replay leaves to NumPy: the others may round in another way.
_SAME_BITS = ("add", "sub", "mul", "neg", "clamp", "argmax", "clone", "_to_copy", "cat")
_ACTIVATIONS = ("elu", "silu", "softplus")
_ARITHMETIC = ("add", "sub", "mul", "div", "add_")


def steps_for(call: Call, exact: bool) -> list[Step]:
    op, args, kwargs, result = call
    name = op.overloadpacket.__name__
    if isinstance(result, Tensor) and not is_random(op):
        may_differ = exact and name.removesuffix("_") not in _SAME_BITS
        if steps := None if may_differ else in_numpy(name, args, kwargs, result):
            return steps
        if step := _in_torch(op, name, args, kwargs, result):
            return [step]
    if mutates(op) and storages(result) <= storages(args):
        return [partial(op, *args, **kwargs)]
    targets = tensors(result)

    def compute_and_copy() -> None:
        fresh = op(*args, **kwargs)
        sources = [fresh] if isinstance(fresh, Tensor) else tensors(fresh)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    return [compute_and_copy]


def _in_torch(op: Any, name: str, args: Any, kwargs: Any, result: Tensor) -> Step | None:
    direct = args
    is_arithmetic = name in _ARITHMETIC and not isinstance(args[1], Tensor)
    if is_arithmetic and result.is_floating_point() and result.dtype == args[0].dtype:
        # Torch would wrap a Python number in a new tensor on every call.
        direct = (args[0], torch.as_tensor(args[1], dtype=result.dtype), *args[2:])
    for function, out in _bindings(op, name):
        if _agrees(op, function, out, args, direct, kwargs, result):
            return partial(function, *direct, **kwargs, **({out: result} if out else {}))
    return None


def _bindings(op: Any, name: str) -> list[tuple[Any, str | None]]:
    """Functions that may do `op` without allocating, each with its name for the output."""
    if mutates(op):
        return [(getattr(Tensor, name, None), None)]
    if name in ("_to_copy", "clone"):
        return [(_copy, "out")]
    return [
        (getattr(torch._C._nn if name in _ACTIVATIONS else torch, name, None), "out"),
        (getattr(op.overloadpacket, "grad_input", None), "grad_input"),
    ]


def _copy(source: Tensor, *, out: Tensor, **_: object) -> None:
    out.copy_(source)


def _agrees(
    op: Any, function: Any, out: str | None, args: Any, direct_args: Any, kwargs: Any, result: Any
) -> bool:
    """Python's bindings mostly, but not always, take an operator's arguments."""
    first, second = args, direct_args
    if mutates(op):  # only then on copies: an argument may be a whole dataset
        first, second = (map_tensors(torch.clone, each) for each in (first, second))
    actual = torch.empty_like(result) if out else second[0]
    try:
        function(*second, **kwargs, **({out: actual} if out else {}))
        expected = op(*first, **kwargs)
        return actual.shape == expected.shape and actual.allclose(expected, equal_nan=True)
    except (TypeError, RuntimeError):
        return False


def mutates(op: Any) -> bool:
    return hasattr(op, "_schema") and op._schema.is_mutable


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def storages(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors(tree) if tensor.numel()}
