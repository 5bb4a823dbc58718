"""Python values as a checkpoint can hold them, with marks for the types that it would lose."""

from collections import deque
from typing import Any

import numpy as np

from torchpolicy.errors import UserError


def encode(value: Any, name: str) -> Any:
    """Numbers, text, arrays and tensors, in dicts, lists, tuples and sets."""
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: encode(x, name) for key, x in value.items()}
        return {"$dict": [encode(list(pair), name) for pair in value.items()]}
    if isinstance(value, list | deque | tuple | set):
        items = [encode(x, name) for x in value]
        if isinstance(value, list | deque):
            return items
        return {"$set" if isinstance(value, set) else "$tuple": items}
    if hasattr(value, "requires_grad"):  # an env's own process never imports torch
        return {"$tensor": value}
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if value is None or is_array or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"{name} holds a {type(value).__name__}, which cannot be saved.\n"
        "Use numbers, text, and arrays or tensors of numbers, in any nest of lists and dicts."
    )


def decode(saved: Any) -> Any:
    if isinstance(saved, list):
        return [decode(x) for x in saved]
    if not isinstance(saved, dict):
        return saved
    if "$tensor" in saved:
        import torch

        return torch.as_tensor(saved["$tensor"]).clone()
    for mark, kind in {"$dict": dict, "$set": set, "$tuple": tuple}.items():
        if mark in saved:
            return kind(decode(saved[mark]))
    return {key: decode(x) for key, x in saved.items()}
