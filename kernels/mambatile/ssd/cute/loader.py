"""The loader warp: x, B, C and z come in by TMA, and y goes out from the buffer that held x."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, range_constexpr
from cutlass.cute import arch

from mambatile.runtime.cute import barriers, ptx, tma
from mambatile.runtime.cute.arrays import Array
from mambatile.runtime.cute.fragments import lane
from mambatile.runtime.cute.memory import address_of
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute.block import Block, field, head_and_channel, operand_type, slot_of, stage_of
from mambatile.ssd.cute.call import Sizes
from mambatile.ssd.cute.config import TILE_BYTES, Config, L, P

NOTICE = 3  # chunks before a piece's end, at which the scheduler may take the next ticket


class Maps(NamedTuple):
    x: Any
    B: Any
    C: Any
    y: Any
    z: Any


def tensor_map(config: Config, array: Array, sizes: Sizes, heads: Int32, width: Int32, box: int, stores: bool) -> Any:
    """Describe (row of a chunk, channel, first token, head, batch).

    The row and the first token have one stride. So a tile can begin at any token, and its rows below zero are filled
    with zeros, whatever lies there.
    """
    batch, token, head = tma.strides_of(array)
    layout = cute.make_layout((L, width, sizes.length, heads, sizes.batch), stride=(token, 1, token, head, batch))
    return tma.tensor_map(array, operand_type(config), layout, box, stores)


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
                barriers.arrive(block, blocks.NEARLY_LOADED, count)
            first = begin + chunk * L
            rows = cutlass.min(end - first, L)
            barriers.wait(block, blocks.DONE, turn - stages)
            arch.cp_async_bulk_wait_group(0, read=True)
            arch.sync_warp()
            _load_chunk(block, maps, turn, kind == blocks.WALK, (rows - L, first, batch), tile, group)
            ptx.store_shared(_record(block, turn), first, select(kind == blocks.WALK, rows, Int32(0)), tile, batch)
            if (kind == blocks.WALK) | (chunk < stages):
                _store_chunk(block, maps, turn - stages)
            if (block.sizes.ahead > 0) & (chunk + block.sizes.ahead < chunks):
                later = Int32(0), first + block.sizes.ahead * L, batch
                _prefetch(block, maps, kind == blocks.WALK, later, tile, group)
            turn += 1
        barriers.arrive(block, blocks.RELEASED, count)
        count += 1
        kind = blocks.next_kind(block, count)
    for last in cutlass.range(turn - stages, turn, unroll=1):
        barriers.wait(block, blocks.DONE, last)
        _store_chunk(block, maps, last)
    arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def _load_chunk(block: Block, maps: Maps, turn: Int32, walks: Any, at: Any, tile: Int32, group: Int32) -> None:
    config, stage = block.config, stage_of(turn, block.config.stages)
    of_B, of_x = TILE_BYTES * config.dstate_tile // P, TILE_BYTES * config.tiles
    size = of_B + of_x + Int32(walks) * (of_B + of_x * config.gated)
    loaded = tma.expect(barriers.barrier(block, blocks.LOADED, turn), size)
    for own in range_constexpr(config.tiles):
        tma.load(maps.x, block.xs, slot_of(block, turn, own), _origin(at, *head_and_channel(block, tile + own)), loaded)
    tma.load(maps.B, block.bs, stage, _origin(at, group, 0), loaded)
    if walks:
        tma.load(maps.C, block.cs, stage, _origin(at, group, 0), loaded)
        for own in range_constexpr(config.tiles * config.gated):
            origin = _origin(at, *head_and_channel(block, tile + own))
            tma.load(maps.z, block.zs, stage * config.tiles + own, origin, loaded)


@cute.jit
def _prefetch(block: Block, maps: Maps, walks: Any, at: Any, tile: Int32, group: Int32) -> None:
    """Into the L2 cache. One block in eight does it for B and C."""
    for own in range_constexpr(block.config.tiles):
        tma.prefetch(maps.x, block.xs, _origin(at, *head_and_channel(block, tile + own)))
    if tile % 8 == 0:
        tma.prefetch(maps.B, block.bs, _origin(at, group, 0))
        if walks:
            tma.prefetch(maps.C, block.cs, _origin(at, group, 0))


def _origin(at: Any, head: Any, channel: Any) -> tuple[Any, ...]:
    row, first, batch = at
    return row, channel, first, head, batch


def _record(block: Block, turn: Int32) -> Int32:
    """Where the loader notes a turn's first token, its rows of output, its tile and its batch."""
    return block.control + blocks.STORES_OFFSET + (turn & (blocks.TURNS - 1)) * blocks.STORE_BYTES


@cute.jit
def _store_chunk(block: Block, maps: Maps, turn: Int32) -> None:
    first, rows, tile, batch = map(arch.make_warp_uniform, ptx.load_shared(_record(block, turn), Int32, 4))
    if (turn >= 0) & (rows == L):
        arch.fence_view_async_shared()
        for own in range_constexpr(block.config.tiles):
            origin = _origin((0, first, batch), *head_and_channel(block, tile + own))
            tma.store(maps.y, block.xs, slot_of(block, turn, own), origin)
        arch.cp_async_bulk_commit_group()
    elif (turn >= 0) & (rows > 0):
        for other in cutlass.range(block.config.tiles, unroll=1):
            _store_rows(block, slot_of(block, turn, other), rows, first, batch, tile + other)


@cute.jit
def _store_rows(block: Block, slot: Int32, rows: Int32, first: Int32, batch: Int32, tile: Int32) -> None:
    """Store a short chunk, 16 bytes to a thread. TMA cannot store from a row below zero."""
    (head, channel), part, y = head_and_channel(block, tile), lane() & 7, block.arrays.y
    buffer = blocks.tile_at(block.xs, slot)
    if channel + 8 * part < block.sizes.headdim:
        for token in cutlass.range(lane() >> 3, rows, 4, unroll=2):
            row = token + L - rows
            values = ptx.load_shared(buffer + row * 2 * P + (part ^ (row & 7)) * 16, Int32, 4)
            address = address_of(y, batch, first + token, head) + Int64(2 * channel + 16 * part)
            ptx.ptx("st.global.v4.b32 [$0], {$1, $2, $3, $4};", address, *values)
    arch.fence_view_async_shared()  # before the next x arrives here
    arch.sync_warp()
