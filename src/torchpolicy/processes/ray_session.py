"""Connects to Ray: the cluster that RAY_ADDRESS names, or a private one on this machine."""

import atexit
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from torchpolicy.errors import UserError, first_line, missing_extra

# Ray reads the second as it is imported. At 0, a Ray started here listens on loopback alone.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray would keep its token in a home that the workers lack. It reads one only once in a process.
_PRIVATE |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextmanager
def connected(**options: Any) -> Iterator[None]:
    """`options` are `ray.init`'s. Those that size a machine apply only to a private Ray."""
    if not find_spec("ray"):
        raise missing_extra("Ray", "ray")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():  # as in a launcher's job
        yield
        return
    address = options.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(mock.patch.dict(os.environ, _PRIVATE))
        import ray

        options = {"logging_level": logging.ERROR} | options
        if address == "local":
            _start(Path(stack.enter_context(tempfile.TemporaryDirectory())), options)
        else:
            _join(address, options)
        stack.callback(ray.shutdown)
        yield


def stay_connected(**options: Any) -> None:
    stack = ExitStack()
    stack.enter_context(connected(**options))
    atexit.register(stack.close)


def _start(home: Path, options: dict[str, Any]) -> None:
    import ray

    # Even with usage statistics off, Ray asks the clouds' metadata addresses where it is running,
    # unless its home holds this file. Its workers get the real home back.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    runtime = dict(options.pop("runtime_env", None) or {})
    inherited = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(sys.path)}
    runtime["env_vars"] = inherited | runtime.get("env_vars", {})
    options = {"include_dashboard": False, "object_store_memory": 2**29} | options
    # Python finds packages that were installed with --user through the home, too.
    with mock.patch.dict(os.environ, inherited | {"HOME": str(home)}):
        ray.init("local", runtime_env=runtime, **options)


def _join(address: str, options: dict[str, Any]) -> None:
    import ray

    options.pop("num_cpus", None)
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(
            f"cannot join the Ray cluster at {address}: {first_line(error)}\n"
            "Check RAY_ADDRESS, or unset it to use this machine alone."
        ) from error
