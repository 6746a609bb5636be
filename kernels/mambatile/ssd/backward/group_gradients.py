"""The gradients of B and C. With S the state at the chunk's start and G the gradient of the one at its end:

    dC[t] = sum over s of dscores[t, s] B[s]  +  sum over the heads of share[t]  * (dy[t] S)
    dB[s] = sum over t of dscores[t, s] C[t]  +  sum over the heads of weight[s] * (x[s] G)

One block takes N columns of one chunk through a run of heads. It leaves three sums for each head's steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cuda.tile as ct
import torch
from torch import Tensor

from mambatile.runtime.launch import Launch
from mambatile.ssd import finite
from mambatile.ssd.backward.runs import heads_of
from mambatile.ssd.packing import counted
from mambatile.ssd.problem import ScanProblem
from mambatile.ssd.scaling import Unit, stored_unit, times
from mambatile.ssd.steps import SHARE, WEIGHT
from mambatile.ssd.tiles import Bool, Int, cdiv, fit, operand, optional, per_token, rows, state_tile, unbounded
from mambatile.ssd.workspace import States, Workspace

READ = 0  # [t]: dy[t] . S C[t]
WRITTEN = 1  # [s]: x[s] . G B[s]
CARRIED = 2  # in parts that belong to no token: the sum of S * G


@dataclass(frozen=True)
class GroupConfig:
    headdim_tile: int = 64
    dstate_tile: int = 64
    latency: int = 3  # hint on the loads in the loop; 0 gives none
    occupancy: int = 1
    warps: int = 8


class Walk(NamedTuple):
    """What is left of a walk in either direction."""

    states: States
    copies: finite.Copies | None


class Groups(NamedTuple):
    dB: Tensor  # [batch, token, run, dstate]; in float32 if a group has several runs
    dC: Tensor
    sums: Tensor  # [batch * chunk, head, tile of columns, READ to CARRIED, token in the chunk]


def store_sum(sums: ct.Array, index: tuple[int, int, int, int], tile: ct.Tile, unit: Unit, dunit: Unit) -> None:
    row, head, n, line = index
    total = times(times(ct.sum(tile, axis=1)[None, None, None, None], unit), dunit)
    ct.store(sums, (row, head, n, line, 0), total, allow_tma=False)


@ct.kernel
def group_gradients(
    dy: ct.Array, x: ct.Array, B: ct.Array, C: ct.Array, tokens: ct.Array,
    of_B: ct.Array, B_is_made: ct.Array, of_C: ct.Array, C_is_made: ct.Array,
    states: ct.Array, units: ct.Array, dstates: ct.Array, dunits: ct.Array,
    dscores: ct.Array, dB: ct.Array, dC: ct.Array, sums: ct.Array, chunks: int, runs: int,
    L: Int, P: Int, P_TILES: Int, N: Int, PACKED: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    n_tiles = ct.cdiv(B.shape[3], N)
    n, run, row = ct.bid(0) % n_tiles, ct.bid(0) // n_tiles % runs, ct.bid(0) // (n_tiles * runs)
    batch, chunk = row // chunks, row % chunks
    group, first, stop = heads_of(run, runs, x, B)
    B, C = finite.either(B, of_B, B_is_made, PACKED), finite.either(C, of_C, C_is_made, PACKED)

    bs, cs = rows(B, (batch, chunk, group, n), L, N, 0), rows(C, (batch, chunk, group, n), L, N, 0)
    scores = unbounded(ct.load(dscores, (row, run, 0, 0), (1, 1, L, L)).reshape((L, L)), x)
    dcs = ct.mma(scores, unbounded(bs, x), ct.zeros((L, N), ct.float32))
    dbs = ct.mma(scores.transpose(), unbounded(cs, x), ct.zeros((L, N), ct.float32))

    for head in range(first, stop):
        read, written = ct.zeros((L, N), ct.float32), ct.zeros((L, N), ct.float32)
        carried = ct.zeros((P, N), ct.float32)
        for p in range(P_TILES):
            state = state_tile(states, (row, head, p, n), P, N, LATENCY)
            dstate = state_tile(dstates, (row, head, p, n), P, N, LATENCY)
            read = ct.mma(operand(rows(dy, (batch, chunk, head, p), L, P, LATENCY), dy), operand(state, dy), read)
            written = ct.mma(operand(rows(x, (batch, chunk, head, p), L, P, LATENCY), dy), operand(dstate, dy), written)
            carried = carried + state.astype(ct.float32) * dstate.astype(ct.float32)
        unit, dunit = stored_unit(units, states, row, head, LATENCY), stored_unit(dunits, dstates, row, head, LATENCY)
        share = per_token(tokens, (batch, head, SHARE, chunk), L, LATENCY)[:, None]
        dcs = dcs + counted(read * times(share, unit), share, PACKED)
        weight = per_token(tokens, (batch, head, WEIGHT, chunk), L, LATENCY)[:, None]
        dbs = dbs + counted(written * times(weight, dunit), weight, PACKED)
        store_sum(sums, (row, head, n, READ), read * cs, unit, None)
        store_sum(sums, (row, head, n, WRITTEN), written * bs, None, dunit)
        store_sum(sums, (row, head, n, CARRIED), carried.reshape((L, P * N // L)), unit, dunit)

    ct.store(dB, (batch, chunk, run, n), dbs.astype(dB.dtype).reshape((1, L, 1, N)))
    ct.store(dC, (batch, chunk, run, n), dcs.astype(dC.dtype).reshape((1, L, 1, N)))


def allocate(problem: ScanProblem, work: Workspace, dB: Tensor, dC: Tensor, runs: int, config: GroupConfig) -> Groups:
    x, (batch, length, heads, groups, _, dstate, *_) = problem.x, problem.shape
    if runs > groups:
        dB, dC = (x.new_empty((batch, length, runs, dstate), dtype=torch.float32) for _ in range(2))
    n_tiles = cdiv(dstate, fit(config.dstate_tile, dstate))
    return Groups(dB, dC, x.new_empty((batch * work.chunks, heads, n_tiles, 3, work.chunk), dtype=torch.float32))


def launch(
    problem: ScanProblem, dy: Tensor, work: Workspace, given: tuple[Walk, Walk, Tensor], groups: Groups,
    config: GroupConfig,
) -> Launch:  # fmt: skip
    """Given the states, their gradients and the scores'."""
    shape, runs = problem.shape, groups.dB.shape[2]
    P, N = fit(config.headdim_tile, shape.headdim), fit(config.dstate_tile, shape.dstate)
    states = [optional(array) for each in given[:2] for array in (each.states.values, each.states.units)]
    copies = [array for each in given[:2] for array in finite.arguments(each.copies)[1:]]
    arrays = (dy, problem.x, problem.B, problem.C, work.tokens, *copies, *states, given[2], *groups)
    sizes = (work.chunks, runs, work.chunk, P, cdiv(shape.headdim, P), N)
    arguments = (*arrays, *sizes, work.marks is not None, config.latency)
    blocks = shape.batch * work.chunks * runs * cdiv(shape.dstate, N)
    return Launch(group_gradients, (blocks,), arguments, config.occupancy, config.warps)
