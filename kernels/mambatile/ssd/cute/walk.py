"""A walk warpgroup. It takes one tile through the chunks, with the parts of `chunk` in an order that fits its
registers. Every order gives the same bits.
"""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from mambatile.runtime.cute import barriers, fragments, ptx
from mambatile.runtime.cute.fragments import by_row, part_of, rounded
from mambatile.runtime.cute.memory import load_float
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute import chunk, states
from mambatile.ssd.cute.block import Block, field, operand_type
from mambatile.ssd.cute.chunk import ForState, Update
from mambatile.ssd.cute.config import Config

PANEL = 32  # elements of the state's fragment that are rounded while the tensor cores take those before


def walk(block: Block, own: Int32) -> None:
    is_ahead = _walk_of(block.config) is _walk_ahead
    _take_pieces(replace(block, offset=ptx.held(fragments.transposing_offset())) if is_ahead else block, own)


@cute.jit
def _take_pieces(block: Block, own: Int32) -> None:
    state = cute.make_rmem_tensor(block.config.dstate_tile // 2, Float32)
    state.fill(0.0)
    count, turn, decay = Int32(0), Int32(0), Float32(0)
    kind = blocks.next_kind(block, count)
    while kind != blocks.STOP:
        states.enter(block, count, own, state, decay)
        end = turn + blocks.count_chunks(block, count)
        if kind == blocks.WALK:
            _walk_of(block.config)(block, turn, end, own, state, _skips(block, count, own))
            decay = Float32(0)  # no link comes before one that was walked
        elif cutlass.const_expr(block.config.looks_ahead):
            decay = _catch_up_ahead(block, turn, end, own, state)
        else:
            decay = _catch_up(block, turn, end, own, state)
        states.leave(block, count, own, state, decay)
        barriers.arrive(block, blocks.RELEASED, count)
        count, turn = count + 1, end
        kind = blocks.next_kind(block, count)


def _walk_of(config: Config) -> Any:
    return _walk_ahead if config.looks_ahead and not config.is_scaled else _walk


def _skips(block: Block, count: Int32, own: Int32) -> list[Float32]:
    head, channel = blocks.head_and_channel(block, field(block, count, "tile") + own)
    rows = [cutlass.min(channel + fragments.first_row() + 8 * row, block.sizes.headdim - 1) for row in range(2)]
    return [load_float(block.arrays.D, head, row) for row in rows]


def _awaited(block: Block, turn: Int32, own: Int32) -> ForState:
    barriers.wait(block, blocks.LOADED, turn)
    return chunk.load_for_state(block, turn, own)


@cute.jit
def _walk(block: Block, begin: Int32, end: Int32, own: Int32, state: Any, skips: list[Float32]) -> None:
    for turn in cutlass.range(begin, end, unroll=1):
        _walk_chunk(block, turn, own, state, skips)


def _walk_chunk(block: Block, turn: Int32, own: Int32, state: Any, skips: list[Float32]) -> None:
    config, out = block.config, cute.make_rmem_tensor(32, Float32)
    state_units, inverses = fragments.units_of(state) if config.is_scaled else ([], [])
    barriers.wait(block, blocks.LOADED, turn)
    early = chunk.load_for_state(block, turn, own) if cute.size(state) <= 2 * PANEL else None
    for first in range(0, cute.size(state), PANEL):
        panel = part_of(state, first, PANEL).load()
        left = rounded(panel * by_row(inverses, PANEL) if inverses else panel, operand_type(config))
        chunk.start_reading(block, turn, out, left, first)
        if first >= 2 * PANEL:  # the widest state leaves no registers for all its panels
            warpgroup.wait_group(1 if config.is_scaled else 2)
    update = chunk.weigh(block, early or chunk.load_for_state(block, turn, own))
    chunk.start_update(block, turn, state, update)
    warpgroup.wait_group(1)
    units = chunk.start_mixing(block, turn, own, out, state_units, chunk.load_for_output(block, turn, own), skips)
    gates = chunk.load_gates(block, turn, own)
    warpgroup.wait_group(0)
    chunk.store_output(block, turn, own, out, units, gates)
    chunk.finish(block, turn, state, update.units)


@cute.jit
def _walk_ahead(block: Block, begin: Int32, end: Int32, own: Int32, state: Any, skips: list[Float32]) -> None:
    """Load each x, and round the state for it, while the tensor cores take the chunk before."""
    left, weighted = (cute.make_rmem_tensor(size, Int32) for size in (cute.size(state) // 2, 16))
    coming = _awaited(block, begin, own)
    _prepare(block, coming, state, left, weighted)
    decay = coming.decay
    for turn in cutlass.range(begin, end, unroll=1):
        out, loaded = cute.make_rmem_tensor(32, Float32), chunk.load_for_output(block, turn, own)
        chunk.start_reading(block, turn, out, cute.recast_tensor(left, BFloat16))
        if _always(turn):
            state.store(state.load() * decay)
        chunk.start_adding(block, turn, state, weighted)
        warpgroup.wait_group(1)
        chunk.start_mixing(block, turn, own, out, [], loaded, skips)
        following = _awaited(block, cutlass.min(turn + 1, end - 1), own)
        warpgroup.wait_group(1)
        if _always(turn):
            _prepare(block, following, state, left, weighted)
        gates = chunk.load_gates(block, turn, own)
        warpgroup.wait_group(0)
        chunk.store_output(block, turn, own, out, [], gates)
        chunk.finish(block, turn, state, [])
        decay = following.decay


def _prepare(block: Block, loaded: ForState, state: Any, left: Any, weighted: Any) -> None:
    for i in range(cute.size(left)):
        left[i] = ptx.ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", state[2 * i], state[2 * i + 1], results=(Int32,))
    weighted.store(chunk.weigh(block, loaded).weighted.load())


def _always(turn: Int32) -> Any:
    """A branch keeps its work in its place. Else ptxas moves it to where the tensor cores would wait for it."""
    return ptx.pinned(turn) >= 0


@cute.jit
def _catch_up(block: Block, begin: Int32, end: Int32, own: Int32, state: Any) -> Float32:
    """Advance the state alone, and return the decay over all these chunks."""
    total = Float32(1)
    for turn in cutlass.range(begin, end, unroll=1):
        update = chunk.weigh(block, _awaited(block, turn, own))
        chunk.start_update(block, turn, state, update)
        warpgroup.wait_group(0)
        chunk.finish(block, turn, state, update.units)
        total *= update.decay
    return total


@cute.jit
def _catch_up_ahead(block: Block, begin: Int32, end: Int32, own: Int32, state: Any) -> Float32:
    """The same, but weigh each x while the tensor cores take the chunk before, which holds one more stage.

    A lap has two chunks, because to copy an operand's registers would serialise wgmma.
    """
    weighted, units, decay = chunk.weigh(block, _awaited(block, begin, own))
    total = Float32(1)
    for turn in cutlass.range(begin, end, 2, unroll=1):
        total *= decay
        second = _update_ahead(block, turn, end, own, state, Update(weighted, units, decay))
        if turn + 1 < end:
            total *= second.decay
            third, units, decay = _update_ahead(block, turn + 1, end, own, state, second)
            weighted.store(third.load())
    return total


@cute.jit
def _update_ahead(block: Block, turn: Int32, end: Int32, own: Int32, state: Any, update: Update) -> Update:
    chunk.start_update(block, turn, state, update)
    weighted, units, decay = cute.make_rmem_tensor(16, Int32), update.units, update.decay
    if _always(turn):
        found, units, decay = chunk.weigh(block, _awaited(block, cutlass.min(turn + 1, end - 1), own))
        weighted.store(found.load())
    warpgroup.wait_group(0)
    chunk.finish(block, turn, state, update.units)
    return Update(weighted, units, decay)
