"""The norm's `cutile` backend: which configuration runs for which shape."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mambatile.norm import gradients
from mambatile.norm.problem import NormProblem, Shape
from mambatile.norm.rms_norm import MOST_HELD, Config, launch
from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.launch import Gpu, gpu_of, run


def forward(problem: NormProblem) -> Tensor:
    x, shape = problem.x, problem.shape
    y, device = torch.empty_like(x, memory_format=torch.contiguous_format), x.device
    run([launch(problem, y, shape, built_in(shape, gpu_of(device)))], device)
    return y


def backward(problem: NormProblem, dy: Tensor, wanted: Sequence[int]) -> list[Tensor]:
    """The gradients of the arguments at these positions."""
    x, z = problem.x, problem.z
    return gradients_into(x.new_empty(x.shape), None if z is None else z.new_empty(z.shape), problem, dy, wanted)


def gradients_into(
    dx: Tensor, dz: Tensor | None, problem: NormProblem, dy: Tensor, wanted: Sequence[int]
) -> list[Tensor]:
    """As `backward`. dx and dz are contiguous, or slices of the channels of tensors that are."""
    shape = problem.shape
    config, parts = for_gradients(shape, gpu_of(dx.device))

    def sums() -> Tensor:
        return dx.new_empty(parts, shape.groups, shape.width, dtype=torch.float32)

    found = gradients.Gradients(dx, sums(), None if problem.bias is None else sums(), dz)
    run([gradients.launch(problem, dy.contiguous(), found, shape, config)], dx.device)

    def finished(gradient: Tensor | None, argument: Any) -> Tensor:
        assert gradient is not None
        if gradient is found.x or gradient is found.z:
            return gradient
        return gradient.view(-1, len(argument)).sum(0).to(argument.dtype)

    return [finished(found[position], problem[position]) for position in wanted]


def for_gradients(shape: Shape, gpu: Gpu) -> tuple[Config, int]:
    """Also among how many blocks the rows are divided."""
    if shape.width > gradients.MOST_HELD:  # eight rows keep the sums to a tenth of the traffic
        return Config(128, rows=8, occupancy=4), -(-shape.rows // 8)
    piece = piece_of(shape.width)
    padded = -(-shape.width // piece) * piece
    rows, groups = split(max(1, 512 // piece), shape)
    occupancy, warps = (2, 8) if padded > 2560 else (4, 4)
    slots = occupancy * gpu.multiprocessors // -(-shape.groups // groups)
    return Config(piece, rows, groups, occupancy, warps), max(1, min(slots, -(-shape.rows // rows)))


@lru_cache(maxsize=4096)
def built_in(shape: Shape, gpu: Gpu) -> Config:
    """The winners of a search on an H100, put as rules. Few rows are spread thin, and many share longer blocks."""
    if shape.width > MOST_HELD:
        return Config(4096, warps=8)
    if 2048 < shape.width <= 4096 and shape.rows * shape.groups <= gpu.multiprocessors:
        return Config(4096, warps=8, early=True)  # with an SM to itself, a block pays nothing for padding
    piece = piece_of(shape.width)
    padded = -(-shape.width // piece) * piece
    if piece < padded:  # such a group fills a block, and one configuration won for any number of rows
        together, early = 512 // piece, padded <= 8192
    elif shape.rows * shape.groups * padded <= 4096 * gpu.multiprocessors:
        together, early = 512 // padded, padded < 512
    else:
        together, early = (4096 if padded < 512 else 2048) // padded, False
    return Config(piece, *split(max(1, together), shape), warps=8 if padded >= 4096 else None, early=early)


def piece_of(width: int) -> int:
    """The widest of the tiles that pad a group least, in at most eight pieces."""
    whole = next_power_of_2(width)
    tiles = [whole] + [whole // parts for parts in (2, 4, 8) if whole // parts >= 64]
    return min(tiles, key=lambda tile: -(-width // tile) * tile)


def split(together: int, shape: Shape) -> tuple[int, int]:
    """Rows and groups for a block that takes this many groups in all. Neighbours in memory come first."""
    whole = shape.groups & -shape.groups
    groups = together if shape.groups >= 8 * together else min(together, whole)
    return together // groups, groups
