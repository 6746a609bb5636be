"""The kernels that add up what several blocks have left, in a fixed order and into the gradients' own dtypes."""

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import columns, read, write
from mambatile.ssd.backward.step_gradients import OF_A, OF_BIAS, OF_D
from mambatile.ssd.tiles import Int, cdiv, fit

ROWS, HEADS = 512, 2  # the tile of `head_totals`
TOKENS = 8  # in a tile of `run_totals`


@ct.kernel
def head_totals(parts: ct.Array, dA: ct.Array, dbias: ct.Array, dD: ct.Array) -> None:
    line, head = ct.bid(0) % 3, ct.bid(0) // 3 * HEADS + ct.arange(HEADS, dtype=ct.int32)
    totals = ct.zeros((ROWS, HEADS), ct.float32)
    for first in range(0, parts.shape[0], ROWS):
        totals = totals + read(parts, (first + ct.arange(ROWS, dtype=ct.int32)[:, None], line, head), True)
    total = ct.sum(totals, 0)
    if line == OF_A:
        write(dA, (head,), total, True)
    elif line == OF_BIAS:
        write(dbias, (head,), total, True)
    elif line == OF_D:
        write(dD, (head,), total, True)


@ct.kernel
def run_totals(of_B: ct.Array, of_C: ct.Array, dB: ct.Array, dC: ct.Array, splits: int, N: Int) -> None:
    n_tiles, groups, t_tiles = ct.cdiv(dB.shape[3], N), dB.shape[2], ct.cdiv(dB.shape[1], TOKENS)
    n, group, rest = ct.bid(0) % n_tiles, ct.bid(0) // n_tiles % groups, ct.bid(0) // (n_tiles * groups)
    batch, token = rest // t_tiles, rest % t_tiles * TOKENS + ct.arange(TOKENS, dtype=ct.int32)[:, None]
    column = n * N + columns((TOKENS, N), 4)
    bs = cs = ct.zeros((TOKENS, N), ct.float32)
    for run in range(group * splits, group * splits + splits):
        bs, cs = bs + read(of_B, (batch, token, run, column), True), cs + read(of_C, (batch, token, run, column), True)
    write(dB, (batch, token, group, column), bs, True)
    write(dC, (batch, token, group, column), cs, True)


def of_heads(parts: Tensor, dA: Tensor, dbias: Tensor, dD: Tensor) -> Launch:
    return Launch(head_totals, (3 * cdiv(len(dA), HEADS),), (parts, dA, dbias, dD))


def of_runs(of_B: Tensor, of_C: Tensor, dB: Tensor, dC: Tensor) -> Launch:
    batch, length, groups, dstate = dB.shape
    N = fit(128, dstate)
    blocks = batch * cdiv(length, TOKENS) * groups * cdiv(dstate, N)
    return Launch(run_totals, (blocks,), (of_B, of_C, dB, dC, of_B.shape[2] // groups, N))
