"""Whether a fast run of a function gives what an eager run gives."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

Run = Callable[[], Iterable[Tensor]]  # returns the outputs

NUDGE = 1e-5  # relative: well above rounding, and well below a real difference
MOST_NUDGED_BYTES = 64 * 2**20


@contextmanager
def undone(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    """After the block, `tensors` and torch's random streams are as they were before it."""
    saved = [tensor.detach().clone() for tensor in tensors]
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        try:
            yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.detach().copy_(value)


def agree(
    fast: Run, eager: Run, read: list[Tensor], written: list[Tensor], device: torch.device
) -> bool:
    """Tries both on the present values of `read`, and leaves no effect behind."""

    def results(run: Run) -> list[Tensor]:
        with undone(written, device):
            return [tensor.detach().to("cpu", copy=True) for tensor in (*run(), *written)]

    expected = results(eager)
    errors = _errors(results(fast), expected)
    if not errors.any():
        return True
    if _errors(results(eager), expected).any():  # it has state or randomness that no graph holds
        return False
    # Rounding can tip a near-tie, or be all that is left of a difference of large numbers. Then
    # eager mode's own result moves as far when its inputs are nudged.
    floats = [x for x in read if x.is_floating_point() and x.nbytes <= MOST_NUDGED_BYTES]
    sensitivity = np.zeros_like(errors)
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        rng = np.random.default_rng(seed)
        with undone(floats, device):
            for tensor in floats:
                factor = 1 + sign * NUDGE * rng.uniform(-1, 1, tensor.shape)
                tensor.detach().mul_(torch.as_tensor(factor).to(tensor.device, tensor.dtype))
            sensitivity = np.maximum(sensitivity, _errors(results(eager), expected, tolerance=0))
    return bool((errors <= 4 * sensitivity).all())


def _errors(actual: list[Tensor], expected: list[Tensor], tolerance: float = 1e-4) -> np.ndarray:
    """For each tensor, the largest difference that is more than `tolerance` of its size."""
    errors = np.zeros(len(expected))
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.shape != theirs.shape:
            errors[index] = np.inf
        elif not ours.equal(theirs):
            errors[index] = _error(ours, theirs, tolerance if theirs.is_floating_point() else 0)
    return errors


@np.errstate(all="ignore")
def _error(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    ours, theirs = actual.double().numpy().ravel(), expected.double().numpy().ravel()
    size, difference = np.abs(theirs), np.abs(ours - theirs)
    usual = size.max(initial=0, where=size < 1e29)  # not a masked logit
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    same |= np.isfinite(difference) & (difference <= tolerance * np.maximum(size, usual))
    return float(np.nan_to_num(difference[~same], nan=np.inf, posinf=np.inf).max(initial=0))
