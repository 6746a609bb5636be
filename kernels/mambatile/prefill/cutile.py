"""What a call of prefill's `cutile` backend does on the host."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mambatile.prefill import kernels, policy
from mambatile.prefill.policy import Config
from mambatile.prefill.problem import PrefillProblem
from mambatile.prefill.segments import Workspace
from mambatile.runtime.launch import Launch, gpu_of
from mambatile.runtime.replay import replayed
from mambatile.ssd import scaling
from mambatile.ssd.fused import prepare
from mambatile.ssd.fused.workspace import L
from mambatile.ssd.steps import WEIGHT, Weighing
from mambatile.ssd.tiles import cdiv, fit, optional

STATE_OCCUPANCY = 2  # of the kernels that write no output


class Arrays(NamedTuple):
    """A call's tensors. Those with tokens have a batch axis, as the scan's tile helpers expect."""

    x: Tensor
    dt: Tensor
    B: Tensor
    C: Tensor
    y: Tensor
    z: Tensor | None
    A: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    cu_seqlens: Tensor
    pool: Tensor
    slots: Tensor | None
    has_state: Tensor | None
    given: Tensor | None
    ordered: Tensor | None  # the checkpoints' tokens
    order: Tensor | None  # and where each stood
    places: Tensor | None


Walks = Callable[..., Iterator[Launch]]


def forward(problem: PrefillProblem) -> Tensor:
    y = problem.x.new_empty(problem.x.shape) if problem.out is None else problem.out
    _run(problem, y, _output_walks)
    torch.autograd.graph.increment_version((problem.states, y))  # so that a backward pass which saved one refuses
    return y


def write_checkpoints(problem: PrefillProblem, y: Tensor) -> None:
    """Write those and the output of padding, for a backend that does the rest."""
    _run(problem, y, None)


def _run(problem: PrefillProblem, y: Tensor, output_walks: Walks | None) -> None:
    x, B, C, shape = problem.x, problem.B, problem.C, problem.shape
    if not x.dtype == B.dtype == C.dtype:
        x, B, C = x.float(), B.float(), C.float()
    checkpoints: Any = (None, None, None)
    if problem.checkpoint_tokens is not None and len(problem.checkpoint_tokens):
        checkpoints = (*problem.checkpoint_tokens.sort(), problem.checkpoint_indices)
    rows = [None if each is None else each.unsqueeze(0) for each in (x, problem.dt, B, C, y, problem.z)]
    arrays = (*rows, problem.A, problem.D, problem.dt_bias, *problem.requests[:4], problem.initial_states, *checkpoints)

    config = policy.built_in(shape, len(problem.cu_seqlens) - 1, gpu_of(x.device))
    steps = (*map(float, problem.dt_limit), problem.dt_bias is not None, problem.dt_softplus)
    key = (shape, config, len(problem.cu_seqlens), steps, output_walks, *[each is None for each in arrays])
    replayed(key, partial(_plan, config, steps, output_walks), arrays, x.device)


def _plan(
    config: Config, steps: tuple[Any, ...], output_walks: Walks | None, *tensors: Any
) -> tuple[list[Launch], list[Tensor]]:
    arrays = Arrays(*tensors)
    x, (_, length, heads, _) = arrays.x, arrays.x.shape
    rows = length // L + len(arrays.cu_seqlens)
    work = _allocate(arrays, rows, config.span)
    inputs = (arrays.dt, arrays.A, optional(arrays.dt_bias), arrays.cu_seqlens)
    preparing = (*inputs, work.tokens, work.is_sound, optional(work.spans), arrays.y, *steps, work.spans is not None)
    weighing = Weighing(work.tokens, True, L, WEIGHT, weighs_B=False, spans=work.spans)
    return [
        Launch(kernels.prepare_requests, ((rows | 1) * cdiv(heads, prepare.H),), preparing, prepare.OCCUPANCY),
        *scaling.launches(x, arrays.B, arrays.C, arrays.A, weighing, work.bounds),
        *_walks(arrays, work, config, output_walks),
    ], []


def _allocate(arrays: Arrays, rows: int, span: int) -> Workspace:
    """No first axis has a size that 16 divides, for which cuTile would compile anew."""
    x, (_, length, heads, headdim) = arrays.x, arrays.x.shape
    floats, integers = (partial(x.new_empty, dtype=dtype) for dtype in (torch.float32, torch.int32))
    bounds, windows = scaling.new_bounds(x, rows, L, False), (length - 1) // span if span else 0
    spans = None if bounds is None else integers((rows | 1, 2))
    gains = floats((2 * windows + 1, heads, headdim, arrays.B.shape[3])) if span else None
    carries = floats((windows | 1, heads)) if span else None
    return Workspace(floats((rows | 1, heads, 4, L)), integers(1), spans, bounds, gains, carries, windows, span)


def _walks(arrays: Arrays, work: Workspace, config: Config, output_walks: Walks | None) -> Iterator[Launch]:
    (heads, headdim), dstate, tiling = arrays.x.shape[2:], arrays.B.shape[3], config.walk
    P, N, is_cut = fit(tiling.headdim_tile, headdim), fit(tiling.dstate_tile, dstate), config.span > 0
    chosen = (arrays.slots, arrays.has_state, arrays.given)
    requests = (arrays.cu_seqlens, work.is_sound, arrays.pool, *map(optional, chosen), *[e is not None for e in chosen])
    chain = (optional(work.gains), optional(work.carries), work.windows, work.span)
    common = (*requests, *chain, arrays.x, arrays.B, work.tokens, optional(work.bounds), P)
    walks, items = heads * cdiv(headdim, P), work.windows + len(arrays.cu_seqlens) - 1

    if work.windows:
        columns = min(N, 128)
        blocks = work.windows * walks * cdiv(dstate, columns)
        yield Launch(kernels.request_gains, (blocks,), (*common, columns), STATE_OCCUPANCY)
    if arrays.ordered is not None:  # before the walk, which overwrites the initial states
        columns = min(N, 64)
        arguments = (*common, columns, arrays.ordered, arrays.order, arrays.places, is_cut)
        yield Launch(kernels.checkpoint_states, (items * walks * cdiv(dstate, columns),), arguments, STATE_OCCUPANCY)
    if output_walks:
        yield from output_walks(arrays, config, (*common, N), items * walks, cdiv(dstate, N))


def _output_walks(arrays: Arrays, config: Config, common: tuple[Any, ...], blocks: int, parts: int) -> Iterator[Launch]:
    """One for each part of the state's columns."""
    earlier, tiling, is_cut = None, config.walk, config.span > 0
    for n in range(parts):
        is_last = n == parts - 1
        D, z = (arrays.D, arrays.z) if is_last else (None, None)
        y = arrays.y if is_last else torch.empty_like(arrays.y, dtype=torch.float32)
        options = (is_cut, tiling.swap, D is not None, z is not None, n > 0, tiling.latency, tiling.bulk_states)
        part = (*common, arrays.C, optional(D), optional(z), optional(earlier), y, n, *options)
        yield Launch(kernels.walk_requests, (blocks,), part, tiling.occupancy, tiling.warps)
        earlier = y
