"""Quicker ways to the matrix products that torch's BLAS is slow at. They apply while tracing."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# oneDNN takes 10 microseconds to start, but uses AVX-512 where BLAS may not: twice as fast on AMD.
_HAS_WIDE_KERNELS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
LARGE_PRODUCT = 4_000_000  # multiplications
FEW_COLUMNS = 16


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if left.dtype != torch.float32:
        return NotImplemented
    # BLAS is up to seven times as fast with few rows as with few columns.
    if 1 < columns < FEW_COLUMNS and rows * inner >= 8192 and rows > 32 and right.stride(-1) == 1:
        product = (right.mT @ left.mT).mT.contiguous()
        return product if bias is None else product + bias
    wide = min(rows, inner, columns) >= (32 if left.is_contiguous() else 128)  # or it is copied
    large = wide and rows * inner * columns >= LARGE_PRODUCT
    if _HAS_WIDE_KERNELS and large and left.ndim == 2 and (bias is None or bias.shape == (columns,)):
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    return NotImplemented


def _with_bias(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    return NotImplemented if scales else _product(left, right, bias)


DECOMPOSITIONS: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _with_bias,
    aten.baddbmm.default: _with_bias,
}
