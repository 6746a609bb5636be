"""The convolution's `cutile` backend: which configuration runs for which shape."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from mambatile.conv1d import convolve, gradients, update
from mambatile.conv1d.problem import ConvProblem, Shape, UpdateProblem, is_channel_last, new_like
from mambatile.conv1d.strips import THREADS, Config
from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.launch import Gpu, gpu_of, run


def forward(problem: ConvProblem) -> tuple[Tensor, Tensor | None]:
    x, shape = problem.x, problem.shape
    y, final, device = new_like(x), problem.new_final_states() if problem.return_final_states else None, x.device
    run([convolve.launch(problem, y, final, shape, built_in(shape, gpu_of(device)))], device)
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
    run(gradients.launches(problem, dy, dfinal, found, shape, for_gradients(shape, gpu_of(device))), device)
    return found


def advance(problem: UpdateProblem) -> Tensor:
    x = problem.x
    y, device = new_like(x), x.device
    run([update.launch(problem, y, for_update(*x.shape[:2], gpu_of(device)))], device)
    torch.autograd.graph.increment_version(problem.conv_state)  # so that a backward pass which saved it refuses
    return y


@lru_cache(maxsize=4096)
def built_in(shape: Shape, gpu: Gpu) -> Config:
    return _spread(shape, gpu, 4, 4)


@lru_cache(maxsize=4096)
def for_gradients(shape: Shape, gpu: Gpu) -> Config:
    return _spread(shape, gpu, 2, 16)


@lru_cache(maxsize=4096)
def for_update(batch: int, dim: int, gpu: Gpu) -> update.Config:
    return update.Config(THREADS)


def _spread(shape: Shape, gpu: Gpu, per_thread: int, most_laps: int) -> Config:
    if shape.channel_last:
        channels, strips, tokens = THREADS * per_thread, 1, 8
    else:
        tokens = 16 // shape.itemsize
        strips = min(THREADS, next_power_of_2(-(-shape.length // tokens)))
        channels = THREADS // strips
    laps = -(-shape.length // (strips * tokens))
    blocks = shape.batch * -(-shape.dim // channels) * laps
    return Config(channels, strips, tokens, max(1, min(most_laps, laps, blocks // (16 * gpu.multiprocessors))))
