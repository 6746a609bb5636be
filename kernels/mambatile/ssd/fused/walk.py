"""The walk. A block takes P channels of one head through one segment, chunk by chunk, with the state S in registers:

    y[t] = (2^g[t] * S C[t]  +  sum over s <= t of 2^(g[t] - g[s]) (C[t] . B[s]) d[s] x[s]  +  D x[t]) * silu(z[t])
    S'   = 2^g[last] * S  +  sum over s of weight[s] * outer(x[s], B[s])

With SWAP the channels run down the rows: y is [P, L] and S is [P, N], a left operand that never leaves the registers.
Without it both are transposed. Before the gate, y is a sum over the state's columns, so a state that is too wide for
the registers is walked in parts of N columns, each adding to what the last one left.
"""

from dataclasses import dataclass

import cuda.tile as ct

from mambatile.runtime.requests import count_ended
from mambatile.ssd import finite, tiles
from mambatile.ssd.fused.segment_states import chained, gain_and_carry
from mambatile.ssd.fused.segments import first_chunk
from mambatile.ssd.fused.workspace import L, carry_of, line, load_tokens, shares
from mambatile.ssd.packing import counted
from mambatile.ssd.scaling import SHARES, STEPS, UNITS, Unit, bounds_of, largest, over, sequence_line, times, unit_for
from mambatile.ssd.steps import LOG_DECAY, MARK, STEP, WEIGHT
from mambatile.ssd.tiles import Bool, Int, across, add_dots, by_token, exact, operand, oriented, rows, state_at

CATCH_UP_LATENCY = 4
# How the walk keeps, for `sequence_states`, the state that enters a sequence's last chunk. The compiler gives a lone
# block warp specialisation, which spills in nested loops; a block that shares its SM is slowed by a branch.
NOT_AT_ALL, IN_A_BRANCH, AT_A_STOP = range(3)


@dataclass(frozen=True)
class WalkConfig:
    headdim_tile: int = 64
    dstate_tile: int = 128
    swap: bool = False
    latency: int = 2  # hint on the loads in the loop; 0 gives none
    occupancy: int = 1
    warps: int = 4
    bulk_states: bool = True  # TMA for the states before and after the loop: quick, but they may slow the loop


Held = tuple[ct.Tile, Unit, Unit]  # a state; in float16 its unit, which is the last weighted x's, and a bound on it
Options = tuple[bool, bool, bool, bool, bool, int]  # PACKED, SWAP, SKIP, GATE, ADD, LATENCY


def held_as(state: ct.Tile, x: ct.Array, SWAP: bool) -> Held:
    """From a [P, N] state to what `through_chunk` carries."""
    state = oriented(state, not SWAP)
    unit, bound = (ct.full((1, 1), 1.0, ct.float32), largest(state)) if x.dtype == ct.float16 else (None, None)
    return state, unit, bound


def advanced(
    carried: ct.Tile, values: ct.Tile, xs: ct.Tile, bs: ct.Tile, x: ct.Array, unit: Unit, SWAP: bool
) -> ct.Tile:
    weighted, bs = operand(xs * over(across(line(values, WEIGHT), not SWAP), unit), x), operand(bs, x)
    left, right = (weighted, bs) if SWAP else (bs.transpose(), weighted)
    return ct.mma(left, right, carried)


def mixing(
    values: ct.Tile, bs: ct.Tile, cs: ct.Tile, unit: Unit, own: ct.Tile | None, PACKED: bool, SWAP: bool
) -> ct.Tile:
    """[t, s] = what x[s] adds to y[t]. The steps are in one `unit`, or are those in each sequence's `own`."""
    scores = add_dots(ct.zeros((L, L), ct.float32), exact(cs), exact(bs), SWAP)
    mask = tiles.reaches(line(values, MARK) if PACKED else None, L, SWAP)
    decayed = tiles.decayed(scores, line(values, LOG_DECAY), mask, PACKED, SWAP)
    steps = over(across(line(values, STEP), SWAP), unit) if own is None else across(own, SWAP)
    return tiles.kept(decayed * steps, mask, PACKED)


def through_chunk(
    carried: Held, arrays: tuple[ct.Array, ...], index: tuple[int, ...], skip: ct.Tile | None, P: int, N: int,
    options: Options,
) -> Held:  # fmt: skip
    """Write one chunk's output, and return the state after it."""
    (state, held, bound), (x, B, C, tokens, bounds, z, partial, y) = carried, arrays
    (batch, chunk, row, head, group, p, n), (PACKED, SWAP, SKIP, GATE, ADD, LATENCY) = index, options
    # Before the last matmul, the skip term crashes tileiras 13.4 if unswapped, and needs a unit if packed.
    late = x.dtype == ct.float16 and (PACKED or not SWAP)

    place = (batch, chunk, head, p)
    xs = oriented(rows(x, place, L, P, LATENCY), SWAP)
    bs, cs = rows(B, (batch, chunk, group, n), L, N, LATENCY), rows(C, (batch, chunk, group, n), L, N, LATENCY)
    values = load_tokens(tokens, row, head, LATENCY)
    of_weighted, of_mix, gained = bounds_of(bounds, x, row, head, LATENCY)
    # `values` is first read after two matmuls. The order stays as written, and an earlier wait for it costs 5%.
    steps, share, of_share = None, None, of_mix
    if PACKED and x.dtype == ct.float16:
        steps, of_share = sequence_line(bounds, row, head, STEPS, L, LATENCY), None
        share = sequence_line(bounds, row, head, SHARES, L, LATENCY)
        of_mix = by_token(sequence_line(bounds, row, head, UNITS, L, LATENCY), SWAP)
    of_state = None if bound is None else unit_for(bound)

    out = ct.zeros((P, L) if SWAP else (L, P), ct.float32)
    out = add_dots(out, operand(cs, x), oriented(operand(times(state, over(held, of_state)), x), not SWAP), SWAP)
    mix = operand(mixing(values, bs, cs, of_mix, steps, PACKED, SWAP), x)
    carry = carry_of(values, PACKED)
    state = counted(state * times(carry, over(held, of_weighted)), carry, PACKED)
    state = advanced(state, values, xs, bs, x, of_weighted, SWAP)
    bound = None if bound is None else counted(bound * carry, carry, PACKED) + gained

    share = by_token(shares(values, PACKED) if share is None else share, SWAP)
    out = counted(out * times(share, over(of_state, of_share)), share, PACKED)
    if SKIP and not late:
        out = out + xs * over(skip, of_mix)
    if ADD:
        out = out + over(oriented(rows(partial, place, L, P, LATENCY), SWAP), of_mix)
    out = times(ct.mma(operand(xs, x), mix, out) if SWAP else ct.mma(mix, operand(xs, x), out), of_mix)
    if SKIP and late:
        out = out + xs * skip
    if GATE:
        out = tiles.gated(out, oriented(rows(z, place, L, P, LATENCY), SWAP))
    ct.store(y, place, oriented(out.astype(y.dtype), SWAP).reshape((1, L, 1, P)))
    return state, of_weighted, bound


