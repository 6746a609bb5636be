"""What the warps of one block of `hopper_gradients` share: the call, shared memory, and the barriers between them.

Every role goes through the block's items in the same order. One tile of one head is a turn, and turns are counted
across items. Shared memory is full: x and dy have two stages, and the states, B and C have one.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Int32, Uint32
from cutlass.cute import arch

from mambatile.runtime.cute import barriers
from mambatile.runtime.cute.barriers import Ring
from mambatile.runtime.cute.fragments import BLOCK, thread, tile_layout
from mambatile.runtime.cute.memory import shared_allocator
from mambatile.ssd.backward.cute import call
from mambatile.ssd.backward.cute.call import Arrays, Config, Item, L, P, Sizes, T

TILE_BYTES, LINE_BYTES = 2 * T * P, 4 * L
STAGES, LINES, WARPS = 2, 4, L // BLOCK  # of x and dy; of `Workspace.tokens`; that compute

# By turn: x, dy and the lines are there; the states are; they have been read; dx and the sums are written; dx is
# stored; the sums have been read.
LOADED, STATES_LOADED, STATES_READ, DONE, STORED, SUMS_READ = (Ring(32 * place, 4) for place in range(6))
# By item: B and C are there; the stash has been read; it holds dscores transposed; B and C have been read.
GROUP_LOADED, STASH_READ, TRANSPOSED, GROUP_READ = (Ring(32 * place, 4) for place in range(6, 10))
CONTROL_BYTES = 320

PART_BYTES = 32 * 16  # of a record in the `stash`
RECORD_BYTES, RECORDS = 3 * PART_BYTES, WARPS * (WARPS + 1) // 2

# A turn's sums: `steps` has the first four lines. Then each warp has a line of INTO. CARRIED has two stages.
EARLIER, SKIPPED, LATER, DIRECT = range(4)
SUM_BYTES = LINE_BYTES + 64  # so that neighbouring lines begin in different banks
INTO_OFFSET = 4 * SUM_BYTES
CARRIED_OFFSET = INTO_OFFSET + WARPS * LINE_BYTES
ROWS_OFFSET = CARRIED_OFFSET + STAGES * LINE_BYTES  # of what `groups.of_row` reads


@dataclass(frozen=True)
class Block:
    config: Config
    watchdog: bool
    arrays: Arrays
    sizes: Sizes
    xs: Any  # [token, channel, stage and half], and later dx
    dys: Any
    states: Any  # [channel, column, S or G]
    bs: Any  # [token, column, half]
    cs: Any
    transposed: Any  # [t, s, t's half and s's], in the stash's memory
    dy_quarters: Any  # `dys` again, in tiles of half the rows
    panels: Any  # `states` again, in tiles of P columns
    stash: Int32
    lines: Int32
    sums: Int32
    control: Int32


def allocate(config: Config, watchdog: bool, arrays: Arrays, sizes: Sizes) -> Block:
    memory = shared_allocator()

    def buffers(columns: int, count: int, start: Any = None, rows: int = T) -> Any:
        layout = tile_layout(BFloat16, columns, count, rows)
        start = memory.allocate(2 * T * columns * count, 1024) if start is None else start
        return cute.make_tensor(cute.recast_ptr(start, layout.inner, BFloat16), layout.outer)

    tiles = [*(buffers(P, 2 * STAGES) for _ in range(2)), *(buffers(config.dstate_tile, 2) for _ in range(3))]
    stash = memory.allocate(RECORDS * RECORD_BYTES, 1024)
    rest = [
        memory.allocate(size, 16) for size in (STAGES * LINES * LINE_BYTES, ROWS_OFFSET + 2 * LINE_BYTES, CONTROL_BYTES)
    ]
    panels = buffers(P, 2 * config.dstate_tile // P, tiles[2].iterator)
    views = buffers(T, 4, stash), buffers(P, 4 * STAGES, tiles[1].iterator, T // 2), panels
    places = (*tiles, *views, *(Int32(each.toint()) for each in (stash, *rest)))
    return Block(config, watchdog, arrays, sizes, *places)


def initialise_barriers(block: Block) -> None:
    by_one = (LOADED, STATES_LOADED, STORED, SUMS_READ, GROUP_LOADED)
    by_all = (STATES_READ, DONE, STASH_READ, TRANSPOSED, GROUP_READ)
    barriers.initialise(block, dict.fromkeys(by_one, 1) | dict.fromkeys(by_all, WARPS))


def first_item() -> Int32:
    return Int32(arch.block_idx()[0])


def item_of(block: Block, number: Int32) -> Item:
    found = call.item_of(Sizes(*map(Uint32, block.sizes)), Uint32(number))  # signed division takes twice the code
    return Item(*(arch.make_warp_uniform(Int32(each)) for each in found))


def first_tile(block: Block, head: Int32) -> Int32:
    """A head has one tile or two."""
    return head << Int32(block.sizes.headdim > P)


def head_and_channel(block: Block, tile: Int32) -> tuple[Int32, Int32]:
    is_split = Int32(block.sizes.headdim > P)
    return tile >> is_split, (tile & is_split) * P


def slot_of(turn: Int32, half: Any) -> Int32:
    return (turn & (STAGES - 1)) * 2 + half


def start_of(buffers: Any, slot: Any) -> Int32:
    return Int32(buffers.iterator.toint()) + slot * (2 * T * cute.size(buffers.shape[1]))


def line(block: Block, turn: Int32, index: Any) -> Int32:
    return block.lines + ((turn & (STAGES - 1)) * LINES + index) * LINE_BYTES


def carried(block: Block, turn: Int32) -> Int32:
    return block.sums + CARRIED_OFFSET + (turn & (STAGES - 1)) * LINE_BYTES


def warp_of(half: Int32) -> Int32:
    """Return the warp's block of rows within the chunk."""
    return arch.make_warp_uniform(half * (T // BLOCK) + (thread() >> 5))
