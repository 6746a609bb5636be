"""dt of one chunk of H heads after its activations, and its running sums, which both backends begin with.

d[t]      = clamp(softplus(dt[t] + dt_bias), low, high)
g[t]      = sum over the chunk's s <= t of A * d[s] * log2(e)
weight[t] = 2^(g[last] - g[t]) * d[t], or zero if the state restarts later in the chunk
share[t]  = 2^g[t], or zero if the state has restarted in the chunk: the decay from the chunk's start
"""

import cuda.tile as ct

from mambatile.runtime.activations import LOG2E, softplus
from mambatile.ssd.tiles import exp2

LOG_DECAY, STEP, WEIGHT, SHARE = range(4)  # their places in a backend's array of values for each token


def biased(dt: ct.Array, dt_bias: ct.Array, batch: int, token: ct.Tile, head: ct.Tile, BIAS: bool) -> ct.Tile:
    step = ct.gather(dt, (batch, token, head)).astype(ct.float32)
    return step + ct.gather(dt_bias, head).astype(ct.float32) if BIAS else step


def steps_and_sums(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, low: float, high: float, index: tuple[int, int, int],
    L: int, H: int, BIAS: bool, SOFTPLUS: bool,
) -> tuple[ct.Tile, ct.Tile]:  # fmt: skip
    """d and g, as [H, L], of the tile (batch, chunk, heads). Past the last token d is zero."""
    batch, chunk, heads = index
    token = chunk * L + ct.arange(L, dtype=ct.int32)[None, :]
    head = heads * H + ct.arange(H, dtype=ct.int32)[:, None]
    step = biased(dt, dt_bias, batch, token, head, BIAS)
    if SOFTPLUS:
        step = softplus(step)
    step = ct.where(step < low, low, ct.where(step > high, high, step))  # unlike min and max, this keeps a NaN
    step = ct.where(token < dt.shape[1], step, 0.0)
    return step, ct.cumsum(step * (ct.gather(A, head).astype(ct.float32) * LOG2E), axis=1)


def weights(step: ct.Tile | float, g: ct.Tile, sequence: ct.Tile | None, L: int, H: int) -> ct.Tile:
    """[H, L]: each token's share of the state at its chunk's end."""
    gap = ct.extract(g, (0, L - 1), (H, 1)) - g
    if sequence is None:
        return exp2(gap) * step
    return ct.where((sequence == ct.extract(sequence, (L - 1,), (1,)))[None, :], exp2(gap) * step, 0.0)
