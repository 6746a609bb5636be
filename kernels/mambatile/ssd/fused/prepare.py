"""The values for each token, as `steps` defines them. One block takes one chunk of H heads."""

import cuda.tile as ct

from mambatile.runtime.launch import Launch
from mambatile.ssd.fused.workspace import L, Workspace
from mambatile.ssd.packing import number_sequences
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import LOG_DECAY, MARK, STEP, WEIGHT, place_of, steps_and_sums, weights
from mambatile.ssd.tiles import Bool, cdiv, exp2, optional

H = 8
OCCUPANCY = 8


def store_tokens(tokens: ct.Array, row: int, heads: int, step: ct.Tile, g: ct.Tile, sequence: ct.Tile | None) -> None:
    marks = exp2(g) if sequence is None else ct.broadcast_to(sequence.astype(ct.float32), (H, L))
    lines = ((LOG_DECAY, g), (STEP, step), (WEIGHT, weights(step, g, sequence, L, H)), (MARK, marks))
    for line, tile in ct.static_iter(lines):
        ct.store(tokens, (row, heads, line, 0), tile.reshape((1, H, 1, L)), allow_tma=False)


@ct.kernel
def prepare(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, seq_idx: ct.Array, tokens: ct.Array,
    low: float, high: float, BIAS: Bool, SOFTPLUS: Bool, PACKED: Bool,
) -> None:  # fmt: skip
    chunks, head_tiles = ct.cdiv(dt.shape[1], L), ct.cdiv(dt.shape[2], H)
    row, heads = ct.bid(0) // head_tiles, ct.bid(0) % head_tiles
    batch, chunk = row // chunks, row % chunks
    sequence = number_sequences(seq_idx, batch, chunk, L) if PACKED else None
    place = place_of(batch, chunk * L, heads, L, H)
    step, g = steps_and_sums(dt, A, dt_bias, low, high, place, dt.shape[1], sequence, BIAS, SOFTPLUS)
    store_tokens(tokens, row, heads, step, g, sequence)


def launch(problem: ScanProblem, work: Workspace) -> Launch:
    shape, (low, high) = problem.shape, problem.dt_limit
    inputs = (problem.dt, problem.A, optional(problem.dt_bias), optional(problem.seq_idx))
    options = (problem.dt_bias is not None, bool(problem.dt_softplus), problem.seq_idx is not None)
    arguments = (*inputs, work.tokens, float(low), float(high), *options)
    return Launch(prepare, (shape.batch * work.chunks * cdiv(shape.heads, H),), arguments, OCCUPANCY)
