"""Kernel 3 of 3: the output, as tensor-core matmuls. With S the state at the chunk's start:

    y[t] = (2^g[t] * S C[t]  +  sum over s <= t of 2^(g[t] - g[s]) (C[t] . B[s]) d[s] x[s]  +  D x[t]) * silu(z[t])

One piece of work is one chunk and P channels of one head. With SWAP every matmul is computed transposed,
so that the tokens t run along the columns.

In REVERSE the same matmuls give x's gradient, with dy for x, B and C exchanged, and G, the gradient of the state at
the chunk's end, for S:

    dx[s] = weight[s] * G B[s]  +  sum over t >= s of 2^(g[t] - g[s]) (C[t] . B[s]) d[s] dy[t]  +  D dy[s]
"""

from dataclasses import dataclass

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd import finite, tiles
from mambatile.ssd.packing import counted, load_marks, state_share
from mambatile.ssd.problem import Shape
from mambatile.ssd.scaling import SHARES, STEPS, UNITS, bounds_of, over, sequence_line, stored_unit, times
from mambatile.ssd.steps import LOG_DECAY, STEP, WEIGHT
from mambatile.ssd.tiles import (
    Bool,
    Int,
    across,
    add_dots,
    by_token,
    cdiv,
    exact,
    fit,
    operand,
    oriented,
    per_token,
    rows,
)
from mambatile.ssd.workspace import Operands, States, Workspace


@dataclass(frozen=True)
class OutConfig:
    headdim_tile: int = 64
    dstate_tile: int = 64
    swap: bool = False
    latency: int = 0  # hint on the loads; 0 gives none
    persistent: bool = False  # as many blocks as fit on the GPU at once, each taking many pieces
    occupancy: int = 1
    warps: int = 4


@ct.kernel
def compute_out(
    x: ct.Array, B: ct.Array, C: ct.Array, D: ct.Array, z: ct.Array, tokens: ct.Array,
    marks: ct.Array, states: ct.Array, bounds: ct.Array, units: ct.Array, y: ct.Array,
    of_x: ct.Array, are_made: ct.Array,
    pieces: int, chunks: int, per_group: int, L: Int, P: Int, N: Int,
    N_TILES: Int, SKIP: Bool, GATE: Bool, PACKED: Bool, REVERSE: Bool, SWAP: Bool, PERSISTENT: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    p_tiles, heads, x = ct.cdiv(x.shape[3], P), x.shape[2], finite.either(x, of_x, are_made, PACKED)
    own_units = PACKED and x.dtype == ct.float16  # each sequence has them
    for turn in range(ct.cdiv(pieces - ct.bid(0), ct.num_blocks(0)) if PERSISTENT else 1):
        # Neighbouring pieces are heads of one chunk, so B and C come from the L2 cache.
        piece = ct.bid(0) + turn * ct.num_blocks(0)
        p, head, row = piece % p_tiles, piece // p_tiles % heads, piece // (p_tiles * heads)
        batch, chunk, group = row // chunks, row % chunks, head // per_group

        scores = ct.zeros((L, L), ct.float32)
        out = ct.zeros((P, L) if SWAP else (L, P), ct.float32)
        for n in range(N_TILES):
            bs = rows(B, (batch, chunk, group, n), L, N, LATENCY)
            cs = rows(C, (batch, chunk, group, n), L, N, LATENCY)
            state = tiles.state_tile(states, (row, head, p, n), P, N, LATENCY)
            scores = add_dots(scores, exact(cs), exact(bs), SWAP)
            out = add_dots(out, operand(cs, x), operand(state, x), SWAP)

        g = per_token(tokens, (batch, head, LOG_DECAY, chunk), L, LATENCY)
        step = per_token(tokens, (batch, head, STEP, chunk), L, LATENCY)
        xs = oriented(rows(x, (batch, chunk, head, p), L, P, LATENCY), SWAP)
        sequence = load_marks(marks, row, L, LATENCY) if PACKED else None
        mask = tiles.reaches(sequence, L, SWAP != REVERSE)
        decayed = tiles.decayed(scores, g, mask, PACKED, SWAP != REVERSE)
        of_mix, of_state = bounds_of(bounds, x, row, head, LATENCY)[1], stored_unit(units, states, row, head, LATENCY)
        steps = across(sequence_line(bounds, row, head, STEPS, L, LATENCY) if own_units else step, SWAP != REVERSE)
        mixing = operand(tiles.kept(decayed * (steps if own_units else over(steps, of_mix)), mask, PACKED), x)
        if own_units:
            share = sequence_line(bounds, row, head, SHARES, L, LATENCY)
            of_mix = by_token(sequence_line(bounds, row, head, UNITS, L, LATENCY), SWAP)
        else:
            share = per_token(tokens, (batch, head, WEIGHT, chunk), L, LATENCY) if REVERSE else state_share(g, sequence)
            of_state = over(of_state, of_mix)
        out = counted(out * times(by_token(share, SWAP), of_state), by_token(share, SWAP), PACKED)
        out = times(ct.mma(operand(xs, x), mixing, out) if SWAP else ct.mma(mixing, operand(xs, x), out), of_mix)
        if SKIP:
            out = out + xs * across(tiles.skip_weights(D, head, p, P), SWAP)
        out = oriented(out, SWAP)
        if GATE:
            out = tiles.gated(out, rows(z, (batch, chunk, head, p), L, P, LATENCY))
        ct.store(y, (batch, chunk, head, p), out.astype(y.dtype).reshape((1, L, 1, P)))


def launch(
    shape: Shape, operands: Operands, work: Workspace, states: States, out: Tensor, config: OutConfig, gpu: Gpu
) -> Launch:
    P, N = fit(config.headdim_tile, shape.headdim), fit(config.dstate_tile, shape.dstate)
    pieces = shape.batch * work.chunks * shape.heads * cdiv(shape.headdim, P)
    blocks = min(pieces, config.occupancy * gpu.multiprocessors) if config.persistent else pieces

    D, z, marks = map(tiles.optional, (operands.D, operands.z, work.marks))
    arrays = (operands.x, operands.B, operands.C, D, z, work.tokens, marks, *map(tiles.optional, states), out)
    sizes = (pieces, work.chunks, shape.heads // shape.groups, work.chunk, P, N, cdiv(shape.dstate, N))
    options = (operands.D is not None, operands.z is not None, work.marks is not None, operands.reverse)
    arguments = (
        *arrays,
        *finite.arguments(operands.copies)[::2],
        *sizes,
        *options,
        config.swap,
        config.persistent,
        config.latency,
    )
    return Launch(compute_out, (blocks,), arguments, config.occupancy, config.warps)
