"""The table of items for the Hopper kernel: which blocks take which tokens of which request.

Blocks take its rows in order, so the longest requests come first. A request that would outlast an even share of all the
chunks is cut into segments, as in `ssd.cute.schedule`. Neither changes a bit of any request.
"""

import math

import cuda.tile as ct

from mambatile.prefill.kernels import FILLED
from mambatile.runtime.requests import ENDS, rises, slot_at, span_of
from mambatile.runtime.streaming import columns, write
from mambatile.ssd.cute.config import L
from mambatile.ssd.cute.schedule import INVALID, MOST_SEGMENTS, NOWHERE, SIGNAL, ZERO
from mambatile.ssd.tiles import Bool

COLUMNS = 8  # the fields of an `Item` from `origin` on, and one spare
SHORTEST_SEGMENT = 3  # chunks, on average
FLAGS = 512  # zeroed at once
OCCUPANCY = 2


def _lengths(cu_seqlens: ct.Array, part: int) -> tuple[ct.Tile, ct.Tile]:
    """Some requests' numbers, and their lengths in chunks."""
    number = part * ENDS + ct.arange(ENDS, dtype=ct.int32)
    tokens = (ct.gather(cu_seqlens, number + 1) - ct.gather(cu_seqlens, number)).astype(ct.int32)
    return number, (ct.maximum(tokens, 0) + (L - 1)) // L


def _segments(chunks: ct.Tile, total: ct.Tile, at_once: int) -> ct.Tile:
    """Those of an empty request are none. The requests that are cut have at most `at_once` together."""
    wanted = ct.minimum(chunks * at_once // ct.maximum(total, 1), chunks // SHORTEST_SEGMENT)
    return ct.minimum(ct.maximum(ct.minimum(wanted, MOST_SEGMENTS), 1), chunks)


def _edge(chunks: ct.Tile, index: ct.Tile, segments: ct.Tile, log_saving: float) -> ct.Tile:
    share = (1.0 - ct.exp2(index * log_saving)) / (1.0 - ct.exp2(segments * log_saving))
    return ct.where(index == segments, chunks, ct.minimum((chunks * share).astype(ct.int32), chunks - segments + index))


@ct.kernel
def list_items(
    cu_seqlens: ct.Array, pool: ct.Array, slots: ct.Array, has_state: ct.Array, items: ct.Array, flags: ct.Array,
    y: ct.Array, at_once: int, log_saving: float, INDEXED: Bool, CHOSEN: Bool, GIVEN: Bool,
) -> None:  # fmt: skip
    """Block r lists request r. All share the writing of the padding's output, which is NaN if cu_seqlens is unsound.

    `at_once` is the number of rows that the GPU runs at once.
    """
    number, requests, length = ct.bid(0), cu_seqlens.shape[0] - 1, y.shape[1]
    is_sound, (begin, end) = rises(cu_seqlens, length), span_of(cu_seqlens, number)
    chunks, totals = (ct.maximum(end - begin, 0) + (L - 1)) // L, ct.zeros((ENDS,), ct.int32)
    for part in range(ct.cdiv(requests, ENDS)):
        totals = totals + _lengths(cu_seqlens, part)[1]
    total, before = ct.sum(totals), ct.zeros((ENDS,), ct.int32)
    for part in range(ct.cdiv(requests, ENDS)):
        others, theirs = _lengths(cu_seqlens, part)
        is_earlier = (theirs > chunks) | ((theirs == chunks) & (others < number))
        before = before + ct.where(is_earlier, _segments(theirs, total, at_once), 0)
    first, segments = ct.sum(before), _segments(chunks, total, at_once)

    if number == requests:  # it has no chunks, so every row is before it
        ct.scatter(items, (0, 0), ct.where(is_sound, first, 0))
        for part in range(ct.cdiv(flags.shape[0], FLAGS)):
            ct.scatter(flags, part * FLAGS + ct.arange(FLAGS, dtype=ct.int32), 0)
    if is_sound & (segments > 0):
        slot = slot_at(slots, (number,), pool, -1) if INDEXED else number
        is_read = (GIVEN | (slot >= 0)) & (ct.gather(has_state, number) if CHOSEN else True)
        source = ct.where(slot < pool.shape[0], ct.where(is_read, number if GIVEN else slot, ZERO), INVALID)
        index = ct.arange(MOST_SEGMENTS, dtype=ct.int32)
        is_last, row = index == segments - 1, ct.where(index < segments, 1 + first + index, -1)
        ct.scatter(items, (row, 0), begin)
        ct.scatter(items, (row, 1), begin + _edge(chunks, index, segments, log_saving) * L)
        ct.scatter(items, (row, 2), ct.minimum(begin + _edge(chunks, index + 1, segments, log_saving) * L, end))
        ct.scatter(items, (row, 3), source)
        ct.scatter(items, (row, 4), ct.where(is_last & (slot >= 0) & (slot < pool.shape[0]), slot, NOWHERE))
        # The last segment overwrites the state that the others start from, so it waits for them.
        ct.scatter(items, (row, 5), first)
        ct.scatter(items, (row, 6), ct.where(is_last, segments - 1, SIGNAL))

    padding, heads = ct.where(is_sound, ct.gather(cu_seqlens, requests).astype(ct.int32), 0), y.shape[2]
    for place in range(number, ct.cdiv(length - padding, L) * heads, ct.num_blocks(0)):
        token = padding + place // heads * L + ct.arange(L, dtype=ct.int32)[:, None]
        for channel in range(0, y.shape[3], FILLED):
            at = (0, token, place % heads, channel + columns((L, FILLED), 8))
            write(y, at, ct.where(is_sound, 0.0, math.nan), True)
