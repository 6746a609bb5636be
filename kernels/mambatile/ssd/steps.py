"""dt of one chunk of H heads after its activations, and its running sums, which both backends begin with.

d[t]      = clamp(softplus(dt[t] + dt_bias), low, high)
g[t]      = sum over the chunk's s <= t, of t's sequence, of A * d[s] * log2(e)
weight[t] = 2^(g[last] - g[t]) * d[t], or zero if the state restarts later in the chunk
share[t]  = 2^g[t], or zero if the state has restarted in the chunk: the decay from the chunk's start
"""

from typing import NamedTuple

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.activations import LOG2E, softplus
from mambatile.ssd.packing import running_sum
from mambatile.ssd.tiles import exp2

LOG_DECAY, STEP, WEIGHT, SHARE = range(4)  # their places in a backend's array of values for each token
MARK = SHARE  # where the fused backend has a packed row's marks


class Weighing(NamedTuple):
    """How a kernel weighs the tokens that it adds to a state."""

    tokens: Tensor  # a backend's values for each token
    by_row: bool  # their first axis is that of the chunks, and not the batch
    chunk: int
    weights: int  # their place among the values
    weighs_B: bool
    packed: bool = False
    marks: Tensor | None = None  # of a packed row, unless they are among the values
    spans: Tensor | None = None  # [chunk, 2]: its first token and its end, unless the chunks lie on the fixed grid


def place_of(batch: int, first: int, heads: int, L: int, H: int) -> tuple[int, ct.Tile, ct.Tile]:
    """The index of L tokens from `first` on, in one tile of heads."""
    return batch, first + ct.arange(L, dtype=ct.int32)[None, :], heads * H + ct.arange(H, dtype=ct.int32)[:, None]


def biased(dt: ct.Array, dt_bias: ct.Array, batch: int, token: ct.Tile, head: ct.Tile, BIAS: bool) -> ct.Tile:
    step = ct.gather(dt, (batch, token, head)).astype(ct.float32)
    return step + ct.gather(dt_bias, head).astype(ct.float32) if BIAS else step


def steps_and_sums(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, low: float, high: float, index: tuple[int, ct.Tile, ct.Tile],
    end: int, sequence: ct.Tile | None, BIAS: bool, SOFTPLUS: bool,
) -> tuple[ct.Tile, ct.Tile]:  # fmt: skip
    """d and g, as [H, L], at an index from `place_of`. From token `end` on, d is zero."""
    batch, token, head = index
    step = biased(dt, dt_bias, batch, token, head, BIAS)
    if SOFTPLUS:
        step = softplus(step)
    step = ct.where(step < low, low, ct.where(step > high, high, step))  # unlike min and max, this keeps a NaN
    step = ct.where(token < end, step, 0.0)
    return step, running_sum(step * (ct.gather(A, head).astype(ct.float32) * LOG2E), sequence, False)


def weights(step: ct.Tile | float, g: ct.Tile, sequence: ct.Tile | None, L: int, H: int) -> ct.Tile:
    """[H, L]: each token's share of the state at its chunk's end."""
    gap = ct.extract(g, (0, L - 1), (H, 1)) - g
    if sequence is None:
        return exp2(gap) * step
    return ct.where((sequence == ct.extract(sequence, (L - 1,), (1,)))[None, :], exp2(gap) * step, 0.0)
