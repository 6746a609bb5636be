"""The three warps that move tiles by TMA."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, range_constexpr
from cutlass.cute import arch

from mambatile.runtime.cute import barriers, ptx, tma
from mambatile.runtime.cute.arrays import Array
from mambatile.runtime.cute.memory import address_of, load_bits
from mambatile.ssd.backward.cute import block as blocks
from mambatile.ssd.backward.cute.block import LINE_BYTES, LINES, STAGES, TILE_BYTES, Block, first_tile, slot_of
from mambatile.ssd.backward.cute.call import Item, Mapped, P, T, count_items


@cute.jit
def load_heads(block: Block, maps: Mapped) -> None:
    """Bring each turn's x, dy and lines."""
    turn, is_copied = Int32(0), _is_set(block.arrays.C_is_copied)
    for number in cutlass.range(blocks.first_item(), count_items(block.sizes), block.sizes.blocks, unroll=1):
        item = blocks.item_of(block, number)
        for tile in cutlass.range(first_tile(block, item.first), first_tile(block, item.stop), unroll=1):
            head, channel = blocks.head_and_channel(block, tile)
            barriers.wait(block, blocks.STORED, turn - STAGES)
            address = barriers.barrier(block, blocks.LOADED, turn)
            loaded, at = tma.expect(address, 4 * TILE_BYTES + LINES * LINE_BYTES), (item, channel, head)
            _load_either(is_copied, maps.dy_copy, maps.dy, block.dys, slot_of(turn, 0), at, loaded)
            _load_halves(maps.x, block.xs, slot_of(turn, 0), at, loaded)
            for index in range_constexpr(LINES):
                source = address_of(block.arrays.tokens, item.batch, head, index) + 4 * item.token
                ptx.load_bytes(blocks.line(block, turn, index), source, LINE_BYTES, address)
            turn += 1


@cute.jit
def load_states(block: Block, maps: Mapped) -> None:
    """Their one stage is free for only half a turn, so they wait for it in the L2 cache."""
    turn = Int32(0)
    for number in cutlass.range(blocks.first_item(), count_items(block.sizes), block.sizes.blocks, unroll=1):
        item = blocks.item_of(block, number)
        for tile in cutlass.range(first_tile(block, item.first), first_tile(block, item.stop), unroll=1):
            head, channel = blocks.head_and_channel(block, tile)
            origin = (channel, 0, head, item.row)
            if turn > 0:
                tma.prefetch(maps.states, block.states, origin)
                tma.prefetch(maps.dstates, block.states, origin)
            barriers.wait(block, blocks.STATES_READ, turn - 1)
            loaded = tma.expect(barriers.barrier(block, blocks.STATES_LOADED, turn), 2 * _state_bytes(block))
            tma.load(maps.states, block.states, 0, origin, loaded)
            tma.load(maps.dstates, block.states, 1, origin, loaded)
            turn += 1


@cute.jit
def load_groups_and_store(block: Block, maps: Mapped) -> None:
    """Bring each item's B and C, and send each turn's dx out."""
    count, turn, items = Int32(0), Int32(0), count_items(block.sizes)
    B_is_copied, C_is_copied = _is_set(block.arrays.B_is_copied), _is_set(block.arrays.C_is_copied)
    for number in cutlass.range(blocks.first_item(), items, block.sizes.blocks, unroll=1):
        item = blocks.item_of(block, number)
        barriers.wait(block, blocks.GROUP_READ, count - 1)
        loaded = tma.expect(barriers.barrier(block, blocks.GROUP_LOADED, count), 4 * _state_bytes(block))
        _load_either(B_is_copied, maps.B_copy, maps.B, block.bs, 0, (item, 0, item.group), loaded)
        _load_either(C_is_copied, maps.C_copy, maps.C, block.cs, 0, (item, 0, item.group), loaded)
        stop = first_tile(block, item.stop)
        for tile in cutlass.range(first_tile(block, item.first), stop, unroll=1):
            if (tile + 1 == stop) & (number + block.sizes.blocks < items):
                _prefetch_group(block, maps, blocks.item_of(block, number + block.sizes.blocks))
            head, channel = blocks.head_and_channel(block, tile)
            barriers.wait(block, blocks.DONE, turn)
            for half in range_constexpr(2):
                tma.store(maps.dx, block.xs, slot_of(turn, half), _origin((item, channel, head), half))
            arch.cp_async_bulk_commit_group()
            arch.cp_async_bulk_wait_group(0, read=True)
            barriers.arrive(block, blocks.STORED, turn)
            turn += 1
        count += 1


def _prefetch_group(block: Block, maps: Mapped, item: Item) -> None:
    for mapped in (maps.B, maps.C):
        for half in range(2):
            tma.prefetch(mapped, block.bs, _origin((item, 0, item.group), half))


def _is_set(flag: Array) -> Any:
    return arch.make_warp_uniform(load_bits(flag, flag.address)) != 0


def _state_bytes(block: Block) -> int:
    return TILE_BYTES * block.config.dstate_tile // P


@cute.jit
def _load_either(is_copied: Any, copy: Any, given: Any, buffers: Any, slot: Any, at: Any, loaded: Any) -> None:
    if is_copied:
        _load_halves(copy, buffers, slot, at, loaded)
    else:
        _load_halves(given, buffers, slot, at, loaded)


def _load_halves(mapped: Any, buffers: Any, slot: Any, at: Any, loaded: Any) -> None:
    for half in range(2):
        tma.load(mapped, buffers, slot + half, _origin(at, half), loaded)


def _origin(at: tuple[Item, Any, Any], half: int) -> tuple[Any, ...]:
    item, channel, head = at
    return item.token + half * T, channel, head, item.batch
