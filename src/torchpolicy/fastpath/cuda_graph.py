"""Records a traced graph's kernels once, so that one call launches them all."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from torchpolicy.fastpath.tracing import Trace


def capture(trace: Trace, outputs: list[Tensor]) -> Callable[[], object]:
    """A function that runs the graph and leaves its results in `outputs`. It never waits."""
    function = fx.GraphModule(torch.nn.Module(), trace.graph)

    def run() -> None:
        for target, result in zip(outputs, function(*trace.arguments), strict=True):
            target.copy_(result)

    # Libraries set themselves up in a first run, which must be on a stream of its own.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # A capture that fails would leave its own stream as the current one.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.current_stream()):
        with torch.cuda.stream(stream):
            run()
        torch.cuda.current_stream().wait_stream(stream)
        # Other threads, such as NCCL's, may go on using the GPU.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            run()

    def replay(keep_alive: object = run) -> None:  # the graph holds only its tensors' addresses
        graph.replay()

    return replay
