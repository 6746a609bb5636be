"""The last state of each sequence of cu_seqlens, for both backends.

With t the sequence's last token and S the state that entered t's chunk:

    S[t] = 2^g[t] * S  +  sum over s <= t of 2^(g[t] - g[s]) d[s] outer(x[s], B[s])

A term counts only if its token, or S, belongs to t's sequence. One piece of work is a [P, N] tile of one head's state,
and each block takes many, so that their loads overlap.
"""

import math
from typing import NamedTuple

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.launch import Gpu, Launch
from mambatile.runtime.requests import count_ended, rises
from mambatile.ssd import finite
from mambatile.ssd.packing import counted, state_share
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.scaling import stored_unit, times
from mambatile.ssd.steps import LOG_DECAY, STEP
from mambatile.ssd.tiles import Bool, Int, cdiv, exp2, fit, optional, per_token, rows, state_tile, unbounded

OCCUPANCY = 2
LATENCY = 2


class Chunks(NamedTuple):
    """What a backend leaves behind of the packed row."""

    tokens: Tensor  # [chunk, head, value, token in the chunk]
    marks: Tensor  # [chunk, token in the chunk]
    entering: Tensor  # S, by place and head
    units: Tensor | None  # of S, if that is float16
    by_chunk: bool  # its place is the chunk's number, not that of the first sequence to end in the chunk
    transposed: bool  # it is [dstate, headdim]


@ct.kernel
def sequence_states(
    x: ct.Array, B: ct.Array, cu_seqlens: ct.Array, seq_idx: ct.Array, states: ct.Array, tokens: ct.Array,
    marks: ct.Array, entering: ct.Array, units: ct.Array, of_x: ct.Array, of_B: ct.Array, are_made: ct.Array,
    BY_CHUNK: Bool, TRANSPOSED: Bool, L: Int, P: Int, N: Int,
) -> None:  # fmt: skip
    n_tiles, p_tiles, heads = ct.cdiv(B.shape[3], N), ct.cdiv(x.shape[3], P), x.shape[2]
    per_sequence, token = heads * p_tiles * n_tiles, ct.arange(L, dtype=ct.int32)
    number, x, B = ct.bid(0), finite.either(x, of_x, are_made, True), finite.either(B, of_B, are_made, True)
    begin, end = ct.load(cu_seqlens, (number,), ()), ct.load(cu_seqlens, (number + 1,), ())
    t = ct.minimum(ct.maximum(end - 1, 0), x.shape[1] - 1).astype(ct.int32)
    # The host does not wait to read cu_seqlens, so NaN is the only way to say that it is wrong.
    label = ct.gather(seq_idx, (0, begin))
    agrees = (label == ct.gather(seq_idx, (0, t))) & ((begin == 0) | (label != ct.gather(seq_idx, (0, begin - 1))))
    spoiled = ct.where(rises(cu_seqlens, x.shape[1]) & (agrees | (begin == end)), 0.0, math.nan)
    chunk, last = t // L, ct.full((1,), t % L, ct.int32)
    place = chunk if BY_CHUNK else count_ended(cu_seqlens, chunk * L)
    own = ct.gather(marks, (chunk, last))
    counts = (token <= last) & (ct.gather(marks, (chunk, token)) == own)

    for piece in range(ct.bid(1), per_sequence, ct.num_blocks(1)):
        n, p, head = piece % n_tiles, piece // n_tiles % p_tiles, piece // (n_tiles * p_tiles)
        xs = rows(x, (0, chunk, head, p), L, P, LATENCY)
        bs = rows(B, (0, chunk, head // (heads // B.shape[2]), n), L, N, LATENCY)
        step = per_token(tokens, (chunk, head, STEP, 0), L, LATENCY)
        g = per_token(tokens, (chunk, head, LOG_DECAY, 0), L, LATENCY)
        if TRANSPOSED:
            state = state_tile(entering, (place, head, n, p), N, P, LATENCY).transpose()
        else:
            state = state_tile(entering, (place, head, p, n), P, N, LATENCY)

        g_last = ct.extract(g, (t % L,), (1,))
        weight = ct.where(counts, exp2(g_last - g) * step, 0.0)
        share = state_share(g_last, own)[:, None]
        state = counted(state * times(share, stored_unit(units, entering, place, head, LATENCY)), share, True)
        state = ct.mma(unbounded(xs.transpose() * weight[None, :], x), unbounded(bs, x), state)
        state = ct.where(begin < end, state, 0.0) + spoiled
        ct.store(states, (number, head, p, n), state.astype(states.dtype).reshape((1, 1, P, N)))


def launches(
    problem: ScanProblem, chunks: Chunks, copies: finite.Copies | None, states: Tensor, gpu: Gpu
) -> list[Launch]:
    if not len(states):
        return []
    shape, L = problem.shape, chunks.tokens.shape[3]
    P, N = fit(64, shape.headdim), fit(128 if problem.x.itemsize * L <= 128 else 64, shape.dstate)
    pieces = shape.heads * cdiv(shape.headdim, P) * cdiv(shape.dstate, N)
    grid = (len(states), max(1, min(pieces, OCCUPANCY * gpu.multiprocessors // len(states))))
    arguments = (
        problem.x,
        problem.B,
        problem.cu_seqlens,
        problem.seq_idx,
        states,
        *chunks[:3],
        optional(chunks.units),
        *finite.arguments(copies),
        *chunks[4:],
        L,
        P,
        N,
    )
    return [Launch(sequence_states, grid, arguments, OCCUPANCY)]
