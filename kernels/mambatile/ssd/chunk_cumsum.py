"""Kernel 1 of 3: the steps, and their running sums within each chunk.

    d[t]      = clamp(softplus(dt[t] + dt_bias), low, high)
    g[t]      = sum over the chunk's s <= t of A * d[s] * log2(e)
    weight[t] = 2^(g[last] - g[t]) * d[t]

One block takes one chunk of H heads.
"""

from dataclasses import dataclass

import cuda.tile as ct

from mambatile.runtime.launch import Launch
from mambatile.ssd.problem import Problem
from mambatile.ssd.tiles import LOG2E, ZERO, Bool, Int, exp2
from mambatile.ssd.workspace import Workspace


@dataclass(frozen=True)
class CumsumConfig:
    heads: int = 8  # per block
    occupancy: int = 4


def softplus(value: ct.Tile) -> ct.Tile:
    small = ct.exp(-ct.abs(value))
    # 1 + small rounds most of a small value away, and trained models live there: use the series.
    log1p = ct.where(small < 1 / 64, small * (1.0 - small * (0.5 - small / 3.0)), ct.log(1.0 + small))
    return ct.where(value > 0.0, value, 0.0) + log1p


def per_head(array: ct.Array, heads: int, H: int) -> ct.Tile:
    return ct.load(array, (heads,), (H,), padding_mode=ZERO).astype(ct.float32)[:, None]


@ct.kernel
def chunk_cumsum(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, steps: ct.Array, log_decay: ct.Array, weight: ct.Array,
    low: float, high: float, chunks: int, L: Int, H: Int, BIAS: Bool, SOFTPLUS: Bool,
) -> None:  # fmt: skip
    batch, chunk, heads = ct.bid(0) // chunks, ct.bid(0) % chunks, ct.bid(1)
    step = ct.load(dt, (batch, chunk, heads), (1, L, H), padding_mode=ZERO)
    step = step.reshape((L, H)).astype(ct.float32).transpose()
    if BIAS:
        step = step + per_head(dt_bias, heads, H)
    if SOFTPLUS:
        step = softplus(step)
    step = ct.where(step < low, low, ct.where(step > high, high, step))  # unlike min and max, this keeps a NaN
    token = chunk * L + ct.arange(L, dtype=ct.int32)
    step = ct.where(token[None, :] < dt.shape[1], step, 0.0)

    g = ct.cumsum(step * (per_head(A, heads, H) * LOG2E), axis=1)
    last = ct.extract(g, (0, L - 1), (H, 1))
    ct.store(steps, (batch, heads, chunk), step.reshape((1, H, L)))
    ct.store(log_decay, (batch, heads, chunk), g.reshape((1, H, L)))
    ct.store(weight, (batch, heads, chunk), (exp2(last - g) * step).reshape((1, H, L)))


def launch(problem: Problem, work: Workspace, config: CumsumConfig) -> Launch:
    batch, _, heads = problem.dt.shape
    bias = problem.A if problem.dt_bias is None else problem.dt_bias  # an array that is not read still needs a value
    arrays = (problem.dt, problem.A, bias, work.step, work.log_decay, work.weight)
    constants = (work.chunk, config.heads, problem.dt_bias is not None, bool(problem.dt_softplus))
    arguments = (*arrays, *map(float, problem.dt_limit), work.chunks, *constants)
    return Launch(chunk_cumsum, (batch * work.chunks, ct.cdiv(heads, config.heads)), arguments, config.occupancy)
