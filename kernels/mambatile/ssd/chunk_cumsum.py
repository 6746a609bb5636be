"""Kernel 1 of 3: the steps d, their running sums g within each chunk, and the weights, as `steps` defines them.

One block takes one chunk of H heads.
"""

from dataclasses import dataclass

import cuda.tile as ct

from mambatile.runtime.launch import Launch
from mambatile.ssd.packing import number_sequences, state_share, store_marks
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import LOG_DECAY, SHARE, STEP, WEIGHT, place_of, steps_and_sums, weights
from mambatile.ssd.tiles import Bool, Int, cdiv, optional
from mambatile.ssd.workspace import Workspace


@dataclass(frozen=True)
class CumsumConfig:
    heads: int = 8  # per block
    occupancy: int = 4


@ct.kernel
def chunk_cumsum(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, seq_idx: ct.Array, tokens: ct.Array, marks: ct.Array,
    low: float, high: float, chunks: int, L: Int, H: Int, BIAS: Bool, SOFTPLUS: Bool, PACKED: Bool, SHARES: Bool,
) -> None:  # fmt: skip
    head_tiles = ct.cdiv(dt.shape[2], H)
    row, heads = ct.bid(0) // head_tiles, ct.bid(0) % head_tiles
    batch, chunk = row // chunks, row % chunks
    sequence = number_sequences(seq_idx, batch, chunk, L) if PACKED else None
    place = place_of(batch, chunk * L, heads, L, H)
    step, g = steps_and_sums(dt, A, dt_bias, low, high, place, dt.shape[1], sequence, BIAS, SOFTPLUS)

    ct.store(tokens, (batch, heads, LOG_DECAY, chunk), g.reshape((1, H, 1, L)))
    ct.store(tokens, (batch, heads, STEP, chunk), step.reshape((1, H, 1, L)))
    ct.store(tokens, (batch, heads, WEIGHT, chunk), weights(step, g, sequence, L, H).reshape((1, H, 1, L)))
    if SHARES:
        ct.store(tokens, (batch, heads, SHARE, chunk), state_share(g, sequence).reshape((1, H, 1, L)))
    if PACKED and heads == 0:
        store_marks(marks, row, sequence)


def launch(problem: ScanProblem, work: Workspace, config: CumsumConfig) -> Launch:
    shape = problem.shape
    inputs = (problem.dt, problem.A, optional(problem.dt_bias), optional(problem.seq_idx))
    arrays = (*inputs, work.tokens, optional(work.marks))
    options = (
        problem.dt_bias is not None,
        bool(problem.dt_softplus),
        work.marks is not None,
        work.tokens.shape[2] > SHARE,
    )
    arguments = (*arrays, *map(float, problem.dt_limit), work.chunks, work.chunk, config.heads, *options)
    blocks = shape.batch * work.chunks * cdiv(shape.heads, config.heads)
    return Launch(chunk_cumsum, (blocks,), arguments, config.occupancy)
