"""Makes one env from an id or a function, in whichever process calls it."""

import ctypes
import dataclasses
import importlib
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from torchpolicy.envs.reading import is_stock, layers
from torchpolicy.errors import UserError, missing_extra, suggest

_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "ale_py": "atari", "opencv": "atari"}
_EXTRAS |= {"pygame": "video"}


_NORMALIZERS = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    name: str
    make: Callable[..., Any]
    wrappers: tuple[Callable[..., Any], ...] = ()
    # A script may have changed an env's class, which another process would import afresh.
    class_values: dict[type, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def __call__(self, **kwargs: Any) -> Any:
        with explained(self.name):
            env = self.make(**kwargs)
            if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
                if not is_tensor_env(type(env)):
                    raise UserError(
                        f"env= must return a Gymnasium env, not {type(env).__name__}.\n"
                        "Return one plain env; env.num_envs says how many are made."
                    )
                if not hasattr(env, "_modules"):
                    raise UserError(f"{self.name}'s __init__ must first call super().__init__().")
                if self.wrappers:
                    raise UserError(f"{self.name} is a tensor env, so it takes no env.wrappers.")
                return env
            for wrap in self.wrappers:
                env = _wrapped(env, wrap)
        if is_stock(type(env.unwrapped)):
            self.remember(type(env.unwrapped))
        if type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco"):
            _stop_mujocos_profiler()
        _refuse_normalizers(env)
        return env

    def remember(self, kind: object) -> None:
        if isinstance(kind, type):
            values = {k: x for k, x in vars(kind).items() if not k.startswith("_")}
            self.class_values[kind] = {k: x for k, x in values.items() if _is_setting(x)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for kind, values in self.class_values.items():
            for name, value in values.items():
                setattr(kind, name, value)


def _stop_mujocos_profiler() -> None:
    """It reads the clock at each stage of a step, which takes up to a third of a small body's.
    The library's default is to have no timer, but its Python binding cannot remove its own."""
    import mujoco

    if mujoco.get_mjcb_time() is None:  # otherwise the user has set one
        with suppress(AttributeError, ValueError):  # another version then runs as it is
            library = ctypes.CDLL(mujoco._functions.__file__)
            ctypes.c_void_p.in_dll(library, "mjcb_time").value = None


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return 0 < len(value) <= 256 and all(map(_is_setting, value))
    is_small_array = isinstance(value, np.ndarray) and value.size <= 256
    return is_small_array or isinstance(value, int | float | str | np.number)


def _wrapped(env: Any, wrap: Callable[..., Any]) -> Any:
    try:
        wrapped = wrap(env)
    except (ValueError, AssertionError) as error:
        raise UserError(
            f"a wrapper refused {env}: {error}\nCheck env.kwargs and env.wrappers."
        ) from error
    if not isinstance(wrapped, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise UserError(f"a wrapper returned a {type(wrapped).__name__}. It must return an env.")
    return wrapped


def _refuse_normalizers(env: Any) -> None:
    inner = env.unwrapped
    has_members = isinstance(
        inner, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
    )
    kinds = {x.__name__ for layer in layers(env) for x in type(layer).__mro__ if is_stock(x)}
    for name, statistics in _NORMALIZERS.items():
        if name in kinds or (has_members and any(inner.call("has_wrapper_attr", statistics))):
            env.close()
            raise UserError(
                f"the env has a {name} wrapper, whose statistics are not saved and would differ in "
                "evaluation.\nRemove it: the policy normalises observations and returns itself."
            )


def is_tensor_env(kind: object) -> bool:
    from torchpolicy.envs.tensor_env import TensorEnv  # an env's own process never needs torch

    return isinstance(kind, type) and issubclass(kind, TensorEnv)


def from_spec(spec: EnvSpec, kwargs: dict[str, Any]) -> Callable[..., Any]:
    limit = kwargs.get("max_episode_steps")
    if limit is not None and not (type(limit) is int and (limit > 0 or limit == -1)):
        raise UserError(
            f"env.kwargs.max_episode_steps={limit} is not possible.\n"
            "Give a whole number from 1 up, written without an exponent; or -1 for no limit."
        )
    if spec.entry_point is None and spec.vector_entry_point is not None:
        return partial(gymnasium.make_vec, spec, **kwargs)
    if is_tensor_env(spec.entry_point):
        return partial(_make_tensor_env, spec.entry_point, **arguments_of(spec, kwargs))
    return partial(gymnasium.make, spec, **kwargs)


def arguments_of(spec: EnvSpec, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What `gymnasium.make` would go by."""
    limit = kwargs.get("max_episode_steps") or spec.max_episode_steps
    return spec.kwargs | kwargs | {"max_episode_steps": limit}


def _make_tensor_env(kind: Any, /, max_episode_steps: int | None, **kwargs: Any) -> Any:
    env = kind(**kwargs)
    if max_episode_steps is not None:
        env.max_episode_steps = None if max_episode_steps == -1 else max_episode_steps
    return env


def look_up(env_id: str) -> EnvSpec:
    """With its entry point loaded, so that an env registered in this process reaches the others."""
    module, _, name = env_id.rpartition(":")
    is_atari = name.startswith("ALE/") or "NoFrameskip" in name
    with explained(env_id):
        try:
            importlib.import_module(module or ("ale_py" if is_atari else "gymnasium"))
        except ModuleNotFoundError as error:
            if error.name != module.partition(".")[0]:
                raise
            raise UserError(
                f"env.id={env_id} needs the module {module}, which cannot be found.\n"
                "Install it, run from its folder, or set PYTHONPATH."
            ) from None
        spec = _find_spec(name)
        creator: Any = spec.entry_point
        creator = registration.load_env_creator(creator) if isinstance(creator, str) else creator
    # Both checks are done by our own adapter, at a smaller cost for each step.
    return dataclasses.replace(
        spec, entry_point=creator, order_enforce=False, disable_env_checker=True
    )


def _find_spec(name: str) -> EnvSpec:
    registry = gymnasium.registry
    versions = [spec for key, spec in registry.items() if key.rpartition("-v")[0] == name]
    if name in registry or versions:
        return registry.get(name) or max(versions, key=lambda spec: spec.version or 0)
    stem = name.rpartition("-v")[0].lower() or name.lower()
    siblings = [key for key in registry if key.rpartition("-v")[0].lower() == stem]
    hint = f"Did you mean {siblings[-1]}?" if siblings else suggest(name, registry)
    if not hint.startswith("Did"):
        hint = "If a module registers it, name that too: env.id=MODULE:ID."
    raise UserError(f"env.id={name} is not a registered env.\n{hint}")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns the usual failures to make or render an env into short errors."""
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        message = str(error).lower()
        if "box2d" in message and platform.machine() == "aarch64":
            raise UserError(f"{name} needs Box2D.\nBuild it: pip install swig box2d-py.") from error
        for word, extra in _EXTRAS.items():
            if word in message and "gymnasium-robotics" not in message:  # retired MuJoCo versions
                raise missing_extra(name, extra) from error
        raise UserError(f"cannot make {name}: {error}") from error
    except TypeError as error:
        if "must inherit from the gymnasium.Env" in str(error):
            raise UserError(
                f"{name}'s entry point must make a gymnasium.Env, or be a subclass of TensorEnv.\n"
                "For a tensor env, register the class itself, and give its arguments as kwargs."
            ) from error
        if "argument" not in str(error):
            raise
        reason = str(error).partition(" was raised from")[0]
        raise UserError(
            f"cannot make {name}: {reason}.\nCheck env.kwargs and env.wrappers."
        ) from error
