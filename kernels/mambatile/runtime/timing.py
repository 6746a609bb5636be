"""Device time of a call: a CUDA-graph replay between events, with the L2 cache flushed."""

import time
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

FLUSH_BYTES = 256 * 2**20  # several times any L2, and slow enough that the host has queued the call behind it


class Timed(NamedTuple):
    run: Callable[[], object]
    timer: Literal["graph", "events", "wall"]


class Stopwatch:
    """Times calls on the current CUDA device, or by the clock on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)
            self._pool = torch.cuda.graph_pool_handle()  # replays never overlap, so the graphs can share memory
        # A pool dies with its last graph, and a graph's inputs may die with its call.
        self._graphs: list[tuple[torch.cuda.CUDAGraph, object]] = []

    def prepare(self, call: Callable[[], object]) -> Timed:
        """Warm the call up, and capture it if it lets itself be captured."""
        call()
        if not self._on_gpu:
            return Timed(call, "wall")
        if not _synchronises(call):
            try:
                return Timed(self._capture(call).replay, "graph")
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self._pool = torch.cuda.graph_pool_handle()  # a failed capture may leave its pool recording
        return Timed(call, "events")

    def samples(
        self, timed: Timed, count: int, warm: bool = True, before: Callable[[], object] = lambda: None
    ) -> list[float]:
        """Return seconds. With `warm`, a run that is not counted comes first. `before` precedes each sample."""
        if warm:
            timed.run()
        if not self._on_gpu:
            return [(before(), host_seconds(timed.run))[1] for _ in range(count)]
        # A graph ends with all of its work. An eager call may have put some on another stream, early or late.
        fence: Callable[[], None] = (lambda: None) if timed.timer == "graph" else torch.cuda.synchronize
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            before()
            self._flush.zero_()
            fence()
            start.record()
            timed.run()
            fence()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairs]

    def _capture(self, call: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(self._pool)
            try:
                call()
            finally:
                graph.capture_end()
        self._graphs.append((graph, call))
        return graph


def host_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _synchronises(call: Callable[[], object]) -> bool:
    """The usual reason for a failed capture, found without the damage that a failed capture does."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
