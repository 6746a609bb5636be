"""The mix warpgroup. It forms C . B once for each chunk, and from that for each tile

    mix[t, s] = C[t] . B[s] * 2^(g[t] - g[s]) * d[s]      for s <= t

A warp has one block of rows. Left of the diagonal, the decay is a factor for the row times one for the column. So only
the block on the diagonal needs an exponential for each element. The zeros right of it are written once.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, range_constexpr
from cutlass.cute import arch
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from mambatile.runtime.cute import barriers, fragments, ptx
from mambatile.runtime.cute.fragments import column, first_row, fragment_of, half, lane, part_of, store_block
from mambatile.runtime.cute.ptx import exp2, select
from mambatile.ssd.cute import block as blocks
from mambatile.ssd.cute import states
from mambatile.ssd.cute.block import Block, in_line, line, operand_type, own_block, stage_of
from mambatile.ssd.cute.config import BLOCK, DT, LOG_DECAY, MIX_STAGES, MIX_UNIT, WEIGHT, L

BLOCKS = L // BLOCK


class _Factors(NamedTuple):
    """Of a warp's scores."""

    rows: list[Float32]  # left of the diagonal
    columns: list[Float32]
    diagonal: list[Float32]


@cute.jit
def mix(block: Block, warp: Int32) -> None:
    zeros = fragment_of([0.0] * 8, operand_type(block.config))
    for place in cutlass.range(MIX_STAGES * block.config.tiles * BLOCKS, unroll=1):
        store_block(blocks.tile_at(block.mixes, place >> 2), place & 3, zeros)
    count, turn = Int32(0), Int32(0)
    kind = blocks.next_kind(block, count)
    while kind != blocks.STOP:
        states.prefetch_source(block, count)
        for _ in cutlass.range(blocks.count_chunks(block, count), unroll=1):
            barriers.wait(block, blocks.LOADED, turn)
            if kind == blocks.WALK:
                _mix_chunk(block, turn, warp)
            barriers.arrive(block, blocks.MIXED, turn)
            barriers.arrive(block, blocks.DONE, turn)
            turn += 1
        barriers.arrive(block, blocks.RELEASED, count)
        count += 1
        kind = blocks.next_kind(block, count)


def _mix_chunk(block: Block, turn: Int32, warp: Int32) -> None:
    config, stage = block.config, stage_of(turn, block.config.stages)
    mma = fragments.mma_of(operand_type(config), L, OperandMajorMode.K, warpgroup.OperandSource.SMEM)
    left = fragments.left_operand(mma, block.cs, stage)
    scores = cute.make_rmem_tensor(32, Float32)
    fragments.multiply(mma, scores, left, fragments.right_operand(mma, block.bs, stage), adds=False)
    early = _factors(block, turn, 0, warp, BLOCKS - 1) if config.tiles == 1 else None  # two have no registers for it
    barriers.wait(block, blocks.DONE, turn - MIX_STAGES)
    warpgroup.wait_group(0)
    _mix_tiles(block, turn, warp, scores, early)
    arch.fence_view_async_shared()


@cute.jit
def _mix_tiles(block: Block, turn: Int32, warp: Int32, scores: Any, early: Any) -> None:
    """Registers have no index at run time, so each warp has code of its own."""
    for diagonal in range_constexpr(BLOCKS):
        if warp == diagonal:
            for own in range_constexpr(block.config.tiles):
                _mix_rows(block, turn, own, diagonal, scores, early)


def _rows() -> list[Int32]:
    return [in_line(first_row()) + 8 * row for row in range(2)]


def _factors(block: Block, turn: Int32, own: int, warp: Any, left_blocks: int) -> _Factors:
    """Those of columns that are not left of the warp's diagonal mean nothing."""
    slot = blocks.slot_of(block, turn, own)
    logs, d = line(block, slot, LOG_DECAY), own_block(line(block, slot, DT), warp)
    gt, gs = [ptx.load_shared(logs + row, Float32) for row in _rows()], own_block(logs, warp)
    diagonal = [d[column(i)] * exp2(gt[half(i)] - gs[column(i)]) for i in range(8)]
    if not left_blocks:
        return _Factors([], [], diagonal)
    edge = ptx.load_shared(logs + in_line(warp * BLOCK - 1), Float32)
    weights = [each for j in range(left_blocks) for each in own_block(line(block, slot, WEIGHT + warp - 1), j)]
    return _Factors([exp2(each - edge) for each in gt], weights, diagonal)


def _mix_rows(block: Block, turn: Int32, own: int, diagonal: int, scores: Any, early: _Factors | None) -> None:
    slot, factors = blocks.slot_of(block, turn, own), early or _factors(block, turn, own, diagonal, diagonal)
    values = [scores[i] * factors.columns[column(i)] * factors.rows[half(i)] for i in range(8 * diagonal)]
    for i in range(8):
        is_seen = i // 4 * 8 + i % 2 - half(i) * 8 <= (lane() >> 2) - (lane() & 3) * 2
        values.append(select(is_seen, scores[8 * diagonal + i] * factors.diagonal[i], Float32(0)))

    if block.config.is_scaled:
        units, inverses = fragments.units_of(fragment_of(values))
        values = [value * inverses[half(i)] for i, value in enumerate(values)]
        for row, unit in zip(_rows(), units, strict=True):
            ptx.store_shared(line(block, slot, MIX_UNIT) + row, unit)
    found = fragment_of(values, operand_type(block.config))
    buffer = blocks.tile_at(block.mixes, stage_of(turn, MIX_STAGES) * block.config.tiles + own)
    for j in range(diagonal + 1):
        store_block(buffer, j, part_of(found, 8 * j, 8))
