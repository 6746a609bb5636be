"""A request's chunks and segments, and the state that enters a segment.

Both are counted from the request's first token, so its bits do not depend on its place in the row. The host knows only
the numbers of tokens and of requests, and these bound what a launch needs:

- Chunk k of request r has row `begin // L + r + k` of the workspace.
- All segments but a request's last have `span` tokens. So at most one starts in each window of so many tokens of the
  row. An item of work is a window's segment, or after those a request's last.
"""

import math
from typing import NamedTuple

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.requests import count_ended, slot_at, span_of
from mambatile.ssd.fused.workspace import L
from mambatile.ssd.tiles import state_at

# cu_seqlens, whether it is sound, the pool, state_indices, has_initial_state, initial_states; which of the last three
# are given
Requests = tuple[ct.Array, ct.Array, ct.Array, ct.Array, ct.Array, ct.Array, bool, bool, bool]
Origin = tuple[int, bool]  # a request's slot, and whether it has a state to start from
Segment = tuple[int, int, int, int, int, Origin]  # its request's number, first token and end; its own two; the origin


class Workspace(NamedTuple):
    tokens: Tensor  # [row, head, 4, L], as the fused backend's
    is_sound: Tensor  # [1]: whether cu_seqlens rises within the row
    spans: Tensor | None  # [row, 2], for `scaling`
    bounds: Tensor | None
    # By window: a segment's state from zero, and its whole decay. After those, by the window of its first segment, a
    # copy of a request's initial state, since its last segment overwrites the slot while the others start.
    gains: Tensor | None
    carries: Tensor | None
    windows: int
    span: int


def segment_of(requests: Requests, item: int, windows: int, span: int, CUT: bool) -> Segment:
    """An item with nothing to do ends where it starts."""
    is_last, token = item >= windows if CUT else True, (item + 1) * span - 1
    number = item - windows if is_last else count_ended(requests[0], token)
    begin, end = span_of(requests[0], number)
    start = begin + ((end - 1 if is_last else token) - begin) // span * span if CUT else begin
    has_work = (ct.gather(requests[1], 0) != 0) & (begin < end) & (is_last | (start + span < end))
    return (
        number,
        begin,
        end,
        start,
        ct.where(has_work, end if is_last else start + span, start),
        origin_of(requests, number),
    )


def first_row(segment: Segment) -> int:
    number, begin, _, start, _, _ = segment
    return begin // L + number + (start - begin) // L


def origin_of(requests: Requests, number: int) -> Origin:
    _, _, pool, slots, has_state, _, INDEXED, CHOSEN, GIVEN = requests
    slot = slot_at(slots, (number,), pool, -1) if INDEXED else number
    return slot, (slot < pool.shape[0]) & (GIVEN | (slot >= 0)) & (ct.gather(has_state, number) if CHOSEN else True)


def initial_state(requests: Requests, segment: Segment, index: tuple[int, int, int], P: int, N: int) -> ct.Tile:
    """For the tile (head, p, n)."""
    (_, _, pool, _, _, given, _, _, GIVEN), (number, _, _, _, _, (slot, is_read)), (head, p, n) = (
        requests,
        segment,
        index,
    )
    state = ct.full((P, N), ct.where(slot < pool.shape[0], 0.0, math.nan), ct.float32)
    if is_read:
        state = state_at(given, (number, head, p, n), P, N) if GIVEN else state_at(pool, (slot, head, p, n), P, N)
    return state


def entering_state(
    requests: Requests, segment: Segment, chain: tuple[ct.Array, ct.Array, int, int], index: tuple[int, int, int],
    P: int, N: int, CUT: bool,
) -> ct.Tile:  # fmt: skip
    (_, begin, end, start, _, _), (gains, carries, windows, span), (head, p, n) = segment, chain, index
    if CUT and end - begin > span:
        state = state_at(gains, (windows + begin // span, head, p, n), P, N)
        for window in range(begin // span, start // span):
            state = state * ct.gather(carries, (window, head)) + state_at(gains, (window, head, p, n), P, N)
    else:
        state = initial_state(requests, segment, index, P, N)
    return state


def place_of(x: ct.Array, P: int, n_tiles: int) -> tuple[int, int, int, int]:
    """The block's item, head, and tile of the state. Neighbours share B and C."""
    p_tiles, heads, rest = ct.cdiv(x.shape[3], P), x.shape[2], ct.bid(0) // n_tiles
    return rest // (p_tiles * heads), rest // p_tiles % heads, rest % p_tiles, ct.bid(0) % n_tiles
