"""Kernel 3 of 3: the output, as tensor-core products. With S the state at the chunk's start:

    y[t] = (2^g[t] * S C[t]  +  sum over s <= t of 2^(g[t] - g[s]) (C[t] . B[s]) d[s] x[s]  +  D x[t]) * silu(z[t])

One piece of work is one chunk and P channels of one head. With SWAP every product is computed transposed,
so that the tokens t run along the columns.
"""

import math
from dataclasses import dataclass

import cuda.tile as ct

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd.problem import Problem
from mambatile.ssd.tiles import LOG2E, ZERO, Bool, Int, exp2, fit, hint, operand, oriented, per_token, rows
from mambatile.ssd.workspace import Workspace


@dataclass(frozen=True)
class OutConfig:
    headdim_tile: int = 64
    dstate_tile: int = 64
    swap: bool = False
    latency: int = 0  # hint on the loads; 0 gives none
    persistent: bool = False  # as many blocks as fit on the GPU at once, each taking many pieces
    occupancy: int = 1
    warps: int = 4


def by_token(vector: ct.Tile, SWAP: bool) -> ct.Tile:
    """Lay a vector along the axis of the output tokens t."""
    return vector[None, :] if SWAP else vector[:, None]


def across(vector: ct.Tile, SWAP: bool) -> ct.Tile:
    """Lay a vector along the other axis: the source tokens s, or the channels."""
    return vector[:, None] if SWAP else vector[None, :]


def add_dots(total: ct.Tile, tokens: ct.Tile, others: ct.Tile, SWAP: bool) -> ct.Tile:
    """total[t, i] + tokens[t] . others[i]"""
    return ct.mma(others, tokens.transpose(), total) if SWAP else ct.mma(tokens, others.transpose(), total)


def causal_decay(g: ct.Tile, L: int, SWAP: bool) -> ct.Tile:
    """[t, s] = the share of token s that is left at token t; zero for s > t."""
    token = ct.arange(L, dtype=ct.int32)
    # Mask the exponent, not the result: above the diagonal it is positive and overflows.
    gap = by_token(g, SWAP) - across(g, SWAP)
    return exp2(ct.where(by_token(token, SWAP) >= across(token, SWAP), gap, -math.inf))


def exact(tile: ct.Tile) -> ct.Tile:
    """An input as a tensor-core operand. The 16-bit ones need no rounding."""
    return tile.astype(ct.tfloat32) if tile.dtype == ct.float32 else tile


def skip_weights(D: ct.Array, head: int, p: int, P: int) -> ct.Tile:
    """[P], or [1] where a head has one for all its channels."""
    weights = (
        ct.load(D, (head, p), (1, P), padding_mode=ZERO).reshape((P,)) if D.ndim == 2 else ct.load(D, (head,), (1,))
    )
    return weights.astype(ct.float32)


@ct.kernel
def compute_out(
    x: ct.Array, B: ct.Array, C: ct.Array, D: ct.Array, z: ct.Array, steps: ct.Array, log_decay: ct.Array,
    states: ct.Array, y: ct.Array, pieces: int, chunks: int, per_group: int,
    L: Int, P: Int, N: Int, N_TILES: Int, SKIP: Bool, GATE: Bool, SWAP: Bool, PERSISTENT: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    p_tiles, heads = ct.cdiv(x.shape[3], P), x.shape[2]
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
            state = ct.load(states, (row, head, p, n), (1, 1, P, N), padding_mode=ZERO, latency=hint(LATENCY))
            scores = add_dots(scores, exact(cs), exact(bs), SWAP)
            out = add_dots(out, operand(cs, x), operand(state.reshape((P, N)), x), SWAP)

        g = per_token(log_decay, (batch, head, chunk), L, LATENCY)
        step = per_token(steps, (batch, head, chunk), L, LATENCY)
        xs = oriented(rows(x, (batch, chunk, head, p), L, P, LATENCY), SWAP)
        mixing = operand(scores * causal_decay(g, L, SWAP) * across(step, SWAP), x)
        out = out * by_token(exp2(g), SWAP)
        out = ct.mma(operand(xs, x), mixing, out) if SWAP else ct.mma(mixing, operand(xs, x), out)
        if SKIP:
            out = out + xs * across(skip_weights(D, head, p, P), SWAP)
        out = oriented(out, SWAP)
        if GATE:
            gate = rows(z, (batch, chunk, head, p), L, P, LATENCY).astype(ct.float32)
            out = out * gate / (1.0 + exp2(gate * -LOG2E))
        ct.store(y, (batch, chunk, head, p), out.astype(y.dtype).reshape((1, L, 1, P)))


def launch(problem: Problem, work: Workspace, config: OutConfig, gpu: Gpu) -> Launch:
    shape = problem.shape
    P, N = fit(config.headdim_tile, shape.headdim), fit(config.dstate_tile, shape.dstate)
    pieces = shape.batch * work.chunks * shape.heads * ct.cdiv(shape.headdim, P)
    blocks = min(pieces, config.occupancy * gpu.multiprocessors) if config.persistent else pieces

    D, z = (problem.A if tensor is None else tensor for tensor in (problem.D, problem.z))
    arrays = (problem.x, problem.B, problem.C, D, z, work.step, work.log_decay, work.states, work.out)
    tiles = (work.chunk, P, N, ct.cdiv(shape.dstate, N))
    options = (problem.D is not None, problem.z is not None, config.swap, config.persistent, config.latency)
    arguments = (*arrays, pieces, work.chunks, shape.heads // shape.groups, *tiles, *options)
    return Launch(compute_out, (blocks,), arguments, config.occupancy, config.warps)
