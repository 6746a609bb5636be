"""Kernel 2 of 3: carry the state across the chunks, and keep its value at the start of each.

    S' = 2^g[last] * S  +  sum over the chunk's s of weight[s] * outer(x[s], B[s])

One block walks one [P, N] tile of one head's state through the whole sequence. The state's gradient G takes the same
walk in REVERSE, with dy for x and C for B, and is kept at the end of each chunk:

    G' = 2^g[last] * G  +  sum over the chunk's t of share[t] * outer(dy[t], C[t])
"""

from dataclasses import dataclass

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.launch import Launch
from mambatile.ssd import finite, scaling
from mambatile.ssd.packing import counted, load_marks, state_share
from mambatile.ssd.problem import ScanProblem, Shape
from mambatile.ssd.scaling import LANES, new_bounds, new_lanes, over, times
from mambatile.ssd.steps import LOG_DECAY, SHARE, WEIGHT
from mambatile.ssd.tiles import Bool, Int, cdiv, fit, hint, operand, optional, oriented, per_token, rows, state_tile
from mambatile.ssd.workspace import Operands, States, Workspace

TAIL = 32  # tokens; no chunk is shorter
Place = tuple[int, int, int, int]  # of a tile: its batch row, its head, and its number along headdim and along dstate


@dataclass(frozen=True)
class StateConfig:
    headdim_tile: int = 64
    dstate_tile: int = 64
    swap: bool = False  # hold the state transposed, so that B is the left operand
    latency: int = 0  # hint on the loads and the store in the loop; 0 gives none
    occupancy: int = 1
    warps: int = 4