def last_chunk(cu_seqlens: ct.Array, number: int) -> int:
    end: int = (ct.load(cu_seqlens, (number + 1,), ()) - 1).astype(ct.int32)
    return end // L


def next_ending(cu_seqlens: ct.Array, chunk: int) -> tuple[int, int]:
    """The first sequence to end in this chunk or a later one, and its chunk. If there is none, a chunk that is past."""
    number = count_ended(cu_seqlens, chunk * L)
    return number, last_chunk(cu_seqlens, min(number, cu_seqlens.shape[0] - 2))


def keep(entering: ct.Array, number: int, own: tuple[int, int, int, int], state: ct.Tile, SWAP: bool) -> None:
    _, head, p, n = own
    ct.store(entering, (number, head, p, n) if SWAP else (number, head, n, p), state.astype(entering.dtype)[None, None])


@ct.kernel
def walk(
    x: ct.Array, B: ct.Array, C: ct.Array, initial: ct.Array, tokens: ct.Array, bounds: ct.Array, cu_seqlens: ct.Array,
    of_x: ct.Array, of_B: ct.Array, are_made: ct.Array,
    entering: ct.Array, final: ct.Array, gains: ct.Array, carries: ct.Array, segments: int, skew: int, P: Int, N: Int,
    INITIAL: Bool, PACKED: Bool, KEEP: Int, CHAIN: Bool, CATCH_UP: Bool, SWAP: Bool, LATENCY: Int, BULK: Bool,
    D: ct.Array, z: ct.Array, partial: ct.Array, y: ct.Array, n: int, SKIP: Bool, GATE: Bool, ADD: Bool, first: int,
) -> None:  # fmt: skip
    item, p_tiles, heads, chunks = first + ct.bid(0), ct.cdiv(x.shape[3], P), x.shape[2], ct.cdiv(x.shape[1], L)
    p, head, rest = item % p_tiles, item // p_tiles % heads, item // (p_tiles * heads)
    batch, segment, group = rest % x.shape[0], rest // x.shape[0], head // (heads // B.shape[2])
    begin, end = first_chunk(segment, chunks, segments, skew), first_chunk(segment + 1, chunks, segments, skew)
    own, x, B = (batch, head, p, n), finite.either(x, of_x, are_made, PACKED), finite.either(B, of_B, are_made, PACKED)

    state = state_at(initial, own, P, N) if INITIAL else ct.zeros((P, N), ct.float32)
    if CHAIN:
        state = chained(state, gains, carries, own, x.shape[0], segment, PACKED, BULK)
    elif CATCH_UP:
        gain, carry = gain_and_carry(
            x, B, tokens, bounds, own, batch * chunks, 0, begin, P, N, PACKED, CATCH_UP_LATENCY
        )
        state = counted(state * carry, carry, PACKED) + gain
    elif segment > 0:  # a relay
        state = state_at(final, own, P, N)
    carried = held_as(state, x, SWAP)
    skip = across(tiles.skip_weights(D, head, p, P), SWAP) if SKIP else None
    arrays, options = (x, B, C, tokens, bounds, z, partial, y), (PACKED, SWAP, SKIP, GATE, ADD, LATENCY)

    number, due = next_ending(cu_seqlens, begin) if KEEP else (0, 0)
    stops = count_ended(cu_seqlens, end * L) - number if KEEP == AT_A_STOP else 0
    for turn in range(stops + 1):
        stop = end
        if KEEP == AT_A_STOP and turn < stops:
            stop = min(max(last_chunk(cu_seqlens, number + turn), begin), end)

        for chunk in range(begin, stop):
            entered, index = times(carried[0], carried[1]), (batch, chunk, batch * chunks + chunk, head, group, p, n)
            carried = through_chunk(carried, arrays, index, skip, P, N, options)
            if KEEP == IN_A_BRANCH and chunk == due:
                keep(entering, number, own, entered, SWAP)
                number, due = next_ending(cu_seqlens, chunk + 1)

        begin = stop
        if KEEP == AT_A_STOP and turn < stops:
            keep(entering, number + turn, own, times(carried[0], carried[1]), SWAP)

    if not (CHAIN or CATCH_UP) or segment == segments - 1:
        ct.store(final, own, oriented(times(carried[0], carried[1]), not SWAP)[None, None], allow_tma=BULK)
