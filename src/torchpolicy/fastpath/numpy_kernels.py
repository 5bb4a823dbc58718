"""NumPy functions that mean the same as torch's operators, bound to the tensors' own memory.

On small tensors the cost is all in the call, and NumPy's is a third of torch's. Its matrix
products are also up to twice as fast on AMD, where torch's BLAS leaves out AVX-512.
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpolicy.fastpath.recording import tensors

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
_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)


def in_numpy(name: str, args: Any, kwargs: Any, result: Tensor) -> list[Step] | None:
    """None where NumPy would be no quicker, or might give another result."""
    operands = tensors(args)
    if not operands or any(x.dtype not in _DTYPES or not x.numel() for x in (result, *operands)):
        return None
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return None if kwargs else _product(result, *reversed(operands))
    if name == "index_copy_" and args[1] == 0 and args[2].numel() == 1:
        return [partial(_put_row, *map(_array, operands))]
    # Torch's tanh is ten times as slow at any size.
    if result.numel() >= PARALLEL and name != "tanh":
        return None
    if name == "index_select" and all(x.ndim and x.is_contiguous() for x in operands):
        return [partial(_array(args[0]).take, _array(args[2]), args[1], _array(result))]
    if name in ("clone", "_to_copy", "copy_") and operands[-1].numel() == result.numel():
        return [partial(np.copyto, _squeezed(result), _squeezed(operands[-1]), "unsafe")]
    # NumPy has other rules than torch for mixed types, so it gets none.
    first = operands[0]
    if kwargs or any(x.dtype != first.dtype for x in operands):
        return None
    if name == "argmax" and len(args) == 2 and first.is_contiguous():
        return [partial(_array(first).argmax, args[1], _array(result))]
    if result.dtype != (torch.bool if name in _COMPARISONS else first.dtype):
        return None
    if name == "cat":
        return [partial(np.concatenate, [*map(_array, operands)], *args[1:], out=_array(result))]
    if name == "stack" and len(operands) <= 8:
        slices = zip(result.unbind(*args[1:]), operands, strict=True)
        return [
            partial(np.copyto, _squeezed(target), _squeezed(source)) for target, source in slices
        ]
    if name in ("sum", "mean"):
        return _reduction(name, first, args[1] if args[1:] else None, result)
    return _elementwise(name, args, result)


def _product(result: Tensor, right: Tensor, left: Tensor, bias: Any = None) -> list[Step] | None:
    # NumPy would loop over other layouts itself, and over outer products.
    for_blas = all(x.is_contiguous() or x.mT.is_contiguous() for x in (left, right))
    inner = left.shape[-1]
    if not for_blas or inner == 1 or result.dtype != torch.float32 or torch.get_num_threads() > 1:
        return None
    if bias is not None and inner < 32 and result.numel() > 1024:  # the bias would cost the most
        return None
    out = _array(result)
    steps: list[Step] = [partial(np.matmul, _array(left), _array(right), out)]
    return steps if bias is None else [*steps, partial(np.add, out, _array(bias), out)]


def _reduction(name: str, source: Tensor, axes: Any, result: Tensor) -> list[Step] | None:
    # Along short rows, NumPy pays for each of them.
    if not source.is_contiguous() or source.numel() > (4096 if result.numel() == 1 else 256):
        return None
    values, axes = _array(source), tuple(axes) if axes and source.ndim else None
    out = _array(result).reshape(np.zeros(values.shape).sum(axes).shape)
    total = partial(np.add.reduce, values, axes, None, out)
    count = np.array(source.numel() // result.numel(), out.dtype)
    return [total] if name == "sum" else [total, partial(np.divide, out, count, out)]


def _elementwise(name: str, args: Any, result: Tensor) -> list[Step] | None:
    first = tensors(args)[0]
    kinds = {torch.int64: Tensor | int, torch.bool: Tensor | bool}
    if not all(x is None or isinstance(x, kinds.get(first.dtype, Tensor | Real)) for x in args):
        return None
    # Broadcasting is no quicker there.
    if any(isinstance(x, Tensor) and x.numel() not in (1, result.numel()) for x in args):
        return None
    if name in ("round", "round_") and not first.is_floating_point():
        name, args = "mul", (first, 1)
    if name == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2):
        name, args = "mul", (first, first if args[1] == 2 else 1)
    out, dtype = _squeezed(result), _squeezed(first).dtype
    values = [_squeezed(x) if isinstance(x, Tensor) else _constant(x, dtype) for x in args]
    calls = _ufunc_calls(name, values, out)
    # A keyword costs more, but these two take their output in no other way.
    return [partial(f, *x, out=out) if f in _BOUNDS else partial(f, *x, out) for f, *x in calls]


def _ufunc_calls(name: str, values: list[Any], out: np.ndarray) -> list[tuple[Any, ...]]:
    """Each is a ufunc and its inputs, and writes to `out`."""
    first, *rest = values
    if (ufunc := _UFUNCS.get(name.removesuffix("_"))) and ufunc.nin == len(values):
        return [(ufunc, *values)]
    if name in ("clamp", "clamp_"):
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
    return tensor.detach().numpy()


def _squeezed(tensor: Tensor) -> np.ndarray:
    return _array(tensor).squeeze()


def _constant(number: float | None, dtype: np.dtype) -> np.ndarray | None:
    return None if number is None else np.array(number).astype(dtype)
