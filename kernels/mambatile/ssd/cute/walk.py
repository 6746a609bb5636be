"""A walk warpgroup. It holds one tile's state S[p, n] in its registers, and for each chunk computes

    y^T = ((S C^T) * decay + D x^T + x^T mix^T) * silu(z^T)
    S   = S * decay[last] + (x^T * weight) B

In float16, each row of S, of the weighted x and of mix is counted in a power of two that fits it into that dtype. They
come from the values themselves, so the bits do not depend on where a walk starts.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute import arch
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from mambatile.runtime.cute import barriers, fragments, ptx
from mambatile.runtime.cute.activations import sigmoid
from mambatile.runtime.cute.fragments import by_column, by_row, left_blocks, multiply, part_of, right_operand, rounded
from mambatile.runtime.cute.memory import load_float
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute import states
from mambatile.ssd.cute.block import Block, field, line, operand_type, own_columns, slot_of, stage_of
from mambatile.ssd.cute.config import BLOCK, DECAY, MIX_STAGES, MIX_UNIT, TILE_BYTES, WEIGHT, L

PANEL = 32  # elements of the state's fragment that are rounded while the tensor cores take those before


@cute.jit
def walk(block: Block, own: Int32) -> None:
    state = cute.make_rmem_tensor(block.config.dstate_tile // 2, Float32)
    state.fill(0.0)
    count, turn = Int32(0), Int32(0)
    kind = blocks.next_kind(block, count)
    while kind != blocks.STOP:
        states.enter(block, count, own, state)
        end = turn + blocks.count_chunks(block, count)
        if kind == blocks.WALK:
            skips = _skips(block, count, own)
            for now in cutlass.range(turn, end, unroll=1):
                _walk_chunk(block, now, own, state, skips)
        elif cutlass.const_expr(block.config.stages > 2):
            _catch_up_ahead(block, turn, end, own, state)
        else:
            _catch_up(block, turn, end, own, state)
        states.leave(block, count, own, state)
        barriers.arrive(block, blocks.RELEASED, count)
        count, turn = count + 1, end
        kind = blocks.next_kind(block, count)


def _skips(block: Block, count: Int32, own: Int32) -> list[Float32]:
    head, channel = blocks.head_and_channel(block, field(block, count, "tile") + own)
    rows = [cutlass.min(channel + fragments.first_row() + 8 * row, block.sizes.headdim - 1) for row in range(2)]
    return [load_float(block.arrays.D, head, row) for row in rows]


@cute.jit
def _catch_up(block: Block, begin: Int32, end: Int32, own: Int32, state: Any) -> None:
    """Advance the state alone."""
    for turn in cutlass.range(begin, end, unroll=1):
        barriers.wait(block, blocks.LOADED, turn)
        weighted, units = _weighted(block, slot_of(block, turn, own))
        _advance(block, turn, own, state, weighted, units)
        _finish(block, turn, state, units)


@cute.jit
def _catch_up_ahead(block: Block, begin: Int32, end: Int32, own: Int32, state: Any) -> None:
    """The same, but weigh each x while the tensor cores take the chunk before, which holds one more stage.

    A lap has two chunks, because to copy an operand's registers would serialise wgmma.
    """
    barriers.wait(block, blocks.LOADED, begin)
    weighted, units = _weighted(block, slot_of(block, begin, own))
    for turn in cutlass.range(begin, end, 2, unroll=1):
        second, second_units = _advance_ahead(block, turn, end, own, state, weighted, units)
        if turn + 1 < end:
            third, units = _advance_ahead(block, turn + 1, end, own, state, second, second_units)
            weighted.store(third.load())


def _advance_ahead(
    block: Block, turn: Int32, end: Int32, own: Int32, state: Any, weighted: Any, units: list[Float32]
) -> tuple[Any, list[Float32]]:
    _advance(block, turn, own, state, weighted, units)
    following = cutlass.min(turn + 1, end - 1)
    barriers.wait(block, blocks.LOADED, following)
    coming = _weighted(block, slot_of(block, following, own))
    _finish(block, turn, state, units)
    return coming


def _finish(block: Block, turn: Int32, state: Any, units: list[Float32]) -> None:
    warpgroup.wait_group(0)
    barriers.arrive(block, blocks.DONE, turn)
    _rescale(block, state, units)


def _walk_chunk(block: Block, turn: Int32, own: Int32, state: Any, skips: list[Float32]) -> None:
    config, slot, dtype = block.config, slot_of(block, turn, own), operand_type(block.config)
    mma = fragments.mma_of(operand_type(config), L, OperandMajorMode.K, warpgroup.OperandSource.RMEM)
    out, stage = cute.make_rmem_tensor(32, Float32), stage_of(turn, config.stages)
    state_units, inverses = fragments.units_of(state) if config.is_scaled else ([], [])

    barriers.wait(block, blocks.LOADED, turn)
    for first in range(0, cute.size(state), PANEL):
        panel = part_of(state, first, PANEL).load()
        left = left_blocks(mma, rounded(panel * by_row(inverses, PANEL) if inverses else panel, dtype))
        multiply(mma, out, left, right_operand(mma, block.cs, stage), first // 8, adds=first > 0)
        if first >= 2 * PANEL:  # the widest state leaves no registers for all its panels
            warpgroup.wait_group(1 if config.is_scaled else 2)
    weighted, units = _weighted(block, slot)
    _advance(block, turn, own, state, weighted, units)
    warpgroup.wait_group(1)

    x = fragments.load_transposed(_tile(block.xs, slot), dtype)
    earlier = out.load() * by_row(state_units, 32) if state_units else out.load()
    total = earlier * by_column(own_columns(line(block, slot, DECAY))) + fragments.widened(x) * by_row(skips, 32)
    barriers.wait(block, blocks.MIXED, turn)
    mix_units = own_columns(line(block, slot, MIX_UNIT)) if config.is_scaled else []
    out.store(total * by_column([fragments.inverse(each) for each in mix_units]) if mix_units else total)
    mixes = right_operand(mma, block.mixes, stage_of(turn, MIX_STAGES) * config.tiles + own)
    multiply(mma, out, left_blocks(mma, x), mixes)
    gates = _gates(block, stage * config.tiles + own) if config.gated else None
    warpgroup.wait_group(0)

    y = out.load() * by_column(mix_units) if mix_units else out.load()
    fragments.store_transposed(_tile(block.xs, slot), rounded(y if gates is None else y * gates, dtype))
    arch.fence_view_async_shared()
    barriers.arrive(block, blocks.DONE, turn)
    _rescale(block, state, units)


def _tile(buffers: Any, index: Int32) -> Int32:
    return Int32(buffers.iterator.toint()) + index * TILE_BYTES


def _weighted(block: Block, slot: Int32) -> tuple[Any, list[Float32]]:
    """Return x^T * weight as a left operand, and in float16 its rows' units."""
    dtype = operand_type(block.config)
    x = fragments.load_transposed(_tile(block.xs, slot), dtype)
    weights = own_columns(line(block, slot, WEIGHT + L // BLOCK - 1))
    if block.config.is_scaled:
        exact = fragments.widened(x) * by_column(weights)
        units, inverses = fragments.units_of(rounded(exact, Float32))
        return rounded(exact * by_row(inverses, 32), dtype), units
    # With a weight in two halves, this is right to 16 bits before its one rounding, in 2 instructions and not 5.
    text, pairs = (
        ".reg .b32 rest; mul.rn.bf16x2 rest, $1, $3; fma.rn.bf16x2 $0, $1, $2, rest;",
        cute.recast_tensor(x, Int32),
    )
    for i in range(16):
        pairs[i] = ptx.ptx(text, pairs[i], *weights[i // 2 * 2 :][:2], results=(Int32,))
    return x, []


def _advance(block: Block, turn: Int32, own: Int32, state: Any, weighted: Any, units: list[Float32]) -> None:
    """Start the state's update. It is then in these units."""
    config = block.config
    decay = ptx.load_shared(line(block, slot_of(block, turn, own), DECAY) + blocks.in_line(L - 1), Float32)
    factors = [decay * fragments.inverse(unit) for unit in units]
    state.store(state.load() * (by_row(factors, cute.size(state)) if units else decay))
    mma = fragments.mma_of(operand_type(config), config.dstate_tile, OperandMajorMode.MN, warpgroup.OperandSource.RMEM)
    bs = right_operand(mma, fragments.transposed(block.bs), stage_of(turn, config.stages))
    multiply(mma, state, left_blocks(mma, weighted), bs)


def _rescale(block: Block, state: Any, units: list[Float32]) -> None:
    if block.config.is_scaled:
        state.store(state.load() * by_row(units, cute.size(state)))


def _gates(block: Block, index: Int32) -> Any:
    z = fragments.widened(fragments.load_transposed(_tile(block.zs, index), operand_type(block.config)))
    return fragments.fragment_of([z[i] * sigmoid(z[i]) for i in range(32)]).load()
