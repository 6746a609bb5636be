"""float16 matmuls that keep float32's range.

x, B and C are float16 already. The other operands are a state, the mixing weights and the weighted x, and each can pass
65504 while the output fits. So each is counted in a unit, a power of two that puts a bound on it just under 2^15. For
one chunk of one head, with X[s] a token's largest |x|, and |B[s]| and |C[t]| the norms of its rows:

    weighted x     <=  max of X[s] * |weight[s]|          or of |B[s]|, where swapped operands weigh B in x's place
    mixing weights <=  max of |C[t]| * |B[s]| * |d[s]|    times the most that a state can grow within the chunk
    next state     <=  carry * the bound on this one  +  sum of X[s] * |B[s]| * |weight[s]|

Two kernels find these before the matmuls start, so that no loop has a reduction. A value keeps all its digits down to
2^-28 of its bound. In a packed row each sequence of a chunk has its own unit for the mixing weights.
In the other dtypes every unit is None.
"""

import math
from typing import TypeAlias

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.activations import LOG2E
from mambatile.runtime.launch import Launch
from mambatile.runtime.streaming import columns, read
from mambatile.ssd.finite import has_restart
from mambatile.ssd.packing import running_max, state_share
from mambatile.ssd.steps import LOG_DECAY, MARK, SHARE, STEP, WEIGHT, Weighing
from mambatile.ssd.tiles import Bool, Int, cdiv, exp2, fit, hint, optional, state_at

LANES = 32  # of each chunk and head: a short row arrives by TMA with the tiles, a single number by a slower road
WEIGHTED, MIXING, GAIN = range(3)  # two units, and a bound
STEPS, SHARES, UNITS = range(1, 4)  # in a packed row, the lines of L values that follow the lanes
LEAST_BOUND = 2.0**-36  # so that no state overflows float32 in the unit of a chunk of zeros
LARGEST = 65504.0  # for which an infinity counts, so that it spoils no other channel's unit
EXPONENT = 0x7F800000
Unit: TypeAlias = "ct.Tile | None"  # [1, 1]


def unit_for(bound: ct.Tile) -> ct.Tile:
    return ct.bitcast(ct.bitcast(ct.maximum(bound, LEAST_BOUND), ct.int32) & EXPONENT, ct.float32) * 2.0**-14


def times(tile: ct.Tile, unit: Unit) -> ct.Tile:
    return tile if unit is None else tile * unit


def over(tile: ct.Tile, unit: Unit) -> ct.Tile:
    """The approximate reciprocal of a power of two is exact."""
    return tile if unit is None else tile * ct.truediv(1.0, unit, rounding_mode=ct.RoundingMode.APPROX)


def largest(tile: ct.Tile) -> ct.Tile:
    """[1, 1]: of its finite sizes."""
    return ct.max(ct.where(ct.abs(tile) < math.inf, ct.abs(tile), 0.0), keepdims=True)


def lanes_of(array: ct.Array, row: int, head: int, latency: int) -> ct.Tile:
    return ct.load(array, (row, head, 0), (1, 1, LANES), latency=hint(latency)).reshape((1, LANES))


def lane(lanes: ct.Tile, index: int) -> ct.Tile:
    return ct.extract(lanes, (0, index), (1, 1))


def bounds_of(bounds: ct.Array, x: ct.Array, row: int, head: int, latency: int) -> tuple[Unit, Unit, Unit]:
    """The units of the weighted x and of the mixing weights, and the bound on what the chunk adds to the state."""
    if x.dtype != ct.float16:
        return None, None, None
    lanes = lanes_of(bounds, row, head, latency)
    return lane(lanes, WEIGHTED), lane(lanes, MIXING), lane(lanes, GAIN)


def sequence_line(bounds: ct.Array, row: int, head: int, index: int, L: int, latency: int) -> ct.Tile:
    """[L], from `sequence_units`."""
    return ct.load(bounds, (row, head, index), (1, 1, L), latency=hint(latency)).reshape((L,))


def stored_unit(units: ct.Array, states: ct.Array, row: int, head: int, latency: int) -> Unit:
    """The unit of a state that `fwd_pass_state` has stored."""
    return lane(lanes_of(units, row, head, latency), 0) if states.dtype == ct.float16 else None


