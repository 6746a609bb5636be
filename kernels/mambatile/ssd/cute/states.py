"""A tile's state between a walk's registers and global memory, in any of the three dtypes."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, range_constexpr

from mambatile.runtime.cute import ptx
from mambatile.runtime.cute.arrays import BFLOAT16, FLOAT16, FOUR_BYTES, Array
from mambatile.runtime.cute.fragments import first_row, lane, thread
from mambatile.runtime.cute.memory import address_of, itemsize
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.cute import chain
from mambatile.ssd.cute.block import Block, field, flag_of, head_and_channel
from mambatile.ssd.cute.config import P
from mambatile.ssd.cute.schedule import INVALID, KEPT, LINK, RELAYED, SIGNAL

CACHE_LINE = 128


@cute.jit
def prefetch_source(block: Block, count: Int32) -> None:
    """For a warpgroup that is ahead of the walk."""
    slot, sources, tiles = field(block, count, "source"), block.arrays.sources, block.config.tiles
    head, channel = head_and_channel(block, field(block, count, "tile") + (thread() >> 6))
    if (slot >= 0) & (thread() < tiles * P) & (channel + (thread() & 63) < block.sizes.headdim):
        row = address_of(sources, slot, head, channel + (thread() & 63))
        for offset in cutlass.range(0, block.sizes.dstate * Int32(itemsize(sources)), CACHE_LINE, unroll=1):
            ptx.prefetch(row + offset)
    cute.arch.sync_warp()


@cute.jit
def enter(block: Block, count: Int32, own: Int32, state: Any, decay: Float32) -> None:
    """Set the state from a piece's source. `decay` is that over the piece before, if that caught up."""
    source = field(block, count, "source")
    if source != KEPT:
        is_relayed = source == RELAYED
        if is_relayed:
            ptx.wait_for_signals(_flag(block, count, own), 1, block.watchdog)
        pairs = zip(block.arrays.targets, block.arrays.sources, strict=True)
        array = Array(*[select(is_relayed, one, other) for one, other in pairs])
        _load(block, array, select(is_relayed, field(block, count, "batch"), source), count, own, state)
        if array.kind < FOUR_BYTES:
            _widen(array, state)
        if source == INVALID:
            state.fill(math.nan)
    chain.add_earlier_links(block, count, own, state, decay)


@cute.jit
def leave(block: Block, count: Int32, own: Int32, state: Any, decay: Float32) -> None:
    """Write the state to a piece's target."""
    target, sync = field(block, count, "target"), field(block, count, "sync")
    if target >= 0:
        if sync > 0:
            ptx.wait_for_signals(_flag(block, count, own), sync, block.watchdog)
        for kind in range_constexpr(BFLOAT16, FOUR_BYTES + 1):
            if block.arrays.targets.kind == kind:
                _store(block, target, count, own, state, kind)
    if target == LINK:
        chain.store_link(block, count, own, state, decay)
    if sync == SIGNAL:
        ptx.signal(_flag(block, count, own))


def _flag(block: Block, count: Int32, own: Int32) -> Int64:
    return flag_of(block, field(block, count, "flag"), own)


def _rows(block: Block, array: Array, slot: Int32, count: Int32, own: Int32) -> list[tuple[Int64, Int32]]:
    """Return for each of the thread's rows the address of its first column, and how many columns the row has."""
    head, channel = head_and_channel(block, field(block, count, "tile") + own)
    offset, rows = Int64(2 * (lane() & 3)) * itemsize(array), [channel + first_row() + 8 * row for row in range(2)]
    exist = [(row < block.sizes.headdim) & (slot >= 0) for row in rows]
    widths = [select(each, block.sizes.dstate, Int32(0)) for each in exist]
    return [(address_of(array, slot, head, row) + offset, width) for row, width in zip(rows, widths, strict=True)]


def _load(block: Block, array: Array, slot: Int32, count: Int32, own: Int32, state: Any) -> None:
    """A pair of 16-bit values lands in the place of the first. What does not exist is zero."""
    for row, (address, width) in enumerate(_rows(block, array, slot, count, own)):
        wide, narrow = (select((array.kind == FOUR_BYTES) == is_wide, width, Int32(0)) for is_wide in (True, False))
        for first in range(0, block.config.dstate_tile, 8):
            text = (
                ".reg .pred p; mov.b32 $0, 0; mov.b32 $1, 0; "
                f"setp.gt.s32 p, $3, {first}; @p ld.global.v2.f32 {{$0, $1}}, [$2+{4 * first}]; "
                f"setp.gt.s32 p, $4, {first}; @p ld.global.b32 $0, [$2+{2 * first}];"
            )
            i = first // 2 + 2 * row
            state[i], state[i + 1] = ptx.ptx(text, address, wide, narrow, results=(Float32, Float32))


def _widen(array: Array, state: Any) -> None:
    text = (
        f".reg .pred p; .reg .b16 low, high; mov.b32 {{low, high}}, $2; setp.eq.s32 p, $3, {BFLOAT16}; "
        "@p cvt.f32.bf16 $0, low; @p cvt.f32.bf16 $1, high; @!p cvt.f32.f16 $0, low; @!p cvt.f32.f16 $1, high;"
    )
    for i in range(0, cute.size(state), 2):
        state[i], state[i + 1] = ptx.ptx(text, state[i], Int32(array.kind), results=(Float32, Float32), is_pure=True)


def _store(block: Block, slot: Int32, count: Int32, own: Int32, state: Any, kind: int) -> None:
    narrow = {BFLOAT16: "bf16x2", FLOAT16: "f16x2"}.get(kind)
    for row, (address, width) in enumerate(_rows(block, block.arrays.targets, slot, count, own)):
        for first in range(0, block.config.dstate_tile, 8):
            text = f"@p st.global.v2.f32 [$0+{4 * first}], {{$2, $3}};"
            if narrow:
                text = f".reg .b32 pair; cvt.rn.{narrow}.f32 pair, $3, $2; @p st.global.b32 [$0+{2 * first}], pair;"
            i = first // 2 + 2 * row
            ptx.ptx(f".reg .pred p; setp.gt.s32 p, $1, {first}; {text}", address, width, state[i], state[i + 1])
