"""What the warps of one block of the Hopper kernel share: the call, shared memory, and the barriers between them.

The scheduler posts pieces, and every other role takes each in turn. A piece is a run of tokens of one sequence. Each of
its chunks is one turn of the block, and turns are counted across pieces.

A piece's last chunk may have fewer than L tokens. They lie at the end of their tile, after rows that TMA fills with
zeros. So no value of another sequence ever reaches shared memory.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64
from cutlass.cute import arch

from mambatile.runtime.cute import barriers, ptx
from mambatile.runtime.cute.barriers import Ring
from mambatile.runtime.cute.fragments import lane, thread, tile_layout
from mambatile.runtime.cute.memory import address_of, shared_allocator
from mambatile.ssd.cute.call import Arrays, Sizes
from mambatile.ssd.cute.config import (
    BLOCK,
    CONTROL_BYTES,
    LINE_BYTES,
    MIX_STAGES,
    TILE_BYTES,
    VALUE_BYTES,
    Config,
    L,
    P,
)

STOP, WALK, CATCH_UP = range(3)
TURNS, PIECES = 8, 4
PIECE_BYTES, STORE_BYTES = 48, 16


class Piece(NamedTuple):
    """The last five fields are as an item's."""

    kind: Any
    batch: Any
    tile: Any  # the first of its team
    begin: Any
    end: Any
    source: Any
    target: Any
    flag: Any
    sync: Any
    links: Any


# By turn: its operands and decays are there; its mixing weights are; every warp has finished with it.
LOADED, MIXED, DONE = (Ring(64 * place, TURNS) for place in range(3))
# By piece: it is written; the loader is near its end; every warp has finished with it.
POSTED, NEARLY_LOADED, RELEASED = (Ring(64 * place, PIECES) for place in range(3, 6))
PIECES_OFFSET = 384
STORES_OFFSET = PIECES_OFFSET + PIECES * PIECE_BYTES


@dataclass(frozen=True)
class Block:
    config: Config
    watchdog: bool
    arrays: Arrays
    sizes: Sizes
    xs: Any  # [token, channel, stage and tile], and later y
    zs: Any
    bs: Any  # [token, column, stage]
    cs: Any
    mixes: Any  # [token t, token s, stage and tile]
    values: Int32
    control: Int32
    offset: Any = None  # the thread's `transposing_offset`, in a walk that has a register for it


def operand_type(config: Config) -> Any:
    return cutlass.Float16 if config.is_scaled else cutlass.BFloat16


def allocate(config: Config, watchdog: bool, arrays: Arrays, sizes: Sizes) -> Block:
    memory, stages, tiles = shared_allocator(), config.stages, config.tiles

    def buffers(columns: int, count: int) -> Any:
        layout = tile_layout(operand_type(config), columns, count)
        return memory.allocate_tensor(operand_type(config), layout.outer, 1024, layout.inner)

    xs, zs = buffers(P, (stages + 1) * tiles), buffers(P, stages * tiles) if config.gated else None
    bs, cs = buffers(config.dstate_tile, stages), buffers(config.dstate_tile, stages)
    mixes = buffers(L, MIX_STAGES * tiles)
    values, control = (memory.allocate(size, 16) for size in ((stages + 1) * tiles * VALUE_BYTES, CONTROL_BYTES))
    return Block(config, watchdog, arrays, sizes, xs, zs, bs, cs, mixes, Int32(values.toint()), Int32(control.toint()))


def initialise_barriers(block: Block) -> None:
    tiles = block.config.tiles
    arrivals = {LOADED: 1 + tiles, MIXED: 4, DONE: 4 + 4 * tiles, POSTED: 1, NEARLY_LOADED: 1, RELEASED: 7 + 4 * tiles}
    barriers.initialise(block, arrivals)


def place_of_piece(block: Block, count: Int32) -> Int32:
    return block.control + PIECES_OFFSET + (count & (PIECES - 1)) * PIECE_BYTES


def field(block: Block, count: Int32, name: str) -> Int32:
    """Read one field of a posted piece, as a value that the compiler knows to be the same across the warp."""
    address = place_of_piece(block, count) + 4 * Piece._fields.index(name)
    return arch.make_warp_uniform(ptx.load_shared(address, Int32))


def next_kind(block: Block, count: Int32) -> Int32:
    barriers.wait(block, POSTED, count)
    return field(block, count, "kind")


def count_chunks(block: Block, count: Int32) -> Int32:
    return (field(block, count, "end") - field(block, count, "begin") + (L - 1)) >> 6


def flag_of(block: Block, number: Int32, own: Int32) -> Int64:
    """A warp reads and writes only its own rows of a state, so each has a flag."""
    return address_of(block.arrays.flags, 1 + (number * block.config.tiles + own) * 4 + (ptx.pinned(thread()) >> 5))


def stage_of(turn: Int32, stages: int) -> Int32:
    return Int32(cutlass.Uint32(turn) % stages)


def slot_of(block: Block, turn: Int32, own: Any) -> Int32:
    """Return the place of one tile's x and of its values."""
    return stage_of(turn, block.config.stages + 1) * block.config.tiles + own


def tile_at(buffers: Any, index: Int32) -> Int32:
    return Int32(buffers.iterator.toint()) + index * TILE_BYTES


def line(block: Block, slot: Int32, index: Any) -> Int32:
    return block.values + slot * VALUE_BYTES + index * LINE_BYTES


def in_line(token: Any) -> Any:
    """Return a token's offset in a line. The four tokens of 16 that one thread's fragment holds lie together."""
    return 4 * ((token & 48) + (token & 6) * 2 + ((token & 8) >> 2) + (token & 1))


def head_and_channel(block: Block, tile: Int32) -> tuple[Int32, Int32]:
    """Return a tile's head, and its first channel there. A head has one tile or two."""
    is_split = Int32(block.sizes.headdim > P)
    return tile >> is_split, (tile & is_split) * P


def own_block(line: Int32, j: Any) -> list[Float32]:
    """Return a line's values for the thread's four columns of block j."""
    found: list[Float32] = ptx.load_shared(line + (lane() & 3) * 16 + j * 4 * BLOCK, Float32, 4)
    return found


def own_columns(line: Int32) -> list[Float32]:
    return [value for j in range(L // BLOCK) for value in own_block(line, j)]