@ct.kernel
def fwd_pass_state(
    x: ct.Array, B: ct.Array, tokens: ct.Array, marks: ct.Array, initial: ct.Array,
    of_x: ct.Array, of_B: ct.Array, are_made: ct.Array,
    states: ct.Array, bounds: ct.Array, units: ct.Array, final: ct.Array, chunks: int, per_group: int,
    L: Int, P: Int, N: Int, INITIAL: Bool, PACKED: Bool, REVERSE: Bool, SWAP: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    place = place_of(ct.bid(0), x, B, P, N)
    group = place[1] // per_group
    x, B = finite.either(x, of_x, are_made, PACKED), finite.either(B, of_B, are_made, PACKED)
    state, bound = starting(initial, place, P, N, INITIAL), None
    if x.dtype == ct.float16:  # all tiles of a head's state have one unit
        bound = ct.zeros((1, 1), ct.float32)
        if INITIAL:
            bound = scaling.largest_of_head(initial, place[0], place[1], P, N)
    arrays = (x, B, tokens, marks, states, bounds, units)
    ct.store(final, place, carried(state, bound, place, group, arrays, chunks, REVERSE, L, PACKED, SWAP, LATENCY))


def place_of(block: int, x: ct.Array, B: ct.Array, P: int, N: int) -> Place:
    n_tiles, p_tiles, heads = ct.cdiv(B.shape[3], N), ct.cdiv(x.shape[3], P), x.shape[2]
    n, p = block % n_tiles, block // n_tiles % p_tiles
    row = block // (n_tiles * p_tiles)
    return row // heads, row % heads, p, n


def starting(initial: ct.Array, place: Place, P: int, N: int, INITIAL: bool) -> ct.Tile:
    return state_tile(initial, place, P, N).astype(ct.float32) if INITIAL else ct.zeros((P, N), ct.float32)


def carried(
    state: ct.Tile, bound: "ct.Tile | None", place: Place, group: int, arrays: tuple[ct.Array, ...], chunks: int,
    REVERSE: bool, L: int, PACKED: bool, SWAP: bool, LATENCY: int,
) -> ct.Tile:  # fmt: skip
    """Return a tile of the state as it is after the last chunk."""
    x, B, tokens, marks, states, bounds, units = arrays
    batch, head, p, n = place
    P, N = state.shape
    state, n_tiles = oriented(state, SWAP), ct.cdiv(B.shape[3], N)

    for turn in range(chunks):
        chunk = chunks - 1 - turn if REVERSE else turn
        unit = None if bound is None else scaling.unit_for(bound)
        kept = oriented(over(state, unit).astype(states.dtype), SWAP).reshape((1, 1, P, N))
        ct.store(states, (batch * chunks + chunk, head, p, n), kept, latency=hint(min(LATENCY, 2)))

        xs = rows(x, (batch, chunk, head, p), L, P, LATENCY)
        bs = rows(B, (batch, chunk, group, n), L, N, LATENCY)
        share = per_token(tokens, (batch, head, SHARE if REVERSE else WEIGHT, chunk), L, LATENCY)
        # A short row arrives by TMA with the other tiles. A single number would take a slower road.
        tail = per_token(tokens, (batch, head, LOG_DECAY, (chunk + 1) * (L // TAIL) - 1), TAIL, LATENCY)
        restarts = ct.extract(load_marks(marks, batch * chunks + chunk, L, LATENCY), (L - 1,), (1,)) if PACKED else None
        carry = state_share(ct.extract(tail, (TAIL - 1,), (1,)), restarts)

        of_weighted, _, gained = scaling.bounds_of(bounds, x, batch * chunks + chunk, head, LATENCY)
        if unit is not None:  # each block has a copy of its own, since a masked store would serialise the matmuls
            ct.store(units, (batch * chunks + chunk, head, p * n_tiles + n), ct.broadcast_to(unit, (1, 1, LANES)))
            bound = counted(bound * carry[:, None], carry[:, None], PACKED) + gained

        left, right = (bs, xs) if SWAP else (xs, bs)
        left = operand(left.transpose() * over(share[None, :], of_weighted), x)
        # Summed apart from the state, the matmul does not wait for the last chunk's.
        gain = ct.mma(left, operand(right, x), ct.zeros(state.shape, ct.float32))
        state = counted(state * carry[:, None], carry[:, None], PACKED) + times(gain, of_weighted)

    return oriented(state, SWAP).reshape((1, 1, P, N))


def allocate(shape: Shape, operands: Operands, work: Workspace, config: StateConfig) -> States:
    x, (P, N) = operands.x, tile_of(shape, config)
    values = x.new_empty((shape.batch * work.chunks, shape.heads, shape.headdim, shape.dstate))
    copies = cdiv(shape.headdim, P) * cdiv(shape.dstate, N)
    return States(
        values,
        new_bounds(x, len(values), work.chunk, work.marks is not None),
        new_lanes(x, len(values), copies * LANES),
    )


def launches(
    problem: ScanProblem, operands: Operands, work: Workspace, states: States, final: Tensor, config: StateConfig
) -> list[Launch]:
    shape, weighing = problem.shape, work.weighing(operands.reverse, config.swap)
    bounding = scaling.launches(*operands[:3], problem.A, weighing, states.bounds)
    (P, N), blocks = tile_of(shape, config), count_blocks(shape, config)
    marks, initial = optional(work.marks), optional(operands.initial)
    inputs = (operands.x, operands.B, work.tokens, marks, initial, *finite.arguments(operands.copies))
    arrays = (*inputs, *map(optional, states), final)
    options = (operands.initial is not None, work.marks is not None, operands.reverse, config.swap, config.latency)
    arguments = (*arrays, work.chunks, shape.heads // shape.groups, work.chunk, P, N, *options)
    return [*bounding, Launch(fwd_pass_state, (blocks,), arguments, config.occupancy, config.warps)]


def tile_of(shape: Shape, config: StateConfig) -> tuple[int, int]:
    return fit(config.headdim_tile, shape.headdim), fit(config.dstate_tile, shape.dstate)


def count_blocks(shape: Shape, config: StateConfig) -> int:
    P, N = tile_of(shape, config)
    return shape.batch * shape.heads * cdiv(shape.headdim, P) * cdiv(shape.dstate, N)
