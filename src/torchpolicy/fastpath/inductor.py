"""Builds a traced graph into one C++ function with torch's Inductor."""

import copy
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, fx

from torchpolicy.fastpath import libraries
from torchpolicy.fastpath.fusions import make_fusible
from torchpolicy.fastpath.tracing import Trace

log = logging.getLogger(__name__)
aten = torch.ops.aten

_OPTIONS = {
    "cpp_wrapper": True,  # the calls between kernels are C++ too
    "cpp.use_decompose_tanh": True,  # through exp: four times as fast, and within 2e-7
    "cpp.enable_floating_point_contract_flag": "fast",  # a * b + c is one instruction
    "cpp.vec_isa_ok": True,  # skips ten seconds of trial builds; a failure falls back anyway
    "cpp_cache_precompile_headers": False,  # they repay their cost only after many graphs
    "compile_threads": 1,  # no pool of helper processes
    "pattern_matcher": False,  # its patterns are for large models, and slow to set up
    "size_asserts": False,  # a program's tensors never change shape
    "fallback_random": True,  # dropout draws what it draws in eager mode
}


def build(trace: Trace, outputs: list[Tensor]) -> Callable[[], object]:
    """A function that runs the graph and leaves its results in `outputs`."""
    graph, arguments = copy.deepcopy(trace.graph), [*trace.arguments, *outputs]
    _write_outputs_in_place(graph)
    make_fusible(graph)
    for node in graph.nodes:
        node.meta.clear()  # or Inductor would go by these rather than by the real arguments
    module = fx.GraphModule(torch.nn.Module(), graph)
    path = libraries.path_for(module, arguments, _OPTIONS)
    if not libraries.is_whole(path):
        # Inductor would say so too, but only after seconds of imports and 200 MB.
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if not shutil.which(compiler):
            raise FileNotFoundError(f"there is no C++ compiler {compiler}. Install it, or set CXX.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # other processes may want the same one
            if not libraries.is_whole(path):
                with _empty_cache(path.with_suffix("")):
                    wrapped, bare = _compile(module, arguments)
                    if bare is None:
                        return lambda: wrapped(*arguments)
                    libraries.keep(path, bare)
    # Not through Inductor's wrappers, whose bookkeeping costs more than a small graph does.
    entry, handles = libraries.load(path), torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    return lambda: entry(handles(arguments))


@contextmanager
def _empty_cache(folder: Path) -> Iterator[None]:
    """So that Inductor finds nothing that a killed build has left."""
    from torch._inductor.utils import fresh_cache

    folder.mkdir(exist_ok=True)
    cache = ExitStack()  # closed by hand, since Inductor would log any exception that it saw
    try:
        cache.enter_context(fresh_cache(dir=str(folder), delete=False))
        yield
    finally:
        cache.close()
        shutil.rmtree(folder, ignore_errors=True)


def _compile(module: fx.GraphModule, arguments: list[Tensor]) -> tuple[Any, Any]:
    """The compiled graph, and the function inside it if that needs only the same arguments."""
    from torch._functorch import config as functorch_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    log.info("Compiling a graph. Later runs will find it in the cache.")
    built: list[tuple[Any, int]] = []

    def remember(module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        built.append((compile_fx_inner(module, inputs, **options), len(inputs)))
        return built[-1][0]

    # Autograd's cache would bypass `remember`.
    with torch.no_grad(), functorch_config.patch(enable_autograd_cache=False), _onednn_as_it_is():
        wrapped = compile_fx(module, arguments, remember, config_patches=dict(_OPTIONS))
    (inner, inputs), *others = built
    constants = inner.constants or inner.torchbind_constants
    is_whole = not (others or constants or inner.output_strides) and inputs == len(arguments)
    return wrapped, inner.current_callable if is_whole else None


def _onednn_as_it_is() -> AbstractContextManager[Any]:
    """Inductor would call oneDNN's linear layer only for weights that never change."""
    from unittest.mock import patch

    from torch._inductor import ir, lowering, mkldnn_ir

    def call(*arguments: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))

    ours = [op for op in lowering.lowerings if str(op) == "mkldnn._linear_pointwise.default"]
    return patch.dict(lowering.lowerings, dict.fromkeys(ours, call))


def _write_outputs_in_place(graph: fx.Graph) -> None:
    output = graph.output_node()
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    results: Any = output.args[0]
    for index, result in enumerate(results):
        with graph.inserting_before(first_operation):
            target = graph.placeholder(f"output_{index}")
        with graph.inserting_before(output):
            graph.call_function(aten.copy_.default, (target, result))
    output.args = ([],)
