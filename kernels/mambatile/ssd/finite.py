"""Keeping one sequence's NaNs and infinities from the others in its chunk.

A matmul that sums over the tokens gives another sequence's a weight of zero, and 0 * NaN is NaN. Selecting them away
inside the kernels' loops makes tileiras 13.4 spill, serialise its wgmma, or crash. So two kernels come before those:

    find_lost       reads x and B in the chunks in which a sequence starts. A token that is not finite gets a g and a
                    weight of NaN, which spoil its own sequence and no other.
    finite_copies   only if there was one, copies x and B with zeros in their place.

The kernels after them read the copies if there are any. The code is the same either way, and so are the other
sequences' bits. In reverse all this holds for dy and C.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.launch import Gpu, Launch
from mambatile.runtime.streaming import columns, read, write
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import LOG_DECAY, MARK, Weighing
from mambatile.ssd.tiles import Bool, Int, cdiv, optional

ROUNDED_UP = 1 + 2.0**-10  # a float32 that overflows by this may round to an infinite tf32
BLOCK_HEADS = 16  # of `find_lost`
ELEMENTS = 4096  # of a tile
VECTOR = 8
OCCUPANCY = 4


class Copies(NamedTuple):
    x: Tensor
    B: Tensor
    are_made: Tensor  # [1]


def arguments(copies: Copies | None) -> tuple[Tensor | int, ...]:
    return copies or (0, 0, 0)


def either(operand: ct.Array, copy: ct.Array, are_made: ct.Array, PACKED: bool) -> ct.Array:
    return (copy if ct.gather(are_made, 0) != 0 else operand) if PACKED else operand


def has_restart(tokens: ct.Array, marks: ct.Array, row: int, L: int, BY_ROW: bool) -> bool:
    """One at the chunk's first token counts too: in reverse, the chunk's sum goes on to the sequence before it."""
    last = ct.gather(tokens, (row, 0, MARK, L - 1)) if BY_ROW else ct.gather(marks, (row, L - 1))
    return last != 0  # type: ignore[no-any-return]


def lost_in(array: ct.Array, batch: int, token: ct.Tile, head: int, L: int, HEADS: int, TILES: int) -> ct.Tile:
    """A tile of L rows, which has a NaN in those of the tokens that are not finite in these heads.

    It keeps the array's dtype, so that the loads of HEADS * TILES tiles fit the registers together.
    """
    W = ELEMENTS // L
    lost = ct.zeros((L, W), array.dtype)
    for first in range(0, array.shape[3], TILES * W):
        for part in ct.static_iter(range(HEADS * TILES)):
            column = first + part % TILES * W + columns((L, W), VECTOR)
            values = ct.gather(array, (batch, token, head + part // TILES, column))
            lost = lost + (values * ROUNDED_UP if array.dtype == ct.float32 else values) * 0.0
    return lost


@ct.kernel
def find_lost(
    x: ct.Array, B: ct.Array, tokens: ct.Array, marks: ct.Array, found: ct.Array, L: Int, WEIGHTS: Int, BY_ROW: Bool
) -> None:
    heads, chunks, parts = x.shape[2], ct.cdiv(x.shape[1], L), ct.cdiv(x.shape[2], BLOCK_HEADS)
    row, first, has_lost = ct.bid(0) // parts, ct.bid(0) % parts * BLOCK_HEADS, False
    batch, per_group, within = row // chunks, heads // B.shape[2], ct.arange(L, dtype=ct.int32)[:, None]
    token, end, AT_ONCE = row % chunks * L + within, min(first + BLOCK_HEADS, heads), 2 if x.dtype == ct.float32 else 4
    if has_restart(tokens, marks, row, L, BY_ROW):
        in_x, in_B = ct.zeros((L, ELEMENTS // L), x.dtype), ct.zeros((L, ELEMENTS // L), B.dtype)
        for head in range(first, end, AT_ONCE):
            in_x = in_x + lost_in(x, batch, token, head, L, AT_ONCE, 1)
        for group in range(first // per_group, ct.cdiv(end, per_group)):
            in_B = in_B + lost_in(B, batch, token, group, L, 1, 2)
        has_lost = ct.sum(in_x.astype(ct.float32) + in_B.astype(ct.float32)) != 0.0
    ct.scatter(found, ct.bid(0), ct.where(has_lost, 1, 0))
    for head in range(first, ct.where(has_lost, end, first)):
        lost = lost_in(x, batch, token, head, L, 1, 1).astype(ct.float32)
        lost = lost + lost_in(B, batch, token, head // per_group, L, 1, 1).astype(ct.float32)
        is_lost, (own, place) = ct.sum(lost, 1, keepdims=True) != 0.0, (row, within) if BY_ROW else (batch, token)
        is_weighed = ct.gather(tokens, (own, head, WEIGHTS, place)) != 0.0
        ct.scatter(tokens, (own, head, WEIGHTS, place), math.nan, mask=is_lost & is_weighed)
        ct.scatter(tokens, (own, head, LOG_DECAY, place), math.nan, mask=is_lost)


def copy_chunk(array: ct.Array, copy: ct.Array, batch: int, token: ct.Tile, is_cleared: bool, L: int) -> None:
    for head in range(array.shape[2]):
        for first in range(0, array.shape[3], ELEMENTS // L):
            at = (batch, token, head, first + columns((L, ELEMENTS // L), VECTOR))
            values = read(array, at, True)
            write(copy, at, ct.where(is_cleared & (values * ROUNDED_UP * 0.0 != 0.0), 0.0, values), True)


@ct.kernel
def finite_copies(
    x: ct.Array, B: ct.Array, tokens: ct.Array, marks: ct.Array, found: ct.Array, of_x: ct.Array, of_B: ct.Array,
    are_made: ct.Array, count: int, L: Int, BY_ROW: Bool,
) -> None:  # fmt: skip
    seen, chunks = ct.zeros((ELEMENTS,), ct.int32), ct.cdiv(x.shape[1], L)
    for first in range(0, count, ELEMENTS):
        index = first + ct.arange(ELEMENTS, dtype=ct.int32)
        seen = seen + ct.gather(found, index, mask=index < count)
    total = ct.sum(seen)
    if ct.bid(0) == 0:
        ct.scatter(are_made, 0, total)
    if total > 0:
        for row in range(ct.bid(0), x.shape[0] * chunks, ct.num_blocks(0)):
            token = row % chunks * L + ct.arange(L, dtype=ct.int32)[:, None]
            copy_chunk(x, of_x, row // chunks, token, has_restart(tokens, marks, row, L, BY_ROW), L)
            copy_chunk(B, of_B, row // chunks, token, has_restart(tokens, marks, row, L, BY_ROW), L)


def new_copy(like: Tensor) -> Tensor:
    """Return an empty tensor that `is_exchangeable`."""
    (_, length, heads, _), row = like.shape, max(2, like.shape[3])
    return like.new_empty_strided(like.shape, (length * heads * row, heads * row, row, 1))


def is_exchangeable(tensor: Tensor) -> bool:
    """cuTile lets a kernel choose between two arrays only if the same strides are 1 in both: here the last alone."""
    *others, last = tensor.stride()
    return last == 1 and 1 not in others


def exchangeable(tensor: Tensor) -> Tensor:
    return tensor if is_exchangeable(tensor) else new_copy(tensor).copy_(tensor)


def with_exchangeable_operands(problem: ScanProblem) -> ScanProblem:
    if problem.seq_idx is None or all(map(is_exchangeable, (problem.x, problem.B, problem.C))):
        return problem
    return replace(problem, x=exchangeable(problem.x), B=exchangeable(problem.B), C=exchangeable(problem.C))


def launches(
    x: Tensor, B: Tensor, how: Weighing, gpu: Gpu, spare: Tensor | None = None
) -> tuple[list[Launch], Copies | None]:
    """`spare` is memory for the copy of x."""
    if not how.packed:
        return [], None
    rows = len(x) * cdiv(x.shape[1], how.chunk)
    blocks = rows * cdiv(x.shape[2], BLOCK_HEADS)
    copies = Copies(new_copy(x) if spare is None else spare, new_copy(B), x.new_empty(1, dtype=torch.int32))
    arrays = (x, B, how.tokens, optional(how.marks), x.new_empty(blocks | 1, dtype=torch.int32))
    copying = (*arrays, *copies, blocks, how.chunk, how.by_row)
    return [
        Launch(find_lost, (blocks,), (*arrays, how.chunk, how.weights, how.by_row), OCCUPANCY),
        Launch(finite_copies, (min(rows, gpu.multiprocessors),), copying, OCCUPANCY),
    ], copies
