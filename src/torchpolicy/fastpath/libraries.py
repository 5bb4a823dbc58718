"""Keeps the libraries that graphs were built into.

Inductor has a cache of its own, but takes over two seconds and 80 MB to look there, and would load
a library that a kill had cut short.
"""

import getpass
import hashlib
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from torchpolicy.files import write_atomically

Entry = Callable[[list[Any]], object]  # takes handles of tensors
_ENTRY = "inductor_entry_cpp"
_DIGEST_BYTES = 32


def path_for(graph: fx.GraphModule, arguments: list[Tensor], options: dict[str, Any]) -> Path:
    """In Inductor's own folder, so that whatever empties its cache empties this one."""
    if (folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR")) is None:
        folder = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    layouts = [(x.shape, x.stride(), x.dtype) for x in arguments]
    machine = platform.node(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    key = repr((graph.code, layouts, options, machine, torch.__version__, sys.version))
    return Path(folder, f"torchpolicy-{hashlib.sha256(key.encode()).hexdigest()}.so")


def keep(path: Path, compiled: Any) -> None:
    """`compiled` is Inductor's Python function around the library's entry point."""
    content = Path(compiled.__closure__[0].cell_contents.__self__.__file__).read_bytes()
    write_atomically(path, content + hashlib.sha256(content).digest())  # loaders ignore the tail


def is_whole(path: Path) -> bool:
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def load(path: Path) -> Entry:
    # The library reads this address as it starts.
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec: Any = importlib.util.spec_from_file_location(_ENTRY, path)
    entry: Entry = getattr(importlib.util.module_from_spec(spec), _ENTRY)
    return entry
