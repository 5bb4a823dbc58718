"""Other ways to the same result, for shapes that torch's CPU kernels are slow at.

They apply while tracing. Each returns NotImplemented to leave an operation as it is.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Rewrites = dict[Any, Callable[..., Any]]  # by operator

# oneDNN takes 10 microseconds to start, but uses AVX-512. On AMD, torch's BLAS does not.
_HAS_WIDE_KERNELS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
LARGE_PRODUCT = 4_000_000  # multiplications
FEW_COLUMNS, FEW_MEMBERS = 16, 10
MANY_TANHS = 8192


def _product(*operands: Tensor, replayed: bool, **scales: float) -> Any:
    # Then the other way is NumPy's BLAS, which has fewer weak spots than torch's.
    by_numpy = replayed and torch.get_num_threads() == 1
    left, right = operands[-2:]
    bias = operands[0] if len(operands) == 3 else None
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if scales or left.dtype != torch.float32 or not left.is_cpu:
        return NotImplemented
    # Torch's is up to seven times as fast with few rows as with few columns.
    thin = 1 < columns < FEW_COLUMNS and rows * inner >= 4096 and rows > 32
    if thin and right.stride(-1) == 1 and not by_numpy:
        product = (right.mT @ left.mT).mT.contiguous()
        return product if bias is None else product + bias
    large = min(rows, inner, columns) >= 32 and rows * inner * columns >= LARGE_PRODUCT
    large |= min(rows, inner, columns) >= 128 and not replayed
    if not left.is_contiguous():  # oneDNN copies it first, which is slow once it leaves the cache
        large &= columns >= 128 or (not by_numpy and 2**17 <= left.numel() <= 2**18)
    if not (_HAS_WIDE_KERNELS and large):
        return NotImplemented
    if left.ndim == 2 and (bias is None or bias.shape == (columns,)):
        return _linear(left, right, bias)
    if left.ndim == 3 and len(left) <= FEW_MEMBERS:  # an ensemble's
        product = torch.stack([_linear(*pair, None) for pair in zip(left, right, strict=True)])
        return product if bias is None else product + bias
    return NotImplemented


def _linear(left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")


def _has_short_rows(tensor: Tensor, dim: int) -> bool:
    """Then a kernel that goes along each row fills none of its vectors."""
    is_last = tensor.ndim > 1 and dim % tensor.ndim == tensor.ndim - 1
    return is_last and tensor.is_cpu and tensor.shape[-1] <= 4 and tensor.numel() >= 1024


def _log_softmax(logits: Tensor, dim: int, widens: bool) -> Any:
    if widens or not _has_short_rows(logits, dim):
        return NotImplemented
    shifted = logits - _across(torch.maximum, logits)
    return shifted - _across(torch.add, shifted.exp()).log()


def _log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if not _has_short_rows(output, dim):
        return NotImplemented
    return gradient - output.exp() * _across(torch.add, gradient)


def _across(combine: Callable[[Tensor, Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Reduces each row, a column at a time, and repeats the result along it."""
    return torch.stack([reduce(combine, tensor.unbind(-1))] * tensor.shape[-1], -1)


def _tanh(values: Tensor) -> Any:
    """Within 2e-7. Without AVX-512, both torch's own and NumPy's take twice as long."""
    if not (values.is_cpu and values.dtype == torch.float32 and values.numel() >= MANY_TANHS):
        return NotImplemented
    return (values + values).sigmoid_().mul_(2).sub_(1)


def rewrites(replayed: bool) -> Rewrites:
    products = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default
    return {
        **dict.fromkeys(products, partial(_product, replayed=replayed)),
        **({aten.tanh.default: _tanh} if replayed and not _HAS_WIDE_KERNELS else {}),
        aten._log_softmax.default: _log_softmax,
        aten._log_softmax_backward_data.default: _log_softmax_backward,
    }
