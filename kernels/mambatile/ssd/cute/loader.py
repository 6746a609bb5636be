"""The loader warp: x, B, C and z come in by TMA, and y goes out from the buffer that held x."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, range_constexpr
from cutlass.cute import arch
from cutlass.cute.nvgpu import cpasync

from mambatile.runtime.cute import ptx
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute.block import Block, field, head_and_channel, lane, slot_of, stage_of
from mambatile.ssd.cute.call import Array, Sizes
from mambatile.ssd.cute.config import TILE_BYTES, Config, L, P

NOTICE = 3  # chunks before a piece's end, at which the scheduler may take the next ticket


class Maps(NamedTuple):
    """For each tensor, its TMA atom and its coordinates."""

    x: Any
    B: Any
    C: Any
    y: Any
    z: Any


def tensor_map(operation: Any, config: Config, array: Array, sizes: Sizes, heads: Int32, width: Int32, box: int) -> Any:
    """Describe (row of a chunk, channel, first token, head, batch).

    The row and the first token have one stride. So a tile can begin at any token, and its rows below zero are filled
    with zeros, whatever lies there.
    """
    batch, token, head = (cute.assume(stride, divby=8) for stride in array[2:])
    pointer = cute.make_ptr(blocks.operand_type(config), array.address, cute.AddressSpace.gmem, assumed_align=16)
    layout = cute.make_layout((L, width, sizes.length, heads, sizes.batch), stride=(token, 1, token, head, batch))
    tile = cute.select(blocks.tile_layout(config, box, 1), [0, 1])
    return tuple(cpasync.make_tiled_tma_atom(operation, cute.make_tensor(pointer, layout), tile, (L, box)))


@cute.jit
def load(block: Block, maps: Maps) -> None:
    stages, count, turn = block.config.stages, Int32(0), Int32(0)
    kind = blocks.next_kind(block, count)
    while kind != blocks.STOP:
        batch, tile, end = field(block, count, "batch"), field(block, count, "tile"), field(block, count, "end")
        begin, chunks = field(block, count, "begin"), blocks.count_chunks(block, count)
        group = head_and_channel(block, tile)[0] // (block.sizes.heads // block.sizes.groups)
        for chunk in cutlass.range(chunks, unroll=1):
            if chunk == cutlass.max(chunks - NOTICE, 0):
                blocks.arrive(block, blocks.NEARLY_LOADED, count)
            first = begin + chunk * L
            rows = cutlass.min(end - first, L)
            blocks.wait(block, blocks.DONE, turn - stages)
            arch.cp_async_bulk_wait_group(0, read=True)
            arch.sync_warp()
            _load_chunk(block, maps, turn, kind == blocks.WALK, (rows - L, first, batch), tile, group)
            ptx.store_shared(_record(block, turn), first, select(kind == blocks.WALK, rows, Int32(0)), tile, batch)
            _store_chunk(block, maps, turn - stages)
            if (block.sizes.ahead > 0) & (chunk + block.sizes.ahead < chunks):
                _prefetch(
                    block, maps, kind == blocks.WALK, (Int32(0), first + block.sizes.ahead * L, batch), tile, group
                )
            turn += 1
        blocks.arrive(block, blocks.RELEASED, count)
        count += 1
        kind = blocks.next_kind(block, count)
    for last in cutlass.range(turn - stages, turn, unroll=1):
        blocks.wait(block, blocks.DONE, last)
        _store_chunk(block, maps, last)
    arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def _load_chunk(block: Block, maps: Maps, turn: Int32, walks: Any, at: Any, tile: Int32, group: Int32) -> None:
    config, stage = block.config, stage_of(turn, block.config.stages)
    of_B, of_x = TILE_BYTES * config.dstate_tile // P, TILE_BYTES * config.tiles
    address = blocks.barrier(block, blocks.LOADED, turn)
    loaded = cute.make_ptr(Int64, address, cute.AddressSpace.smem, assumed_align=8)
    with arch.elect_one():
        arch.mbarrier_arrive_and_expect_tx(loaded, of_B + of_x + Int32(walks) * (of_B + of_x * config.gated))
    for own in range_constexpr(config.tiles):
        _copy_in(maps.x, block.xs, slot_of(block, turn, own), at, head_and_channel(block, tile + own), loaded)
    _copy_in(maps.B, block.bs, stage, at, (group, 0), loaded)
    if walks:
        _copy_in(maps.C, block.cs, stage, at, (group, 0), loaded)
        for own in range_constexpr(config.tiles * config.gated):
            _copy_in(maps.z, block.zs, stage * config.tiles + own, at, head_and_channel(block, tile + own), loaded)


@cute.jit
def _prefetch(block: Block, maps: Maps, walks: Any, at: Any, tile: Int32, group: Int32) -> None:
    for own in range_constexpr(block.config.tiles):
        cute.prefetch(maps.x[0], _views(maps.x, block.xs, 0, at, head_and_channel(block, tile + own))[1])
    if tile % 8 == 0:
        cute.prefetch(maps.B[0], _views(maps.B, block.bs, 0, at, (group, 0))[1])
        if walks:
            cute.prefetch(maps.C[0], _views(maps.C, block.cs, 0, at, (group, 0))[1])


def _record(block: Block, turn: Int32) -> Int32:
    """Where the loader notes a turn's first token, its rows of output, its tile and its batch."""
    return block.control + blocks.STORES_OFFSET + (turn & (blocks.TURNS - 1)) * blocks.STORE_BYTES


