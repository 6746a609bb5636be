"""What the warps of one block of the Hopper kernel share: the call, shared memory, and the barriers between them.

The scheduler posts pieces, and every other role takes each in turn. A piece is a run of tokens of one sequence. Each of
its chunks is one turn of the block, and turns are counted across pieces. Every barrier is a ring by that count,
whatever the number of stages of the buffers that it guards.

A piece's last chunk may have fewer than L tokens. They lie at the end of their tile, after rows that TMA fills with
zeros. So no value of another sequence ever reaches shared memory.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute import arch
from cutlass.cute.nvgpu import warpgroup

from mambatile.runtime.cute import ptx
from mambatile.ssd.cute import call
from mambatile.ssd.cute.call import Array, Arrays, Sizes
from mambatile.ssd.cute.config import CONTROL_BYTES, LINE_BYTES, MIX_STAGES, VALUE_BYTES, Config, L, P

STOP, WALK, CATCH_UP = range(3)
TURNS, PIECES = 8, 4
PIECE_BYTES, STORE_BYTES = 48, 16


class Piece(NamedTuple):
    """The last four fields are as an item's."""

    kind: Any
    batch: Any
    tile: Any  # the first of its team
    begin: Any
    end: Any
    source: Any
    target: Any
    flag: Any
    sync: Any


class Ring(NamedTuple):
    offset: int  # in the block's control bytes
    size: int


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


def operand_type(config: Config) -> Any:
    return cutlass.Float16 if config.is_scaled else cutlass.BFloat16


def tile_layout(config: Config, columns: int, count: int) -> Any:
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, operand_type(config))
    return cute.tile_to_shape(atom, (L, columns, count), (0, 1, 2))


def allocate(config: Config, watchdog: bool, arrays: Arrays, sizes: Sizes) -> Block:
    memory, stages, tiles = cutlass.utils.SmemAllocator(), config.stages, config.tiles

    def buffers(columns: int, count: int) -> Any:
        layout = tile_layout(config, columns, count)
        return memory.allocate_tensor(operand_type(config), layout.outer, 1024, layout.inner)

    xs, zs = buffers(P, (stages + 1) * tiles), buffers(P, stages * tiles) if config.gated else None
    bs, cs = buffers(config.dstate_tile, stages), buffers(config.dstate_tile, stages)
    mixes = buffers(L, MIX_STAGES * tiles)
    values, control = (memory.allocate(size, 16) for size in ((stages + 1) * tiles * VALUE_BYTES, CONTROL_BYTES))
    return Block(config, watchdog, arrays, sizes, xs, zs, bs, cs, mixes, Int32(values.toint()), Int32(control.toint()))


def initialise_barriers(block: Block) -> None:
    tiles = block.config.tiles
    arrivals = {LOADED: 1 + tiles, MIXED: 4, DONE: 4 + 4 * tiles, POSTED: 1, NEARLY_LOADED: 1, RELEASED: 7 + 4 * tiles}
    for ring, count in arrivals.items():
        for index in range(ring.size):
            ptx.ptx(f"mbarrier.init.shared::cta.b64 [$0+{ring.offset + 8 * index}], {count};", block.control)
    arch.mbarrier_init_fence()


def barrier(block: Block, ring: Ring, count: Int32) -> Int32:
    return block.control + ring.offset + (count & (ring.size - 1)) * 8


def arrive(block: Block, ring: Ring, count: Int32) -> None:
    ptx.arrive(barrier(block, ring, count))


def wait(block: Block, ring: Ring, count: Int32) -> None:
    """A count just below zero has passed."""
    ptx.wait(barrier(block, ring, count), (count >> (ring.size.bit_length() - 1)) & 1, block.watchdog)


def place_of_piece(block: Block, count: Int32) -> Int32:
    return block.control + PIECES_OFFSET + (count & (PIECES - 1)) * PIECE_BYTES


def field(block: Block, count: Int32, name: str) -> Int32:
    """Read one field of a posted piece, as a value that the compiler knows to be the same across the warp."""
    address = place_of_piece(block, count) + 4 * Piece._fields.index(name)
    return arch.make_warp_uniform(ptx.load_shared(address, Int32))


def next_kind(block: Block, count: Int32) -> Int32:
    wait(block, POSTED, count)
    return field(block, count, "kind")


def count_chunks(block: Block, count: Int32) -> Int32:
    return (field(block, count, "end") - field(block, count, "begin") + (L - 1)) >> 6


def stage_of(turn: Int32, stages: int) -> Int32:
    return Int32(cutlass.Uint32(turn) % stages)


def slot_of(block: Block, turn: Int32, own: Any) -> Int32:
    """Return the place of one tile's x and of its values."""
    return stage_of(turn, block.config.stages + 1) * block.config.tiles + own


def line(block: Block, slot: Int32, index: Any) -> Int32:
    return block.values + slot * VALUE_BYTES + index * LINE_BYTES


def in_line(token: Any) -> Any:
    """Return a token's offset in a line. The four tokens of 16 that one thread's fragment holds lie together."""
    return 4 * ((token & 48) + (token & 6) * 2 + ((token & 8) >> 2) + (token & 1))


def head_and_channel(block: Block, tile: Int32) -> tuple[Int32, Int32]:
    """Return a tile's head, and its first channel there. A head has one tile or two."""
    is_split = Int32(block.sizes.headdim > P)
    return tile >> is_split, (tile & is_split) * P


def lane() -> Int32:
    return arch.thread_idx()[0] & 31


def address_of(array: Array, *index: Any) -> Int64:
    offset = sum(Int64(place) * stride for place, stride in zip(index, array[2:], strict=False))
    return array.address + offset * itemsize(array)


def itemsize(array: Array) -> Int64:
    return ptx.select(array.kind < call.FOUR_BYTES, Int64(2), (array.kind - 2) * 4)


def load_bits(array: Array, address: Int64) -> Int32:
    """Start to load one float. An absent array's is zero."""
    text = (
        f".reg .pred wide, narrow; setp.eq.s32 wide, $2, {call.FOUR_BYTES}; setp.ne.and.s32 narrow, $2, 0, !wide; "
        "mov.b32 $0, 0; @wide ld.global.b32 $0, [$1]; @narrow ld.global.u16 $0, [$1];"
    )
    return ptx.ptx(text, address, Int32(array.kind), results=(Int32,))


def as_float(array: Array, bits: Int32) -> Float32:
    text = (
        ".reg .pred p; .reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, $1; "
        f"setp.eq.s32 p, $2, {call.BFLOAT16}; @p cvt.f32.bf16 $0, low; "
        f"setp.eq.s32 p, $2, {call.FLOAT16}; @p cvt.f32.f16 $0, low;"
    )
    return ptx.ptx(text, bits, Int32(array.kind), results=(Float32,), is_pure=True)


def load_float(array: Array, *index: Any) -> Float32:
    return as_float(array, load_bits(array, address_of(array, *index)))
