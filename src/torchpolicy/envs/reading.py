"""The one reader of what an env returns: each value is stored exactly, or refused by name."""

import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchpolicy.errors import UserError
from torchpolicy.spaces.checks import Fault, UnreadableError, exactly
from torchpolicy.spaces.columns import INFO
from torchpolicy.spaces.leaves import Arrays, Leaves
from torchpolicy.spaces.masks import MASK, MaskLayout

_BOOL = np.dtype(bool)
_RETURNS = {
    "reset": "observation, info",
    "step": "observation, reward, terminated, truncated, info",
}


class MisreadError(Exception):
    """The batched env turns it into an error that names the env and the step."""

    def __init__(self, field: str, row: int, what: object) -> None:
        self.fault = Fault(field, row, str(what))


def read(value: Any, shape: tuple[int, ...], dtype: np.dtype, field: str, row: int) -> np.ndarray:
    try:
        return exactly(value, shape, dtype, field)
    except UnreadableError as error:
        raise MisreadError(field, row, error) from None


def read_flag(value: Any, field: str, row: int) -> bool:
    if type(value) is bool or type(value) is np.bool_:
        return bool(value)
    return bool(read(value, (), _BOOL, field, row))


def read_column(array: np.ndarray, rows: Sequence[int], values: Any, field: str) -> None:
    """`values` has one entry for each of `rows`."""
    try:
        column = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):  # ragged, or tensors that NumPy cannot read
        column = np.empty(())
    if column.shape == array.shape and len(rows) == len(array):  # all at once, which is quicker
        if column.dtype is array.dtype:
            array[...] = column
            return
        if column.dtype == array.dtype or (column.dtype.kind in "biuf" and array.dtype.kind == "f"):
            with np.errstate(over="ignore"):  # the infinity is reported next
                array[...] = column
            return
    if (
        not hasattr(values, "__len__")
        or getattr(values, "ndim", 1) == 0
        or len(values) != len(rows)
    ):
        raise MisreadError(field, rows[0], f"it needs one entry for each of {len(rows)} envs")
    for row, value in zip(rows, values, strict=True):
        array[row] = read(value, array.shape[1:], array.dtype, field, row)


def read_observations(
    arrays: Arrays, leaves: Leaves, rows: Sequence[int], observations: Any, batched: bool = False
) -> None:
    """One observation for each row; or, if `batched`, one whose leaves have those rows."""
    for name, leaf in leaves.items():
        column = observations
        try:
            if leaf.path:
                column = leaf.pick(column) if batched else [leaf.pick(obs) for obs in column]
        except (KeyError, IndexError, TypeError):
            raise MisreadError("obs", rows[0], f"it lacks its space's {name}") from None
        read_column(arrays[name], rows, column, name)


def read_info(columns: Arrays, row: int, info: Mapping[str, Any]) -> None:
    for name, array in columns.items():
        if (key := name.removeprefix(INFO)) not in info:
            raise MisreadError(name, row, f"it is missing.\nGive info['{key}'] on every step.")
        array[row] = read(info[key], (), array.dtype, name, row)


def read_mask(layout: MaskLayout, mask: Any, row: int) -> np.ndarray:
    try:
        return layout.flatten(mask)
    except UserError as error:
        raise MisreadError(MASK, row, error) from None


def unpacked(result: Any, env: Any, method: str) -> Sequence[Any]:
    """What `reset` or `step` returned, with the right number of parts."""
    if not isinstance(result, tuple | list) or len(result) != _RETURNS[method].count(",") + 1:
        raise _wrong_return(env, method)
    if not isinstance(result[-1], Mapping):
        raise _wrong_info(env, method)
    return result


def explain_old_api(error: Exception, env: Any, method: str) -> None:
    """Raises a short error if `error` comes from a method that Gymnasium cannot call or unpack."""
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    by_a_wrapper = "gymnasium" in innermost.filename and innermost.name == method
    by_the_checker = innermost.filename.endswith("passive_env_checker.py") and "`info`" in str(
        error
    )
    if by_the_checker:
        raise _wrong_info(env, method) from None
    if by_a_wrapper and "unpack" in str(error):
        raise _wrong_return(env, method) from None
    if method != "reset" or "keyword argument" not in str(error):
        return
    for layer in layers(env):
        try:
            inspect.signature(layer.reset).bind(seed=None, options=None)
        except TypeError:
            raise UserError(
                f"{type(layer).__name__}.reset must take seed and options.\nWrite `def reset(self, "
                "*, seed=None, options=None)`, and begin it with `super().reset(seed=seed)`."
            ) from None


def layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outermost in, and then the env itself."""
    yield env
    while env is not env.unwrapped and hasattr(env, "env"):
        yield (env := env.env)


def is_stock(kind: object) -> bool:
    return getattr(kind, "__module__", "").startswith(("gymnasium.", "ale_py."))


def _owner(env: Any) -> str:
    """The outermost class of the user's own."""
    kinds = [type(layer) for layer in layers(env)]
    return next((kind for kind in kinds if not is_stock(kind)), kinds[-1]).__name__


def _wrong_info(env: Any, method: str) -> UserError:
    return UserError(
        f"{_owner(env)}.{method} returned an info that is not a dict.\n"
        f"Return ({_RETURNS[method]}), with {{}} if there is no info."
    )


def _wrong_return(env: Any, method: str) -> UserError:
    fix = "Split `done` into terminated and truncated" if method == "step" else "Add {} as the info"
    return UserError(
        f"{_owner(env)}.{method} must return ({_RETURNS[method]}), as in Gymnasium 1.\n{fix}."
    )
