"""The kernel of the convolution's decode step. With the state's tokens before x's:

    y[t] = silu(bias + sum over lag < K of weight[K - 1 - lag] * x[t - lag])

The state then keeps the last of them all: moved to its end, or in a ring from `cache_seqlens` on. One block takes W
channels of one row, and reads all that it needs of the state before it writes any.
"""

import math
from dataclasses import dataclass

import cuda.tile as ct
from torch import Tensor

from mambatile.conv1d.problem import UpdateProblem
from mambatile.conv1d.strips import Columns, filtered
from mambatile.runtime.activations import silu
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import ABSENT, Bool, Int, read, write

MOST_HELD = 8  # tokens, of x or of the state. Up to so many are unrolled, and stay in registers.


@dataclass(frozen=True)
class Config:
    channels: int
    occupancy: int | None = None


def at_token(array: ct.Array, row: int, channel: ct.Tile, token: int) -> tuple[ct.Tile, ...]:
    return (row, channel) if array.ndim == 2 else (row, channel, token)


def emit(y: ct.Array, at: tuple[ct.Tile, ...], window: Columns, taps: Columns, offset: ct.Tile, SILU: bool) -> None:
    total = filtered(window, taps, offset)
    write(y, at, silu(total) if SILU else total, True)


@ct.kernel
def convolve_update(
    state: ct.Array, x: ct.Array, weight: ct.Array, y: ct.Array, bias: ct.Array, cached: ct.Array, slots: ct.Array,
    TILES: Int, W: Int, K: Int, KEPT: Int, LENGTH: Int, BIAS: Bool, RING: Bool, INDEXED: Bool, SILU: Bool,
) -> None:  # fmt: skip
    """KEPT and LENGTH are the tokens of the state and of x, or both 0 if either has more than MOST_HELD."""
    row, channel = ct.bid(0) // TILES, ct.bid(0) % TILES * W + ct.arange(W, dtype=ct.int32)
    kept = KEPT if KEPT else ct.astype(state.shape[2], ct.int32)
    length = LENGTH if LENGTH else 1 if x.ndim == 2 else ct.astype(x.shape[2], ct.int32)
    slot = row
    if INDEXED:
        slot = ct.gather(slots, row, check_bounds=False)
        if (slot < 0) | (slot >= state.shape[0]):
            for t in range(length):
                write(y, at_token(y, row, channel, t), ct.where(slot < 0, 0.0, math.nan), True)
            return
    taps: Columns = ()  # by lag
    for lag in ct.static_iter(range(K)):
        taps += (read(weight, (channel, K - 1 - lag), True),)
    offset = read(bias, (channel,), True) if BIAS else 0.0
    end = (ct.gather(cached, row, check_bounds=False) % kept).astype(ct.int32) if RING else 0

    seen: Columns = ()  # by lag
    for lag in ct.static_iter(range(1, (K if RING else max(K, KEPT - LENGTH + 1)))):
        seen += (read(state, (slot, channel, (end - lag) % kept), True),)
    if LENGTH:
        new: Columns = ()
        for t in ct.static_iter(range(LENGTH)):
            new += (read(x, at_token(x, row, channel, t), True),)
        for t in ct.static_iter(range(LENGTH)):
            seen = (new[t],) + seen  # noqa: RUF005
            emit(y, at_token(y, row, channel, t), seen, taps, offset, SILU)
        for lag in ct.static_iter(range(min(KEPT, LENGTH) if RING else KEPT)):
            write(state, (slot, channel, ((end + LENGTH if RING else 0) - 1 - lag) % KEPT), seen[lag], True)
        return

    for t in range(length):
        window = (read(x, at_token(x, row, channel, t), True),) + seen  # noqa: RUF005
        emit(y, at_token(y, row, channel, t), window, taps, offset, SILU)
        seen = window[:-1]
    if not RING:
        for place in range(kept - length):
            write(state, (slot, channel, place), read(state, (slot, channel, place + length), True), True)
    for t in range(max(0, length - kept), length):
        place = (end + t if RING else t - length) % kept
        write(state, (slot, channel, place), read(x, at_token(x, row, channel, t), True), True)


def launch(problem: UpdateProblem, y: Tensor, config: Config) -> Launch:
    state, x, weight, bias, has_silu, cached, slots, *_ = problem
    (batch, dim, *rest), kept, W = x.shape, state.shape[2], config.channels
    length, tiles = rest[0] if rest else 1, -(-dim // W)
    held = (kept, length) if kept <= MOST_HELD >= length else (0, 0)
    given = [ABSENT if each is None else each for each in (bias, cached, slots)]
    options = (bias is not None, cached is not None, slots is not None, has_silu)
    arguments = (state, x, weight, y, *given, tiles, W, weight.shape[1], *held, *options)
    return Launch(convolve_update, (batch * tiles,), arguments, config.occupancy)
