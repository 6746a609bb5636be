"""Kernel 3 of 3: the output, as tensor-core products. With S the state at the chunk's start:

    y[t] = (2^g[t] * S C[t]  +  sum over s <= t of 2^(g[t] - g[s]) (C[t] . B[s]) d[s] x[s]  +  D x[t]) * silu(z[t])

One piece of work is one chunk and P channels of HEADS heads of one group, which share the scores C . B.
With SWAP every product is computed transposed, so that tokens t run along the columns.
"""

import math
from dataclasses import dataclass

import cuda.tile as ct

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd.problem import Problem
from mambatile.ssd.tiles import LOG2E, ZERO, Bool, Int, exp2, fit, hint, operand, per_token, rows
from mambatile.ssd.workspace import Workspace


@dataclass(frozen=True)
class OutConfig:
    headdim_tile: int = 64
    dstate_tile: int = 64
    heads: int = 1  # at most this many heads share one product C . B
    swap: bool = False
    latency: int = 0  # hint on the loads and the store; 0 gives none
    persistent: bool = False  # as many blocks as fit on the GPU at once, each taking many pieces
    occupancy: int = 1
    warps: int = 4
    variant: int = 0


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


@ct.kernel
def compute_out(
    x: ct.Array, B: ct.Array, C: ct.Array, D: ct.Array, z: ct.Array, steps: ct.Array, log_decay: ct.Array,
    states: ct.Array, y: ct.Array, pieces: int, chunks: int, per_group: int,
    L: Int, P: Int, N: Int, N_TILES: Int, HEADS: Int, SKIP: Bool, GATE: Bool, SWAP: Bool, LATENCY: Int, VARIANT: Int,
) -> None:  # fmt: skip
    if VARIANT & 1:
        one_piece(ct.bid(0), x, B, C, D, z, steps, log_decay, states, y, chunks, per_group, L, P, N, N_TILES, HEADS, SKIP, GATE, SWAP, LATENCY, VARIANT)
    else:
        for piece in range(ct.bid(0), pieces, ct.num_blocks(0)):
            one_piece(piece, x, B, C, D, z, steps, log_decay, states, y, chunks, per_group, L, P, N, N_TILES, HEADS, SKIP, GATE, SWAP, LATENCY, VARIANT)


def one_piece(piece, x, B, C, D, z, steps, log_decay, states, y, chunks, per_group, L, P, N, N_TILES, HEADS, SKIP, GATE, SWAP, LATENCY, VARIANT):
        p_tiles, teams = ct.cdiv(x.shape[3], P), x.shape[2] // HEADS
        p, first, row = piece % p_tiles, piece // p_tiles % teams * HEADS, piece // (p_tiles * teams)
        batch, chunk, group = row // chunks, row % chunks, first // per_group

        scores = ct.zeros((L, L), ct.float32)
        out = ct.zeros((P, L) if SWAP else (L, P), ct.float32)
        for n in range(N_TILES):
            cs = rows(C, (batch, chunk, group, n), L, N, LATENCY)
            scores = add_dots(scores, exact(cs), exact(rows(B, (batch, chunk, group, n), L, N, LATENCY)), SWAP)
            if HEADS == 1:
                state = ct.load(states, (row, first, p, n), (1, 1, P, N), padding_mode=ZERO, latency=hint(LATENCY))
                out = add_dots(out, operand(cs, x), operand(state.reshape((P, N)), x), SWAP)
        if VARIANT & 2:
            scores = scores.astype(ct.bfloat16)
        if N_TILES == 1 and HEADS > 1:
            c0 = rows(C, (batch, chunk, group, 0), L, N, LATENCY)

        for offset in range(HEADS):
            head = first + offset
            if HEADS > 1:
                out = ct.zeros((P, L) if SWAP else (L, P), ct.float32)
                for n in range(N_TILES):
                    cs = c0 if N_TILES == 1 else rows(C, (batch, chunk, group, n), L, N, LATENCY)
                    state = ct.load(states, (row, head, p, n), (1, 1, P, N), padding_mode=ZERO, latency=hint(LATENCY))
                    out = add_dots(out, operand(cs, x), operand(state.reshape((P, N)), x), SWAP)

            g, step = per_token(log_decay, batch, head, chunk, L), per_token(steps, batch, head, chunk, L)
            xs = rows(x, (batch, chunk, head, p), L, P, LATENCY)
            mixing = operand(scores * causal_decay(g, L, SWAP) * across(step, SWAP), x)
            out = out * by_token(exp2(g), SWAP)
            if SWAP:
                res = ct.mma(operand(xs.transpose(), x), mixing, out)
            else:
                res = ct.mma(mixing, operand(xs, x), out)
            if SKIP:
                skip = ct.load(D, (head, p), (1, P), padding_mode=ZERO).reshape((P,)) if D.ndim == 2 else ct.load(D, (head,), (1,))
                res = res + (xs.transpose() if SWAP else xs) * across(skip.astype(ct.float32), SWAP)
            res = res.transpose() if SWAP else res
            if GATE:
                gate = rows(z, (batch, chunk, head, p), L, P, LATENCY).astype(ct.float32)
                res = res * gate / (1.0 + exp2(gate * -LOG2E))
            ct.store(y, (batch, chunk, head, p), res.astype(y.dtype).reshape((1, L, 1, P)))


def launch(problem: Problem, work: Workspace, config: OutConfig, gpu: Gpu) -> Launch:
    shape = problem.shape
    per_group = shape.heads // shape.groups
    P, N = fit(config.headdim_tile, shape.headdim), fit(config.dstate_tile, shape.dstate)
    heads = math.gcd(config.heads, per_group)
    pieces = shape.batch * work.chunks * shape.heads // heads * ct.cdiv(shape.headdim, P)
    blocks = min(pieces, config.occupancy * gpu.multiprocessors) if config.persistent else pieces

    D, z = (problem.A if tensor is None else tensor for tensor in (problem.D, problem.z))
    arrays = (problem.x, problem.B, problem.C, D, z, work.step, work.log_decay, work.states, work.out)
    tiles = (work.chunk, P, N, ct.cdiv(shape.dstate, N), heads)
    options = (problem.D is not None, problem.z is not None, config.swap, config.latency, config.variant)
    arguments = (*arrays, pieces, work.chunks, per_group, *tiles, *options)
    return Launch(compute_out, (blocks,), arguments, config.occupancy, config.warps)
