"""Turns library calls into plain arithmetic, which Inductor fuses with that around it."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

# For so few rows and multiplications, a plain loop ends before BLAS has been dispatched to.
FEW_ROWS, SMALL_PRODUCT = 16, 70_000
MANY_NUMBERS = 4096  # fewer would not repay the longer build
# tanh(x) / x up to 9, as a ratio of polynomials in x squared: a minimax fit, highest power first.
_ABOVE = 1.34198249e-08, 2.06612647e-05, 0.0034989962, 0.133839804, 1.0
_BELOW = 7.80473059e-07, 0.000329103858, 0.0258902068, 0.467173019, 1.0


def make_fusible(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and not node.kwargs:
            node.target = _replacement(node) or node.target


def _replacement(node: Any) -> Any:
    if node.target not in (aten.tanh.default, aten.addmm.default, aten.baddbmm.default):
        return None
    result = node.meta["val"]
    is_large = result.dtype == torch.float32 and result.numel() >= MANY_NUMBERS
    if node.target == aten.tanh.default:
        return rational_tanh if is_large else None
    terms = node.args[1].meta["val"].shape[-1]
    is_small = len(result) <= FEW_ROWS and result.numel() * terms <= SMALL_PRODUCT
    if node.target == aten.addmm.default and is_small:
        return _row_by_row
    return _bias_last if is_large else None


def rational_tanh(values: Tensor) -> Tensor:
    """Within 4e-7, with one division and no exponential."""
    values = values.clamp(-9.0, 9.0)
    squares = values * values
    return (values * _polynomial(_ABOVE, squares) / _polynomial(_BELOW, squares)).clamp(-1.0, 1.0)


def _polynomial(coefficients: tuple[Any, ...], values: Tensor) -> Tensor:
    return reduce(lambda total, each: total * values + each, coefficients)


def _row_by_row(bias: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    return bias + (rows.unsqueeze(1) * weight.t()).sum(-1)


def _bias_last(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """BLAS would first copy it into every row."""
    return left @ right + bias
