"""The ways in which a call is repeated: plainly, on a busy stream of its own, or from a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch

from mambatile_suites.core import storage

Action = Callable[[], Any]
DELAY_SIZE, DELAY_PRODUCTS = 4096, 8  # tens of milliseconds: longer than the host takes to launch


def plainly(fill: Action, call: Action) -> Any:
    fill()
    return call()


def on_a_stream(fill: Action, call: Action) -> Any:
    """The stream is busy, so work that is queued on any other reads the old values."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # a first allocation on a stream may wait for the whole device
        square = torch.zeros(DELAY_SIZE, DELAY_SIZE, device="cuda")
        for _ in range(DELAY_PRODUCTS):
            square = square @ square
        return storage.cloned(plainly(fill, call))


def from_a_graph(fill: Action, call: Action) -> Any:
    """Captured with the old values and replayed twice, so nothing may be read on the host or left from a replay."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            result = call()
    except Exception as error:
        raise NotImplementedError(f"It cannot be captured in a CUDA graph: {str(error).splitlines()[0]}") from error
    graph.replay()
    fill()
    graph.replay()
    return storage.cloned(result)


ON_A_GPU = {"stream": on_a_stream, "graph": from_a_graph}  # by option
