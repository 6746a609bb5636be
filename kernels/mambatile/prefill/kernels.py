"""Prefill's kernels: the fused backend's, on slices of the row.

A slice ends where its request does, so TMA reads zeros past that and writes nothing there. No token of another request
reaches a block.
"""

import math

import cuda.tile as ct

from mambatile.prefill.segments import entering_state, first_row, initial_state, place_of, segment_of
from mambatile.runtime.requests import ENDS, is_in, rises, slot_at, span_of
from mambatile.runtime.streaming import columns, write
from mambatile.ssd import steps
from mambatile.ssd.fused.prepare import H, store_tokens
from mambatile.ssd.fused.segment_states import gain_and_carry
from mambatile.ssd.fused.walk import held_as, through_chunk
from mambatile.ssd.fused.workspace import L, line, load_tokens
from mambatile.ssd.scaling import times
from mambatile.ssd.tiles import Bool, Int, across, exp2, oriented, rows, skip_weights, unbounded

GAIN_LATENCY = 4
FILLED = 16  # channels of padding, written at once


def request_of(cu_seqlens: ct.Array, row: int) -> int:
    """The request that a row of the workspace belongs to. The padding counts as one more."""
    started = ct.zeros((ENDS,), ct.int32)
    for part in range(ct.cdiv(cu_seqlens.shape[0], ENDS)):
        number = part * ENDS + ct.arange(ENDS, dtype=ct.int32)
        has_started = (ct.gather(cu_seqlens, number) // L + number <= row) & (number < cu_seqlens.shape[0])
        started = started + has_started.astype(ct.int32)
    found: int = ct.sum(started) - 1
    return found


@ct.kernel
def prepare_requests(
    dt: ct.Array, A: ct.Array, dt_bias: ct.Array, cu_seqlens: ct.Array, tokens: ct.Array, sound: ct.Array,
    spans: ct.Array, y: ct.Array, low: float, high: float, BIAS: Bool, SOFTPLUS: Bool, SPANS: Bool,
) -> None:  # fmt: skip
    """One block takes one row of H heads. It finds its tokens' values, or else writes the output of padding.

    The host does not wait to read cu_seqlens. If that is unsound, all tokens count as padding and get NaN.
    """
    head_tiles, length = ct.cdiv(dt.shape[2], H), dt.shape[1]
    row, heads = ct.bid(0) // head_tiles, ct.bid(0) % head_tiles
    is_sound, number = rises(cu_seqlens, length), request_of(cu_seqlens, row)
    begin, end = span_of(cu_seqlens, number)
    first = ct.where(is_sound, begin + (row - begin // L - number) * L, row * L)
    end = ct.where(is_sound, end, 0)
    if ct.bid(0) == 0:
        ct.scatter(sound, 0, is_sound.astype(ct.int32))
    if SPANS and heads == 0:
        side = ct.arange(2, dtype=ct.int32)
        ct.scatter(spans, (row, side), ct.where(side == 0, first, end))

    if first < end:
        place = steps.place_of(0, first, heads, L, H)
        step, g = steps.steps_and_sums(dt, A, dt_bias, low, high, place, end, None, BIAS, SOFTPLUS)
        store_tokens(tokens, row, heads, step, g, None)
    elif (first < length) & (~is_sound | (number == cu_seqlens.shape[0] - 1)):
        token, filling = first + ct.arange(L, dtype=ct.int32)[:, None], ct.where(is_sound, 0.0, math.nan)
        for head in range(heads * H, min(heads * H + H, dt.shape[2])):
            for channel in range(0, y.shape[3], FILLED):
                write(y, (0, token, head, channel + columns((L, FILLED), 8)), filling, True)


@ct.kernel
def request_gains(
    cu_seqlens: ct.Array, sound: ct.Array, pool: ct.Array, slots: ct.Array, has_state: ct.Array, given: ct.Array,
    INDEXED: Bool, CHOSEN: Bool, GIVEN: Bool, gains: ct.Array, carries: ct.Array, windows: int, span: int,
    x: ct.Array, B: ct.Array, tokens: ct.Array, bounds: ct.Array, P: Int, N: Int,
) -> None:  # fmt: skip
    """What each window's segment does to a state."""
    requests = (cu_seqlens, sound, pool, slots, has_state, given, INDEXED, CHOSEN, GIVEN)
    window, head, p, n = place_of(x, P, ct.cdiv(B.shape[3], N))
    _, begin, _, start, stop, _ = segment = segment_of(requests, window, windows, span, True)
    if start == stop:
        return
    xs, bs, row = x.slice(1, start, stop), B.slice(1, start, stop), first_row(segment)
    gain, carry = gain_and_carry(xs, bs, tokens, bounds, (0, head, p, n), row, 0, span // L, P, N, False, GAIN_LATENCY)
    ct.store(gains, (window, head, p, n), gain.reshape((1, 1, P, N)), allow_tma=False)
    if n == 0 and p == 0:
        ct.store(carries, (window, head), carry, allow_tma=False)
    if start == begin:
        initial = initial_state(requests, segment, (head, p, n), P, N)
        ct.store(gains, (windows + window, head, p, n), initial.reshape((1, 1, P, N)), allow_tma=False)


def count_below(ordered: ct.Array, token: int) -> int:
    low, high = 0, ordered.shape[0]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ct.load(ordered, (middle,), ()) < token else (low, middle)
    return low


@ct.kernel
def checkpoint_states(
    cu_seqlens: ct.Array, sound: ct.Array, pool: ct.Array, slots: ct.Array, has_state: ct.Array, given: ct.Array,
    INDEXED: Bool, CHOSEN: Bool, GIVEN: Bool, gains: ct.Array, carries: ct.Array, windows: int, span: int,
    x: ct.Array, B: ct.Array, tokens: ct.Array, bounds: ct.Array, P: Int, N: Int,
    ordered: ct.Array, order: ct.Array, places: ct.Array, CUT: Bool,
) -> None:  # fmt: skip
    """A walk for the state alone, from one checkpoint's chunk to the next one's. The output does not depend on it."""
    requests = (cu_seqlens, sound, pool, slots, has_state, given, INDEXED, CHOSEN, GIVEN)
    item, head, p, n = place_of(x, P, ct.cdiv(B.shape[3], N))
    _, _, _, start, stop, _ = segment = segment_of(requests, item, windows, span, CUT)
    first, end = count_below(ordered, start), count_below(ordered, stop)
    if first == end:
        return
    state = entering_state(requests, segment, (gains, carries, windows, span), (head, p, n), P, N, CUT)
    xs, bs, row, done = x.slice(1, start, stop), B.slice(1, start, stop), first_row(segment), 0
    group = head // (x.shape[2] // B.shape[2])
    for checkpoint in range(first, end):
        token = ct.load(ordered, (checkpoint,), ()).astype(ct.int32) - start
        chunk = token // L
        gain, carry = gain_and_carry(xs, bs, tokens, bounds, (0, head, p, n), row, done, chunk, P, N, False, 2)
        state, done, values = state * carry + gain, chunk, load_tokens(tokens, row + chunk, head, 0)
        g = line(values, steps.LOG_DECAY)
        g_last, counts = ct.extract(g, (token % L,), (1,)), ct.arange(L, dtype=ct.int32) <= token % L
        weight = ct.where(counts, exp2(g_last - g) * line(values, steps.STEP), 0.0)
        # Other requests will start from this state, so the tokens after it are selected away.
        own_xs = ct.where(counts[:, None], rows(xs, (0, chunk, head, p), L, P, 0), 0.0)
        own_bs = ct.where(counts[:, None], rows(bs, (0, chunk, group, n), L, N, 0), 0.0)
        weighted = unbounded(own_xs.transpose() * weight[None, :], x)
        found = ct.mma(weighted, unbounded(own_bs, x), state * exp2(g_last)[:, None])
        slot = slot_at(places, (ct.load(order, (checkpoint,), ()),), pool, -1)
        if is_in(pool, slot):
            ct.store(pool, (slot, head, p, n), found.astype(pool.dtype)[None, None], allow_tma=False)


@ct.kernel
def walk_requests(
    cu_seqlens: ct.Array, sound: ct.Array, pool: ct.Array, slots: ct.Array, has_state: ct.Array, given: ct.Array,
    INDEXED: Bool, CHOSEN: Bool, GIVEN: Bool, gains: ct.Array, carries: ct.Array, windows: int, span: int,
    x: ct.Array, B: ct.Array, tokens: ct.Array, bounds: ct.Array, P: Int, N: Int,
    C: ct.Array, D: ct.Array, z: ct.Array, partial: ct.Array, y: ct.Array, n: int,
    CUT: Bool, SWAP: Bool, SKIP: Bool, GATE: Bool, ADD: Bool, LATENCY: Int, BULK: Bool,
) -> None:  # fmt: skip
    """One block takes P channels of one head through one segment."""
    requests = (cu_seqlens, sound, pool, slots, has_state, given, INDEXED, CHOSEN, GIVEN)
    item, head, p, _ = place_of(x, P, 1)
    _, _, end, start, stop, (slot, _) = segment = segment_of(requests, item, windows, span, CUT)
    skip = across(skip_weights(D, head, p, P), SWAP) if SKIP else None
    if start == stop:
        return
    state = entering_state(requests, segment, (gains, carries, windows, span), (head, p, n), P, N, CUT)
    carried, row, group = held_as(state, x, SWAP), first_row(segment), head // (x.shape[2] // B.shape[2])
    arrays = (x.slice(1, start, stop), B.slice(1, start, stop), C.slice(1, start, stop), tokens, bounds)
    arrays += (z.slice(1, start, stop) if GATE else z, partial.slice(1, start, stop) if ADD else partial)  # type: ignore[assignment]
    arrays += (y.slice(1, start, stop),)  # type: ignore[assignment]
    options = (False, SWAP, SKIP, GATE, ADD, LATENCY)
    for chunk in range(ct.cdiv(stop - start, L)):
        carried = through_chunk(carried, arrays, (0, chunk, row + chunk, head, group, p, n), skip, P, N, options)

    if (stop == end) & is_in(pool, slot):
        final = oriented(times(carried[0], carried[1]), not SWAP).astype(pool.dtype)
        ct.store(pool, (slot, head, p, n), final[None, None], allow_tma=BULK)
