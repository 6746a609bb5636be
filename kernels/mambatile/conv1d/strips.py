"""Tile helpers of the convolution's kernels.

A tile is [W channels, S strips, T tokens], and a strip's tokens stay in one thread. So in either memory layout a shift
along the tokens only renames registers.
"""

from typing import NamedTuple

import cuda.tile as ct
from torch import Tensor

from mambatile.conv1d.problem import Shape
from mambatile.runtime.arguments import next_power_of_2
from mambatile.runtime.streaming import read

Columns = tuple[ct.Tile, ...]  # a [W, S, 1] tile for each token, oldest first
PADDING = -1
THREADS = 128


class Config(NamedTuple):
    channels: int
    strips: int
    tokens: int  # of a strip
    occupancy: int  # always given: left to itself, the compiler adds warps that only load, and is 3 times slower
    laps: int = 1  # of a backward block, which takes one tile after another to have fewer sums to write


def tiling(shape: Shape, config: Config, laps: int) -> tuple[int, tuple[int, ...]]:
    """Return the number of blocks, and the kernels' arguments from `tiles` to `K`."""
    halo = next_power_of_2(max(1, shape.width - 1))
    W, S, T = config.channels, config.strips, max(config.tokens, halo)
    tiles, spans = -(-shape.dim // W), -(-shape.length // (S * T * laps))
    return shape.batch * tiles * spans, (tiles, spans, W, S, T, halo, shape.width)


def place_of(tiles: int, spans: int, CHANNEL_LAST: bool) -> tuple[int, int, int]:
    """The block's batch row, tile of channels and span of tokens. Neighbouring blocks are neighbours in memory."""
    batch, rest = ct.bid(0) // (tiles * spans), ct.bid(0) % (tiles * spans)
    return (batch, rest % tiles, rest // tiles) if CHANNEL_LAST else (batch, rest // spans, rest % spans)


def channels_of(tile: int, W: int) -> ct.Tile:
    """Knowing no more of their alignment, the compiler gives a thread W / THREADS channels with all their tokens."""
    return tile * W + ct.bid(1) * max(1, W // THREADS) + ct.arange(W, dtype=ct.int32)[:, None, None]


def starts(span: int, S: int, T: int) -> ct.Tile:
    """[1, S, 1]: the first token of each strip."""
    return (span * S + ct.arange(S, dtype=ct.int32)[None, :, None]) * T


def run_of(first: ct.Tile, count: int) -> ct.Tile:
    return first + ct.arange(count, dtype=ct.int32)[None, None, :]


def split(tile: ct.Tile) -> Columns:
    columns: Columns = ()
    for t in ct.static_iter(range(tile.shape[2])):
        columns += (ct.extract(tile, (0, 0, t), (tile.shape[0], tile.shape[1], 1)),)
    return columns


def joined(columns: Columns) -> ct.Tile:
    """The inverse of `split`."""
    for _ in ct.static_iter(range(len(columns).bit_length() - 1)):
        pairs: Columns = ()
        for i in ct.static_iter(range(0, len(columns), 2)):
            pairs += (ct.cat((columns[i], columns[i + 1]), 2),)
        columns = pairs
    return columns[0]


def earlier(x: ct.Array, initial: ct.Array, batch: int, channel: ct.Tile, token: ct.Tile, INITIAL: bool) -> ct.Tile:
    """x at tokens that may lie before the row, where the initial states stand, or else zeros."""
    values = read(x, (batch, channel, token), True)
    if not INITIAL:
        return values
    return ct.where(token < 0, read(initial, (batch, channel, token + initial.shape[2]), True), values)


def taps_of(weight: ct.Array, tile: int, W: int, K: int) -> Columns:
    """By lag: the first is the weight of a token itself. `weight` comes from `flat_if_whole`.

    Each thread gathers its own channels'. One gather would spread them otherwise, through shared memory.
    """
    each = max(1, W // THREADS)
    first = tile * W + ct.arange(W // each, dtype=ct.int32)[:, None, None] * each
    own: Columns = ()  # by channel, and then as in memory
    if weight.ndim == 1:
        at_once = min(each * K, 4 if weight.dtype == ct.float32 else 8)
        for start in ct.static_iter(range(0, each * K, at_once)):
            own += split(read(weight, (run_of(first * K + start, at_once),), True))
    else:
        for place in ct.static_iter(range(each * K)):
            own += (read(weight, (first + place // K, place % K), True),)
    taps: Columns = ()
    for lag in ct.static_iter(range(K)):
        taps += (joined(own[K - 1 - lag :: K]).reshape((W, 1, 1)),)
    return taps


def flat_if_whole(weight: Tensor) -> Tensor:
    """Return it as one row where that gives vector loads. cuTile cannot know that rows so short are aligned."""
    return weight.view(-1) if weight.shape[1] in (2, 4) and weight.is_contiguous() else weight


def labels_at(seq_idx: ct.Array, batch: int, token: ct.Tile) -> Columns:
    """The initial states belong to the first token's sequence, and padding follows the row."""
    labels = ct.gather(seq_idx, (batch, token), padding_value=PADDING)
    return split(ct.where(token < 0, ct.gather(seq_idx, (batch, 0)), labels))


def reach_of(labels: Columns, t: int, K: int) -> Columns:
    """By lag, whether token t sees that earlier one: all between are of its sequence. Padding sees none."""
    sees = (labels[t] >= 0,)
    for lag in ct.static_iter(range(1, K)):
        sees += (sees[-1] & (labels[t - lag] == labels[t]),)  # type: ignore[assignment]
    return sees


def window_of(values: Columns, labels: Columns, t: int, K: int, PACKED: bool) -> Columns:
    """By lag, what token t sees. It is selected and not multiplied, so that no NaN crosses to another sequence."""
    sees = reach_of(labels, t, K) if PACKED else ()
    window: Columns = ()
    for lag in ct.static_iter(range(K)):
        window += (ct.where(sees[lag], values[t - lag], 0.0) if PACKED else values[t - lag],)
    return window


def filtered(window: Columns, taps: Columns, offset: ct.Tile | float) -> ct.Tile:
    total = offset
    for lag in ct.static_iter(range(len(taps))):
        total = total + taps[lag] * window[lag]
    return total