@cute.jit
def _store_chunk(block: Block, maps: Maps, turn: Int32) -> None:
    first, rows, tile, batch = map(arch.make_warp_uniform, ptx.load_shared(_record(block, turn), Int32, 4))
    if (turn >= 0) & (rows == L):
        for own in range_constexpr(block.config.tiles):
            place = head_and_channel(block, tile + own)
            cute.copy(maps.y[0], *_views(maps.y, block.xs, slot_of(block, turn, own), (0, first, batch), place))
        arch.cp_async_bulk_commit_group()
    elif turn >= 0:
        for other in cutlass.range(block.config.tiles, unroll=1):
            _store_rows(block, slot_of(block, turn, other), rows, first, batch, tile + other)


@cute.jit
def _store_rows(block: Block, slot: Int32, rows: Int32, first: Int32, batch: Int32, tile: Int32) -> None:
    """Store a short chunk, 16 bytes to a thread. TMA cannot store from a row below zero."""
    (head, channel), part, y = head_and_channel(block, tile), lane() & 7, block.arrays.y
    buffer = Int32(block.xs.iterator.toint()) + slot * TILE_BYTES
    if channel + 8 * part < block.sizes.headdim:
        for token in cutlass.range(lane() >> 3, rows, 4, unroll=2):
            row = token + L - rows
            values = ptx.load_shared(buffer + row * 2 * P + (part ^ (row & 7)) * 16, Int32, 4)
            address = blocks.address_of(y, batch, first + token, head) + Int64(2 * channel + 16 * part)
            ptx.ptx("st.global.v4.b32 [$0], {$1, $2, $3, $4};", address, *values)
    arch.sync_warp()


def _copy_in(mapped: Any, buffers: Any, slot: Int32, at: Any, place: Any, loaded: Any) -> None:
    shared, tile = _views(mapped, buffers, slot, at, place)
    cute.copy(mapped[0], tile, shared, tma_bar_ptr=loaded)


def _views(mapped: Any, buffers: Any, slot: Any, at: Any, place: Any) -> tuple[Any, Any]:
    """Return one buffer, and the tile at (row, first token, batch) and (head, channel), as TMA takes them."""
    (atom, coordinates), (row, first, batch), (head, channel) = mapped, at, place
    moved = cute.domain_offset((row, channel, first, head, batch), coordinates)
    tile = cute.local_tile(moved, (L, cute.size(buffers.shape[1])), (0, 0, None, None, None))
    grouped = cute.group_modes(buffers, 0, 2), cute.group_modes(tile, 0, 2)
    shared, tiles = cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)
    return shared[None, slot], tiles[None, 0, 0, 0]
