"""The scheduler warp: it takes the block's items, and posts them as pieces that no sequence's boundary crosses."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, range_constexpr
from cutlass.cute import arch

from mambatile.runtime.cute import barriers, ptx
from mambatile.runtime.cute.arrays import ABSENT, EIGHT_BYTES
from mambatile.runtime.cute.fragments import lane
from mambatile.runtime.cute.memory import address_of
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute.block import Block, Piece
from mambatile.ssd.cute.schedule import KEPT, NOWHERE, ZERO, Item, Plan, count_items, item_of

LONGEST_PIECE = 512  # of a packed row, so that the walk need not wait for a long search of seq_idx
LABELS = 4  # that a thread reads at once


@cute.jit
def schedule(block: Block, plan: Plan) -> None:
    arrays = block.arrays
    number, posted = Int32(arch.block_idx()[0]), Int32(0)
    if arrays.flags.kind != ABSENT:
        number = _ticket(block)
    index, total = Int32(0), count_items(plan, number)
    if arrays.items.kind != ABSENT:
        index, total = number, _load(arrays.items.address) * plan.teams
    while index < total:
        item, anew = Item(*[Int32(0)] * len(Item._fields)), Plan(*map(_opaque, plan))
        if arrays.items.kind != ABSENT:
            item = _listed_item(block, anew, index)
        else:
            item = item_of(anew, number, index, block.sizes.length, arrays.sources.kind != ABSENT)
        posted = _post_item(block, item, posted)
        index += 1
        if arrays.items.kind != ABSENT:  # a ticket that is taken early is one that an idle block cannot have
            barriers.wait(block, blocks.NEARLY_LOADED, posted - 1)
            index = _ticket(block)
    _post(block, posted, Piece(*[blocks.STOP] * len(Piece._fields)))


def _opaque(value: Int32) -> Int32:
    """Hide a constant, or all that follows from it would be kept in registers, of which this warp has few."""
    return ptx.ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", value, results=(Int32,))


def _ticket(block: Block) -> Int32:
    text = (
        ".reg .pred p; .reg .b32 leader, taken; mov.b32 taken, 0; elect.sync leader|p, -1; "
        "@p atom.relaxed.gpu.global.add.s32 taken, [$1], 1; redux.sync.max.s32 $0, taken, -1;"
    )
    return ptx.ptx(text, block.arrays.flags.address, results=(Int32,))


def _load(address: Int64) -> Int32:
    return ptx.load_global(address, Int32)


def _listed_item(block: Block, plan: Plan, ticket: Int32) -> Item:
    """The table's first row holds the number of rows after it. Each of those is an item for every team."""
    team, row = ticket % plan.teams, address_of(block.arrays.items, ticket // plan.teams + 1)
    origin, begin, end, source, target, flag, sync = (_load(row + 4 * column) for column in range(7))
    return Item(Int32(0), team, origin, begin, end, source, target, flag * plan.teams + team, sync, Int32(0))


@cute.jit
def _post_item(block: Block, item: Item, posted: Int32) -> Int32:
    is_packed, at, source = block.arrays.seq_idx.kind != ABSENT, item.origin, item.source
    if is_packed & (at < item.begin):  # any token of an earlier sequence will do as a start, so samples are enough
        step = (item.begin >> 7) + 1
        samples = _run_length(block, item.batch, item.begin, -step, item.begin // step + 1)
        at = cutlass.max(item.begin - samples * step, 0)
    while at < item.end:
        kind = select(at < item.begin, Int32(blocks.CATCH_UP), Int32(blocks.WALK))
        stop = select(at < item.begin, item.begin, item.end)
        if is_packed:
            before = select(at > 0, _label(block, item.batch, cutlass.max(at - 1, 0)), Int64(0))
            source = select(_label(block, item.batch, at) == before, source, Int32(ZERO))
            stop = at + _run_length(block, item.batch, at, 1, cutlass.min(stop - at, LONGEST_PIECE))
        target, sync = (
            select(stop < item.end, Int32(NOWHERE), item.target),
            select(stop < item.end, Int32(0), item.sync),
        )
        tile = item.team * block.config.tiles
        _post(block, posted, Piece(kind, item.batch, tile, at, stop, source, target, item.flag, sync, item.links))
        at, source, posted = stop, Int32(KEPT), posted + 1
    return posted


def _post(block: Block, count: Int32, piece: Piece) -> None:
    """Every thread writes the same."""
    barriers.wait(block, blocks.RELEASED, count - blocks.PIECES)
    for first in range(0, len(piece), 4):
        ptx.store_shared(blocks.place_of_piece(block, count) + 4 * first, *piece[first : first + 4])
    barriers.arrive(block, blocks.POSTED, count)


@cute.jit
def _run_length(block: Block, batch: Int32, first: Int32, step: Any, most: Int32) -> Int32:
    """Return how many tokens in a row, so many apart, have the label of the first, up to `most`."""
    label, found, seen = _label(block, batch, first), most, Int32(0)
    while seen < found:
        nearest = found
        for part in range_constexpr(LABELS):
            offset = cutlass.min(seen + 32 * part + lane(), most - 1)
            is_same = _label(block, batch, first + step * offset) == label
            nearest = select(is_same, nearest, cutlass.min(nearest, offset))
        found = ptx.ptx("redux.sync.min.s32 $0, $1, -1;", nearest, results=(Int32,))
        seen += 32 * LABELS
    return found


def _label(block: Block, batch: Int32, token: Int32) -> Int64:
    seq_idx = block.arrays.seq_idx
    text = f".reg .pred p; setp.eq.s32 p, $2, {EIGHT_BYTES}; @p ld.global.b64 $0, [$1]; @!p ld.global.u32 $0, [$1];"
    return ptx.ptx(text, address_of(seq_idx, batch, token), Int32(seq_idx.kind), results=(Int64,))
