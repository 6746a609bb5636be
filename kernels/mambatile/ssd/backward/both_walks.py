"""`fwd_pass_state` and its reverse in one launch, in bfloat16.

A walk is serial, and takes nearly as long on a wide tile as on a narrow one. Side by side, the two fill the GPU with
tiles twice as wide, or share their last wave of blocks.
"""

import cuda.tile as ct
from torch import Tensor

from mambatile.runtime.launch import Gpu, Launch
from mambatile.ssd import finite
from mambatile.ssd.fwd_pass_state import StateConfig, carried, count_blocks, place_of, starting, tile_of
from mambatile.ssd.problem import ScanProblem, Shape
from mambatile.ssd.tiles import Bool, Int, optional
from mambatile.ssd.workspace import Operands, States, Workspace


@ct.kernel
def both_walks(
    x: ct.Array, B: ct.Array, initial: ct.Array, of_x: ct.Array, of_B: ct.Array, B_is_copied: ct.Array,
    dy: ct.Array, C: ct.Array, dfinal: ct.Array, of_dy: ct.Array, of_C: ct.Array, C_is_copied: ct.Array,
    tokens: ct.Array, marks: ct.Array, states: ct.Array, dstates: ct.Array, dinitial: ct.Array,
    chunks: int, per_group: int, L: Int, P: Int, N: Int, INITIAL: Bool, DFINAL: Bool, PACKED: Bool, SWAP: Bool,
    LATENCY: Int,
) -> None:  # fmt: skip
    blocks = ct.num_blocks(0) // 2
    place, reverse = place_of(ct.bid(0) % blocks, x, B, P, N), ct.bid(0) >= blocks
    x, B = finite.either(x, of_x, B_is_copied, PACKED), finite.either(B, of_B, B_is_copied, PACKED)
    dy, C = finite.either(dy, of_dy, C_is_copied, PACKED), finite.either(C, of_C, C_is_copied, PACKED)
    state = starting(dfinal, place, P, N, DFINAL) if reverse else starting(initial, place, P, N, INITIAL)
    # One loop serves both. With a loop for each, the compiler would give each half of the shared memory.
    arrays = (dy if reverse else x, C if reverse else B, tokens, marks, dstates if reverse else states, 0, 0)
    state = carried(state, None, place, place[1] // per_group, arrays, chunks, reverse, L, PACKED, SWAP, LATENCY)
    if reverse:
        ct.store(dinitial, place, state)


def serves(problem: ScanProblem, dout: Tensor, gpu: Gpu) -> bool:
    """Behind a gate, the reverse walk's dy comes from a kernel that reads the forward walk's states.

    An SM holds two blocks. Where one walk needs both places, the two would take two waves together as well.
    """
    if problem.z is not None or 1 < count_blocks(problem.shape, StateConfig()) / gpu.multiprocessors <= 2:
        return False
    return all(map(finite.is_exchangeable, (problem.x, problem.B, problem.C, dout)))


def launch(
    shape: Shape, operands: tuple[Operands, Operands], work: Workspace, states: tuple[States, States], dinitial: Tensor,
    config: StateConfig,
) -> Launch:  # fmt: skip
    """Each pair has the forward walk's first."""
    inputs = [
        array for each in operands for array in (*each[:2], optional(each.initial), *finite.arguments(each.copies))
    ]
    arrays = (*inputs, work.tokens, optional(work.marks), *(each.values for each in states), dinitial)
    sizes = (work.chunks, shape.heads // shape.groups, work.chunk, *tile_of(shape, config))
    options = (*(each.initial is not None for each in operands), work.marks is not None, config.swap, config.latency)
    grid = (2 * count_blocks(shape, config),)
    return Launch(both_walks, grid, (*arrays, *sizes, *options), config.occupancy, config.warps)