def largest_of_head(states: ct.Array, batch: int, head: int, P: int, N: int) -> ct.Tile:
    found = ct.zeros((1, 1), ct.float32)
    for p in range(ct.cdiv(states.shape[2], P)):
        for n in range(ct.cdiv(states.shape[3], N)):
            found = ct.maximum(found, largest(state_at(states, (batch, head, p, n), P, N)))
    return found


def tokens_of(spans: ct.Array, row: int, chunks: int, within: ct.Tile, L: int, SPANS: bool) -> ct.Tile:
    """A chunk's tokens: on the fixed grid, or between its two `spans`, past which they lie outside every array."""
    token = (ct.gather(spans, (row, 0)) if SPANS else row % chunks * L) + within
    return ct.where(token < ct.gather(spans, (row, 1)), token, -1) if SPANS else token


@ct.kernel
def group_norms(
    B: ct.Array, C: ct.Array, norms: ct.Array, chunks: int, spans: ct.Array, L: Int, N: Int, N_TILES: Int, SPANS: Bool
) -> None:
    side, group, row = ct.bid(0) % 2, ct.bid(0) // 2 % B.shape[2], ct.bid(0) // (2 * B.shape[2])
    within, squares = ct.arange(L, dtype=ct.int32)[:, None], ct.zeros((L, 1), ct.float32)
    token = tokens_of(spans, row, chunks, within, L, SPANS)
    for n in range(N_TILES):
        at = (row // chunks, token, group, n * N + columns((L, N), 8))
        values = read(B, at, True) if side == 0 else read(C, at, True)
        squares = squares + ct.sum(values * values, 1, keepdims=True)
    ct.scatter(norms, (row, group, side, within), ct.sqrt(ct.minimum(squares, LARGEST**2 * N * N_TILES)))


@ct.kernel
def operand_bounds(
    x: ct.Array, A: ct.Array, tokens: ct.Array, norms: ct.Array, bounds: ct.Array, chunks: int, per_group: int,
    spans: ct.Array, H: Int, L: Int, P: Int, P_TILES: Int, WEIGHTS: Int, BY_ROW: Bool, WEIGHS_B: Bool,
    SPANS: Bool,
) -> None:  # fmt: skip
    """One block takes one chunk of H heads."""
    head_tiles = ct.cdiv(x.shape[2], H)
    row, head = ct.bid(0) // head_tiles, ct.bid(0) % head_tiles * H + ct.arange(H, dtype=ct.int32)[:, None]
    batch, within, group = row // chunks, ct.arange(L, dtype=ct.int32)[None, :], head // per_group
    token, X = tokens_of(spans, row, chunks, within, L, SPANS), ct.zeros((H, L), ct.float32)
    for p in range(P_TILES):
        xs = read(x, (batch, token[:, :, None], head[:, :, None], p * P + columns((H, L, P), 8)), True)
        X = ct.maximum(X, ct.max(ct.abs(xs), 2))
    X, first, place = ct.minimum(X, LARGEST), row if BY_ROW else batch, within if BY_ROW else token
    g, step = ct.gather(tokens, (first, head, LOG_DECAY, place)), ct.gather(tokens, (first, head, STEP, place))
    weight = ct.abs(ct.gather(tokens, (first, head, WEIGHTS, place)))
    of_B, of_C = ct.gather(norms, (row, group, 0, within)), ct.gather(norms, (row, group, 1, within))
    if WEIGHTS == SHARE:  # in reverse, d goes with the token that gets the output
        mixing = by_head(of_C * ct.abs(step)) * by_head(of_B)
    else:
        mixing = by_head(of_B * ct.abs(step)) * by_head(of_C)

    rise = ct.sum(ct.maximum(step * (read(A, (head,), True) * LOG2E), 0.0), 1, keepdims=True)
    mixing, index = mixing * exp2(ct.minimum(rise, by_head(g) + by_head(-g))), ct.arange(LANES, dtype=ct.int32)[None, :]
    units = unit_for(ct.where(index == WEIGHTED, by_head((of_B if WEIGHS_B else X) * weight), mixing))
    gain = ct.sum(X * of_B * weight, 1, keepdims=True)
    ct.scatter(bounds, (row, head, index), ct.where(index == GAIN, gain, units))


@ct.kernel
def sequence_units(
    tokens: ct.Array, marks: ct.Array, norms: ct.Array, bounds: ct.Array, chunks: int, per_group: int,
    H: Int, L: Int, BY_ROW: Bool, REVERSE: Bool,
) -> None:  # fmt: skip
    """Each packed token's unit of the mixing weights, and in that unit its d and the factor of its state's term."""
    head_tiles, within = ct.cdiv(bounds.shape[1], H), ct.arange(L, dtype=ct.int32)[None, :]
    row, head = ct.bid(0) // head_tiles, ct.bid(0) % head_tiles * H + ct.arange(H, dtype=ct.int32)[:, None]
    first, place = (row, within) if BY_ROW else (row // chunks, row % chunks * L + within)
    g, step = ct.gather(tokens, (first, head, LOG_DECAY, place)), ct.gather(tokens, (first, head, STEP, place))
    marked = ct.gather(tokens, (row, 0, MARK, within)) if BY_ROW else ct.gather(marks, (row, within))
    sequence, unit = (
        marked.astype(ct.int32).reshape((L,)),
        ct.broadcast_to(ct.gather(bounds, (row, head, MIXING)), (H, L)),
    )
    share = ct.gather(tokens, (first, head, WEIGHT, place)) if REVERSE else state_share(g, sequence[None, :])
    if has_restart(tokens, marks, row, L, BY_ROW):
        of_B, of_C = (
            ct.gather(norms, (row, head // per_group, 0, within)),
            ct.gather(norms, (row, head // per_group, 1, within)),
        )
        own, others, back = (of_C * ct.abs(step), of_B, g) if REVERSE else (of_C, of_B * ct.abs(step), -g)
        mixing = own * running_max(others, sequence, REVERSE) * exp2(running_max(back, sequence, REVERSE) - back)
        unit = unit_for(running_max(running_max(mixing, sequence, False), sequence, True))
    lines = ((STEPS, over(step, unit)), (SHARES, over(share, unit)), (UNITS, unit))
    for line, values in ct.static_iter(lines):
        ct.scatter(bounds, (row, head, line * L + within), values)


def by_head(values: ct.Tile) -> ct.Tile:
    return ct.max(values, 1, keepdims=True)


def new_lanes(x: Tensor, rows: int, width: int) -> Tensor | None:
    """Return an array of bounds or of units for so many chunks, if this x needs one."""
    if x.dtype != torch.float16:
        return None
    # Never a size that 16 divides, for which cuTile would compile anew.
    return x.new_empty((rows | 1, x.shape[2], width), dtype=torch.float32)


def new_bounds(x: Tensor, rows: int, chunk: int, packed: bool) -> Tensor | None:
    return new_lanes(x, rows, 4 * chunk if packed else LANES)


def launches(x: Tensor, B: Tensor, C: Tensor, A: Tensor, how: Weighing, bounds: Tensor | None) -> list[Launch]:
    if bounds is None:
        return []
    (batch, length, heads, headdim), (groups, dstate), L = x.shape, B.shape[2:], how.chunk
    chunks, spans, has_spans = (
        cdiv(length, L) if how.spans is None else len(how.spans),
        optional(how.spans),
        how.spans is not None,
    )
    H, P, N = max(1, 256 // L), fit(64, headdim), fit(64, dstate)
    norms = bounds.new_empty((len(bounds), groups, 2, L))
    arrays = (x, A, how.tokens, norms, bounds, chunks, heads // groups, spans)
    sizes = (H, L, P, cdiv(headdim, P), how.weights, how.by_row, how.weighs_B, has_spans)
    own = (
        how.tokens,
        optional(how.marks),
        norms,
        bounds,
        chunks,
        heads // groups,
        2 * H,
        L,
        how.by_row,
        how.weights == SHARE,
    )
    return [
        Launch(
            group_norms, (batch * chunks * groups * 2,), (B, C, norms, chunks, spans, L, N, cdiv(dstate, N), has_spans)
        ),
        Launch(operand_bounds, (batch * chunks * cdiv(heads, H),), (*arrays, *sizes)),
        *[Launch(sequence_units, (batch * chunks * cdiv(heads, 2 * H),), own, 8)] * how.packed,
    ]
