"""What reaches the gradients through the pairs of tokens s <= t within a chunk. With

    decayed[t, s] = 2^(g[t] - g[s]) (dy[t] . x[s])
    pair[t, s]    = decayed[t, s] (C[t] . B[s])

the gradient of the scores C[t] . B[s] is the sum over the heads of decayed[t, s] d[s]. The steps need only sums of the
pairs. A token's pair with itself is kept apart: it does not decay, and would drown the pairs that do.

One block takes a [T, T] tile of one chunk's pairs through a run of heads, so it computes the scores once.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.launch import Launch
from mambatile.ssd.backward.runs import heads_of
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.steps import LOG_DECAY, STEP
from mambatile.ssd.tiles import (
    Bool,
    Int,
    add_dots,
    cdiv,
    exact,
    exp2,
    fit,
    operand,
    operand_dtype,
    optional,
    per_token,
    rows,
)
from mambatile.ssd.workspace import Workspace

INTO = 0  # [t]: the sum over s < t of pair[t, s] d[s]
OUT_OF = 1  # [s]: the sum over t > s of pair[t, s]
OWN = 2  # [t]: pair[t, t]
SKIPPED = 3  # [t]: dy[t] . x[t]


@dataclass(frozen=True)
class PairConfig:
    token_tile: int = 64
    headdim_tile: int = 64
    latency: int = 3  # hint on the loads in the loop; 0 gives none
    occupancy: int = 2
    warps: int = 4


class Pairs(NamedTuple):
    dscores: Tensor  # [batch * chunk, run, t, s]
    sums: Tensor  # [batch * chunk, head, INTO to SKIPPED, the tile of the pair's other token, token in the chunk]


def dots_of(
    left: ct.Array, right: ct.Array, index: tuple[int, int, int, int], T: int, W: int, W_TILES: int, LATENCY: int
) -> ct.Tile:
    """[t, s] = left[t] . right[s], for (batch, t's tile, s's tile, head or group)."""
    batch, later, earlier, head = index
    dots = ct.zeros((T, T), ct.float32)
    for w in range(W_TILES):
        ts, ss = (
            rows(left, (batch, later, head, w), T, W, LATENCY),
            rows(right, (batch, earlier, head, w), T, W, LATENCY),
        )
        ts, ss = (exact(ts), exact(ss)) if left.dtype == right.dtype else (operand(ts, left), operand(ss, left))
        dots = add_dots(dots, ts, ss, False)
    return dots


def store_sum(sums: ct.Array, index: tuple[int, int, int, int, int], tile: ct.Tile, axis: int) -> None:
    ct.store(sums, index, ct.sum(tile, axis=axis)[None, None, None, None], allow_tma=False)


@ct.kernel
def pair_gradients(
    dy: ct.Array, x: ct.Array, B: ct.Array, C: ct.Array, tokens: ct.Array, marks: ct.Array, dscores: ct.Array,
    sums: ct.Array, chunks: int, runs: int, T: Int, T_TILES: Int, P: Int, P_TILES: Int, N: Int, N_TILES: Int,
    SKIP: Bool, PACKED: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    j, i, rest = ct.bid(0) % T_TILES, ct.bid(0) // T_TILES % T_TILES, ct.bid(0) // (T_TILES * T_TILES)
    row, run = rest // runs, rest % runs
    batch, chunk, t_tiles = row // chunks, row % chunks, ct.cdiv(x.shape[1], T)
    later, earlier = min(chunk * T_TILES + i, t_tiles - 1), min(chunk * T_TILES + j, t_tiles - 1)
    group, first, stop = heads_of(run, runs, x, B)
    if i < j or chunk * T_TILES + i >= t_tiles:  # no pairs
        stop = first

    t, s = i * T + ct.arange(T, dtype=ct.int32)[:, None], j * T + ct.arange(T, dtype=ct.int32)[None, :]
    counts = t >= s
    if PACKED:
        counts = counts & (ct.gather(marks, (row, t)) == ct.gather(marks, (row, s)))
    scores = dots_of(C, B, (batch, later, earlier, group), T, N, N_TILES, 0)
    scores = ct.where(counts, scores, 0.0) if PACKED else scores
    own_scores, scores = ct.sum(ct.where(t == s, scores, 0.0), axis=1, keepdims=True), ct.where(t > s, scores, 0.0)

    total = ct.zeros((T, T), ct.float32)
    for head in range(first, stop):
        dots = dots_of(dy, x, (batch, later, earlier, head), T, P, P_TILES, LATENCY)
        g_t = per_token(tokens, (batch, head, LOG_DECAY, later), T, LATENCY)[:, None]
        g_s = per_token(tokens, (batch, head, LOG_DECAY, earlier), T, LATENCY)[None, :]
        step = per_token(tokens, (batch, head, STEP, earlier), T, LATENCY)[None, :]
        if PACKED:  # another sequence's dots and steps may be NaN
            decayed = ct.where(counts, dots * exp2(g_t - g_s), 0.0)
            step = ct.where(counts, step, 0.0)
        else:
            decayed = dots * exp2(ct.where(counts, g_t - g_s, -math.inf))
        total, pairs = total + decayed * step, decayed * scores
        store_sum(sums, (row, head, INTO, j, i), pairs * step, 1)
        store_sum(sums, (row, head, OUT_OF, i, j), pairs, 0)
        own_dots = ct.sum(ct.where(t == s, dots, 0.0), axis=1, keepdims=True)
        store_sum(sums, (row, head, OWN, j, i), own_dots * own_scores, 1)
        if SKIP:
            store_sum(sums, (row, head, SKIPPED, j, i), own_dots, 1)
    ct.store(dscores, (row, run, i, j), total.astype(dscores.dtype)[None, None], allow_tma=False)


def allocate(problem: ScanProblem, work: Workspace, runs: int, config: PairConfig) -> Pairs:
    x, L, chunks = problem.x, work.chunk, problem.shape.batch * work.chunks
    sums = x.new_empty((chunks, problem.shape.heads, 4, L // min(config.token_tile, L), L), dtype=torch.float32)
    return Pairs(x.new_empty((chunks, runs, L, L), dtype=operand_dtype(x.dtype)), sums)


def launch(problem: ScanProblem, dy: Tensor, work: Workspace, pairs: Pairs, config: PairConfig) -> Launch:
    shape, (chunks, runs, L, _), t_tiles = problem.shape, pairs.dscores.shape, pairs.sums.shape[3]
    P, N = fit(config.headdim_tile, shape.headdim), fit(64, shape.dstate)
    arrays = (dy, problem.x, problem.B, problem.C, work.tokens, optional(work.marks), *pairs)
    sizes = (work.chunks, runs, L // t_tiles, t_tiles, P, cdiv(shape.headdim, P), N, cdiv(shape.dstate, N))
    options = (problem.D is not None and problem.D.ndim == 1, work.marks is not None, config.latency)
    blocks = chunks * runs * t_tiles**2
    return Launch(pair_gradients, (blocks,), (*arrays, *sizes, *options), config.occupancy, config.warps)
