"""`fwd_pass_state` and its reverse in one launch, in bfloat16.

A walk is serial, and takes nearly as long on a wide tile as on a narrow one. Side by side, the two fill the GPU with
tiles twice as wide, or share their last wave of blocks.

Each has a loop of its own. One loop over either's arrays is no quicker, and makes the compiler write TMA descriptors on
the GPU, at which compute-sanitizer stops.
"""

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd.fwd_pass_state import StateConfig, carried, count_blocks, place_of, starting, tile_of
from mambatile.ssd.problem import ScanProblem, Shape
from mambatile.ssd.tiles import Bool, Int, optional
from mambatile.ssd.workspace import Operands, States, Workspace


@ct.kernel
def both_walks(
    x: ct.Array, B: ct.Array, initial: ct.Array, dy: ct.Array, C: ct.Array, dfinal: ct.Array,
    tokens: ct.Array, states: ct.Array, dstates: ct.Array, dinitial: ct.Array, chunks: int, per_group: int,
    L: Int, P: Int, N: Int, INITIAL: Bool, DFINAL: Bool, SWAP: Bool, LATENCY: Int,
) -> None:  # fmt: skip
    blocks = ct.num_blocks(0) // 2
    place = place_of(ct.bid(0) % blocks, x, B, P, N)
    if ct.bid(0) < blocks:
        state, arrays = starting(initial, place, P, N, INITIAL), (x, B, tokens, 0, states, 0, 0)
        carried(state, None, place, place[1] // per_group, arrays, chunks, False, L, False, SWAP, LATENCY)
    else:
        dstate, others = starting(dfinal, place, P, N, DFINAL), (dy, C, tokens, 0, dstates, 0, 0)
        dstate = carried(dstate, None, place, place[1] // per_group, others, chunks, True, L, False, SWAP, LATENCY)
        ct.store(dinitial, place, dstate)


def serves(problem: ScanProblem, gpu: Gpu) -> bool:
    """Behind a gate, the reverse walk's dy comes from a kernel that reads the forward walk's states.

    In a packed row, `finite`'s copy of x would have to stay until the states' gradient has its memory too. And an SM
    holds two blocks: where one walk needs both places, the two would take two waves together as well.
    """
    load = count_blocks(problem.shape, StateConfig()) / gpu.multiprocessors
    return problem.z is None and problem.seq_idx is None and not 1 < load <= 2


def launch(
    shape: Shape, operands: tuple[Operands, Operands], work: Workspace, states: tuple[States, States], dinitial: Tensor,
    config: StateConfig,
) -> Launch:  # fmt: skip
    """Each pair has the forward walk's first."""
    inputs = [array for each in operands for array in (each.x, each.B, optional(each.initial))]
    arrays = (*inputs, work.tokens, *(each.values for each in states), dinitial)
    sizes = (work.chunks, shape.heads // shape.groups, work.chunk, *tile_of(shape, config))
    options = (*(each.initial is not None for each in operands), config.swap, config.latency)
    grid = (2 * count_blocks(shape, config),)
    return Launch(both_walks, grid, (*arrays, *sizes, *options), config.occupancy, config.warps)
