"""The convolution over packed requests. `convolve` takes the row as one sequence, and these kernels mend its edges.

Only a request's first K - 1 outputs see past its start. They are written again, from its slot.
"""

import math

import cuda.tile as ct
from torch import Tensor

from mambatile.conv1d.problem import VarlenProblem
from mambatile.conv1d.strips import THREADS, Columns, channels_of, flat_if_whole, taps_of
from mambatile.conv1d.update import emit
from mambatile.runtime.launch import Launch
from mambatile.runtime.requests import count_ended, is_in, rises, slot_at, span_of
from mambatile.runtime.streaming import ABSENT, Bool, Int, read, write

W = 4 * THREADS  # channels of a block
FILLERS = 16  # blocks that share a tile of channels of the padding
# x, the pool, state_indices, has_initial_state; whether each of the last two is given
Row = tuple[ct.Array, ct.Array, ct.Array, ct.Array, bool, bool]


def slot_of(row: Row, number: int) -> int:
    return slot_at(row[2], (number,), row[1], -1) if row[4] else number


def tokens_before(row: Row, request: tuple[int, int], end: int, channel: ct.Tile, COUNT: int) -> Columns:
    """By lag, the request's tokens before `end`. Those before its first come from its slot."""
    (x, pool, _, has_state, _, CHOSEN), (number, begin) = row, request
    slot = slot_of(row, number)
    source = ct.where(ct.gather(has_state, number), slot, -1) if CHOSEN else slot
    seen: Columns = ()
    for lag in ct.static_iter(range(COUNT)):
        token = end - 1 - lag
        earlier = read(pool, (source, channel, pool.shape[2] + token - begin), True)
        value = ct.where(token < begin, earlier, read(x, (ct.where(token < begin, -1, token), channel), True))
        seen += (ct.where(slot < pool.shape[0], value, math.nan),)
    return seen


def keep(pool: ct.Array, slot: int, channel: ct.Tile, seen: Columns) -> None:
    if is_in(pool, slot):
        for lag in ct.static_iter(range(len(seen))):
            write(pool, (slot, channel, len(seen) - 1 - lag), seen[lag], True)


@ct.kernel
def conv_checkpoints(
    x: ct.Array, cu_seqlens: ct.Array, pool: ct.Array, slots: ct.Array, has_state: ct.Array, INDEXED: Bool,
    CHOSEN: Bool, tiles: int, KEPT: Int, tokens: ct.Array, places: ct.Array,
) -> None:  # fmt: skip
    checkpoint, channel = ct.bid(0) // tiles, channels_of(ct.bid(0) % tiles, W)
    token = ct.minimum(ct.maximum(ct.gather(tokens, checkpoint), -1), x.shape[0]).astype(ct.int32)
    number = count_ended(cu_seqlens, token)
    begin, end = span_of(cu_seqlens, number)
    if rises(cu_seqlens, x.shape[0]) & (begin <= token) & (token < end):
        seen = tokens_before((x, pool, slots, has_state, INDEXED, CHOSEN), (number, begin), token + 1, channel, KEPT)
        keep(pool, slot_at(places, (checkpoint,), pool, -1), channel, seen)


@ct.kernel
def request_edges(
    x: ct.Array, cu_seqlens: ct.Array, pool: ct.Array, slots: ct.Array, has_state: ct.Array, INDEXED: Bool,
    CHOSEN: Bool, tiles: int, KEPT: Int, weight: ct.Array, bias: ct.Array, y: ct.Array, K: Int, BIAS: Bool, SILU: Bool,
) -> None:  # fmt: skip
    """After the requests' blocks come those of the padding. If cu_seqlens is unsound, they give all tokens NaN."""
    number, channel = ct.bid(0) // tiles, channels_of(ct.bid(0) % tiles, W)
    count, length = cu_seqlens.shape[0] - 1, ct.astype(x.shape[0], ct.int32)
    is_sound, (begin, end) = rises(cu_seqlens, length), span_of(cu_seqlens, min(number, count))
    if number >= count:
        for token in range(ct.where(is_sound, begin, 0) + number - count, length, FILLERS):
            write(y, (token, channel), ct.where(is_sound, 0.0, math.nan), True)
    elif is_sound & (begin < end):
        row = (x, pool, slots, has_state, INDEXED, CHOSEN)
        taps, offset = taps_of(weight, ct.bid(0) % tiles, W, K), read(bias, (channel,), True) if BIAS else 0.0
        first = tokens_before(row, (number, begin), begin + K - 1, channel, 2 * (K - 1))
        last = tokens_before(row, (number, begin), end, channel, KEPT)
        for t in ct.static_iter(range(K - 1)):
            emit(y, (ct.where(begin + t < end, begin + t, -1), channel), first[K - 2 - t :], taps, offset, SILU)
        slot = slot_of(row, number)
        keep(pool, slot, channel, last)
        if slot >= pool.shape[0]:
            for token in range(begin + K - 1, end):
                write(y, (token, channel), ct.full((W, 1, 1), math.nan, ct.float32), True)


def launches(problem: VarlenProblem, y: Tensor) -> list[Launch]:
    x, weight, bias, has_silu, (cu_seqlens, pool, slots, has_state, tokens, places), _ = problem
    given, tiles = [ABSENT if each is None else each for each in (slots, has_state, bias)], -(-x.shape[1] // W)
    common = (x, cu_seqlens, pool, *given[:2], slots is not None, has_state is not None, tiles, pool.shape[2])
    own = (flat_if_whole(weight), given[2], y, weight.shape[1], bias is not None, has_silu)
    edges = Launch(request_edges, ((len(cu_seqlens) - 1 + FILLERS) * tiles,), (*common, *own))
    if tokens is None or not len(tokens):
        return [edges]
    # The checkpoints come first, since they may read the states that the requests then overwrite.
    return [Launch(conv_checkpoints, (len(tokens) * tiles,), (*common, tokens, places)), edges]
