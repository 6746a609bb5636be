"""Each segment's state from zero (`gain`) and its whole decay (`carry`), with which the later ones can start at once:

    S'   = carry * S + gain
    gain = sum over the segment's tokens s of (what is left of s at the segment's end) * d[s] * outer(x[s], B[s])

One block takes a [P, N] tile of one head backward through one segment. It then knows how much is left of a chunk when
it gets there, so the matmuls only add up, and the walk finds the segment's start in the L2 cache. In a packed row it
goes forward, and drops what it has at each restart.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.launch import Launch
from mambatile.ssd import finite
from mambatile.ssd.fused.segments import first_chunk
from mambatile.ssd.fused.workspace import L, Workspace, carry_of, line, load_tokens
from mambatile.ssd.packing import counted
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.scaling import bounds_of, over
from mambatile.ssd.steps import WEIGHT
from mambatile.ssd.tiles import Bool, Int, cdiv, fit, operand, optional, rows, state_at, state_tile

COPIES = 32  # of each carry: a short row arrives by TMA with its gain, a single number by a slower road


@dataclass(frozen=True)
class GainConfig:
    dstate_tile: int = 128
    latency: int = 4  # hint on the loads; 0 gives none
    occupancy: int = 2


class Gains(NamedTuple):
    gains: Tensor  # [segment * batch, head, headdim, dstate]
    carries: Tensor  # [segment * batch, head, COPIES]


def gain_and_carry(
    x: ct.Array, B: ct.Array, tokens: ct.Array, bounds: ct.Array, index: tuple[int, int, int, int], first_row: int,
    begin: int, end: int, P: int, N: int, PACKED: bool, LATENCY: int,
) -> tuple[ct.Tile, ct.Tile]:  # fmt: skip
    """Of the chunks from begin up to end, for the tile (batch, head, p, n). Chunk 0 has row `first_row`."""
    batch, head, p, n = index
    group = head // (x.shape[2] // B.shape[2])
    gain, left = ct.zeros((P, N), ct.float32), ct.full((1, 1), 1.0, ct.float32)
    for turn in range(end - begin):
        chunk = begin + turn if PACKED else end - 1 - turn
        xs, bs = rows(x, (batch, chunk, head, p), L, P, LATENCY), rows(B, (batch, chunk, group, n), L, N, LATENCY)
        values = load_tokens(tokens, first_row + chunk, head, LATENCY)
        weight, carry = line(values, WEIGHT)[None, :], carry_of(values, PACKED)
        unit = bounds_of(bounds, x, first_row + chunk, head, LATENCY)[0]
        if PACKED:
            gain = counted(gain * carry, carry, True)
        if unit is None:
            gain = ct.mma(operand(xs.transpose() * (weight if PACKED else weight * left), x), operand(bs, x), gain)
        else:
            weighted = operand(xs.transpose() * over(weight, unit), x)
            gain = gain + ct.mma(weighted, bs, ct.zeros((P, N), ct.float32)) * (unit if PACKED else unit * left)
        left = counted(left * carry, carry, PACKED)
    return gain, left


def chained(
    state: ct.Tile, gains: ct.Array, carries: ct.Array, index: tuple[int, int, int, int], batches: int, segments: int,
    PACKED: bool, BULK: bool,
) -> ct.Tile:  # fmt: skip
    """The state after the first so many segments."""
    (batch, head, p, n), (P, N) = index, state.shape
    for segment in range(segments):
        place = segment * batches + batch
        if BULK:
            copies = ct.load(carries, (place, head, 0), (1, 1, COPIES), latency=2).reshape((1, COPIES))
            carry, gain = ct.extract(copies, (0, 0), (1, 1)), state_tile(gains, (place, head, p, n), P, N, 2)
        else:
            carry, gain = ct.load(carries, (place, head, 0), ()), state_at(gains, (place, head, p, n), P, N)
        state = counted(state * carry, carry, PACKED) + gain
    return state


@ct.kernel
def segment_gains(
    x: ct.Array, B: ct.Array, tokens: ct.Array, bounds: ct.Array, gains: ct.Array, carries: ct.Array,
    of_x: ct.Array, of_B: ct.Array, are_made: ct.Array, segments: int, skew: int,
    P: Int, N: Int, PACKED: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    n_tiles, p_tiles, heads = ct.cdiv(B.shape[3], N), ct.cdiv(x.shape[3], P), x.shape[2]
    n, p, row = ct.bid(0) % n_tiles, ct.bid(0) // n_tiles % p_tiles, ct.bid(0) // (n_tiles * p_tiles)
    place, head = row // heads, row % heads
    segment, batch, chunks = place // x.shape[0], place % x.shape[0], ct.cdiv(x.shape[1], L)
    begin, end = first_chunk(segment, chunks, segments, skew), first_chunk(segment + 1, chunks, segments, skew)

    x, B, own = finite.either(x, of_x, are_made, PACKED), finite.either(B, of_B, are_made, PACKED), (batch, head, p, n)
    gain, carry = gain_and_carry(x, B, tokens, bounds, own, batch * chunks, begin, end, P, N, PACKED, LATENCY)
    ct.store(gains, (place, head, p, n), gain.reshape((1, 1, P, N)))
    if n == 0 and p == 0:
        ct.store(carries, (place, head, 0), ct.broadcast_to(carry[None], (1, 1, COPIES)), allow_tma=False)


def allocate(problem: ScanProblem, segments: int) -> Gains:
    shape = problem.shape
    places = (segments - 1) * shape.batch | 1  # never a size that 16 divides, for which cuTile would compile anew
    gains = problem.x.new_empty((places, shape.heads, shape.headdim, shape.dstate), dtype=torch.float32)
    return Gains(gains, gains.new_empty((places, shape.heads, COPIES)))


def launch(
    problem: ScanProblem,
    work: Workspace,
    copies: finite.Copies | None,
    gains: Gains,
    segments: int,
    skew: int,
    config: GainConfig,
) -> Launch:
    """Nothing follows the last segment, so it needs no gain."""
    shape = problem.shape
    P, N = fit(64, shape.headdim), fit(config.dstate_tile, shape.dstate)
    blocks = (segments - 1) * shape.batch * shape.heads * cdiv(shape.headdim, P) * cdiv(shape.dstate, N)
    arrays = (problem.x, problem.B, work.tokens, optional(work.bounds), *gains, *finite.arguments(copies))
    arguments = (*arrays, segments, skew, P, N, problem.seq_idx is not None, config.latency)
    return Launch(segment_gains, (blocks,), arguments, config.occupancy)
