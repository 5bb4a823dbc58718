"""For one operation of a replayed graph, the cheapest calls that leave its result in place.

On small tensors the cost is all in the call, and NumPy's is a third of torch's. So where a ufunc
means the same as an operator, it runs on the tensors' own memory.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Call = tuple[Any, ...]  # an operator, its arguments, its keywords and its result
Step = Callable[[], object]

PARALLEL = 32_768  # from this many numbers, torch spreads an operation over its threads
_UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("add", "exp", "log", "sin", "cos", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("abs", "minimum", "maximum", "reciprocal")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "logical_and")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{
        "eq": np.equal,
        "ne": np.not_equal,
        "remainder": np.remainder,
        "round": np.rint,
        "bitwise_not": np.invert,
    },
}
_BOUNDS = (np.maximum, np.minimum)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_SAME_BITS = ("add", "sub", "mul", "neg", "clamp", "argmax", "clone", "_to_copy")
_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
_ACTIVATIONS = ("elu", "silu", "softplus")
_ARITHMETIC = ("add", "sub", "mul", "div", "add_")


def steps_for(call: Call, exact: bool) -> list[Step]:
    op, args, kwargs, result = call
    name = op.overloadpacket.__name__
    if isinstance(result, Tensor) and not is_random(op):
        may_differ = exact and name not in _SAME_BITS
        if steps := None if may_differ else _in_numpy(name, args, kwargs, result):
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


def _in_numpy(name: str, args: Any, kwargs: Any, result: Tensor) -> list[Step] | None:
    operands, size = tensors(args), result.numel()
    if not operands or any(x.dtype not in _DTYPES for x in (result, *operands)):
        return None
    if name == "index_copy_" and args[1] == 0 and args[2].numel() == 1:
        return [partial(_put_row, *(x.detach().numpy() for x in operands))]
    largest = max(size, *(x.numel() for x in operands))
    # Torch's tanh is ten times as slow at any size.
    if not size or (largest >= PARALLEL and name != "tanh"):
        return None
    out, first = _array(result), operands[0]
    if name in ("clone", "_to_copy", "copy_") and operands[-1].numel() == size:
        return [partial(np.copyto, out, _array(operands[-1]), "unsafe")]
    if name == "stack" and len(operands) <= 4 and all(x.dtype == result.dtype for x in operands):
        slices = zip(result.unbind(*args[1:], **kwargs), operands, strict=True)
        return [partial(np.copyto, _array(target), _array(source)) for target, source in slices]
    # NumPy has other rules than torch for mixed types, so it gets none.
    if kwargs or any(x.dtype != first.dtype for x in operands):
        return None
    if name == "argmax" and len(args) == 2 and first.is_contiguous():
        return [partial(first.detach().numpy().argmax, args[1], result.numpy())]
    if result.dtype != (torch.bool if name in _COMPARISONS else first.dtype):
        return None
    if name in ("sum", "mean") and size == 1 and first.is_contiguous() and largest <= 4096:
        total = partial(np.add.reduce, _array(first).reshape(-1), 0, None, out)
        count = np.array(largest, out.dtype)
        return [total] if name == "sum" else [total, partial(np.divide, out, count, out)]
    if any(x.numel() not in (1, size) for x in operands):  # broadcasting is no quicker there
        return None
    kinds = {torch.int64: Tensor | int, torch.bool: Tensor | bool}
    if not all(x is None or isinstance(x, kinds.get(first.dtype, Tensor | Real)) for x in args):
        return None
    if name == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2):
        name, args = "mul", (first, first if args[1] == 2 else 1)
    dtype = _array(first).dtype
    values = [_array(x) if isinstance(x, Tensor) else _constant(x, dtype) for x in args]
    calls = _ufunc_calls(name, values, out)
    # A keyword costs more, but these two take their output in no other way.
    return [partial(f, *x, out=out) if f in _BOUNDS else partial(f, *x, out) for f, *x in calls]


def _ufunc_calls(name: str, values: list[Any], out: np.ndarray) -> list[tuple[Any, ...]]:
    """Each is a ufunc and its inputs, and writes to `out`."""
    first, *rest = values
    if (ufunc := _UFUNCS.get(name.removesuffix("_"))) and ufunc.nin == len(values):
        return [(ufunc, *values)]
    if name == "clamp":
        bounds = [(f, x) for f, x in zip(_BOUNDS, rest, strict=False) if x is not None]
        return [(f, out if index else first, x) for index, (f, x) in enumerate(bounds)]
    if name == "rsub" and len(rest) == 1:
        return [(np.subtract, *rest, first)]
    if name == "addcmul":
        return [(np.multiply, *rest), (np.add, first, out)]
    return []


def _put_row(table: np.ndarray, index: np.ndarray, row: np.ndarray) -> None:
    table[index.item()] = row[0]


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy().squeeze()


def _constant(number: float | None, dtype: np.dtype) -> np.ndarray | None:
    return None if number is None else np.array(number).astype(dtype)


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
        first, second = (tree_map_only(Tensor, torch.clone, each) for each in (first, second))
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


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storages(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors(tree) if tensor.numel()}
