"""The convolution's `cutile` backend: which configuration runs for which shape."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from mambatile.conv1d import convolve, drafts, gradients, request_edges, update
from mambatile.conv1d.problem import ConvProblem, Shape, UpdateProblem, VarlenProblem, is_channel_last, new_like
from mambatile.conv1d.strips import THREADS, Config
from mambatile.runtime.arguments import is_same_memory, next_power_of_2
from mambatile.runtime.drafts import PLAIN
from mambatile.runtime.launch import Gpu, Launch, gpu_of, run

# The winners of a search on an H100 in 16 bits, forward and backward, by `kind_of`.
WINNERS = {
    "last": (Config(512, 1, 8, 7), Config(256, 1, 8, 5, 12)),
    "small last": (Config(256, 1, 4, 8), Config(128, 1, 8, 8, 2)),
    "packed": (Config(512, 1, 8, 6), Config(512, 1, 4, 3, 32)),
    "first": (Config(1, 512, 8, 7), Config(1, 128, 8, 8, 16)),
    "small first": (Config(2, 128, 8, 10), Config(4, 32, 8, 8, 2)),
}
SMALL = 2**14  # elements for each SM
WAVES = 2  # of blocks, which more laps may not reduce a launch below


def forward(problem: ConvProblem) -> tuple[Tensor, Tensor | None]:
    x, shape = problem.x, problem.shape
    y, final, device = new_like(x), problem.new_final_states() if problem.return_final_states else None, x.device
    run([convolve.launch(problem, y, final, shape, built_in(shape, gpu_of(device), False))], device)
    return y, final


def backward(problem: ConvProblem, result_gradients: Sequence[Tensor | None], wanted: Sequence[int]) -> list[Tensor]:
    """The gradients of the arguments at these positions."""
    x, (dy, dfinal) = problem.x, result_gradients
    if dy is None or is_channel_last(dy) != is_channel_last(x) or 0 in dy.stride():
        dy = new_like(x).zero_() if dy is None else new_like(x).copy_(dy)
    found = gradients_into(new_like(x), problem, dy, dfinal if problem.return_final_states else None)
    by_position = (*found[:3], None, found.initial_states)
    return [each for position in wanted if (each := by_position[position]) is not None]


def gradients_into(dx: Tensor, problem: ConvProblem, dy: Tensor, dfinal: Tensor | None) -> gradients.Gradients:
    _, weight, bias, _, initial, *_ = problem
    found = gradients.Gradients(dx, new_like(weight), *(None if e is None else new_like(e) for e in (bias, initial)))
    shape, device = problem.shape, dx.device
    run(gradients.launches(problem, dy, dfinal, found, shape, built_in(shape, gpu_of(device), True)), device)
    return found


def advance(problem: UpdateProblem) -> Tensor:
    x, y, given = problem.x, problem.out, problem.drafts
    if y is None:  # no request writes the tokens past the end of cu_seqlens
        y = new_like(x) if given.cu_seqlens is None else new_like(x).zero_()
    if (in_place := is_same_memory(x, y)) and problem.cache_seqlens is not None:
        problem, in_place = problem._replace(x=x.clone()), False
    run([_update_launch(problem, y, given is PLAIN and not in_place, gpu_of(x.device))], x.device)
    # So that a backward pass which saved what they held refuses.
    torch.autograd.graph.increment_version((given.written(problem.conv_state), y))
    return y


def prefill(problem: VarlenProblem) -> Tensor:
    x, device = problem.x, problem.x.device
    y = x.new_empty(x.shape) if problem.out is None else problem.out
    if is_same_memory(x, y):  # a block reads tokens that its neighbour writes
        problem = problem._replace(x=(x := x.clone()))
    whole = ConvProblem(x.T[None], problem.weight, problem.bias, None, None, False, problem.silu)
    first = convolve.launch(whole, y.T[None], None, whole.shape, built_in(whole.shape, gpu_of(device), False))
    run([first, *request_edges.launches(problem, y)], device)
    torch.autograd.graph.increment_version((problem.requests.states, y))
    return y


@lru_cache(maxsize=4096)
def built_in(shape: Shape, gpu: Gpu, is_backward: bool) -> Config:
    channels, strips, tokens, occupancy, laps = WINNERS[kind_of(shape, gpu)][is_backward]
    if not shape.channel_last:  # a strip is one vector load, and a short row leaves threads for more channels
        tokens, rows = 16 // shape.itemsize, channels * strips
        strips = min(strips, max(8, next_power_of_2(-(-shape.length // tokens))))
        channels = rows // strips
    elif shape.itemsize == 4:
        channels = min(channels, 2 * THREADS)
    tiles = shape.batch * -(-shape.dim // channels) * -(-shape.length // (strips * tokens))
    laps = max(min(laps, 2), min(laps, tiles // (WAVES * occupancy * gpu.multiprocessors)))
    return Config(channels, strips, tokens, occupancy, laps)


def kind_of(shape: Shape, gpu: Gpu) -> str:
    if shape.channel_last and shape.packed:
        return "packed"
    is_small = shape.batch * shape.dim * shape.length <= SMALL * gpu.multiprocessors
    return "small " * is_small + ("last" if shape.channel_last else "first")


def _update_launch(problem: UpdateProblem, y: Tensor, is_plain: bool, gpu: Gpu) -> Launch:
    """Two channels to a thread, unless many rows stream through a state whose tokens are innermost.

    On an engine's pool the kernel for drafts is the faster one from 16 rows on, with four channels to a thread.
    """
    batch, dim, by_channel = problem.batch, problem.x.shape[1], problem.conv_state.stride(1) == 1
    if by_channel and problem.x.ndim == 2 and problem.cache_seqlens is None and (batch >= 16 or not is_plain):
        return drafts.launch(problem, y, update.Config(4 * THREADS))
    is_streaming = batch * dim > 1024 * gpu.multiprocessors and not by_channel
    config = update.Config(THREADS if is_streaming else 2 * THREADS)
    return (update.launch if is_plain else drafts.launch)(problem, y, config)
