"""An item's start and its end: what depends on B and C alone, and their gradients.

dB[s] += sum over t >= s of dscores[s, t] C[t]
dC[t] += sum over s <= t of dscores[s, t] B[s]
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.cute import arch
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from mambatile.runtime.cute import barriers, fragments, ptx
from mambatile.runtime.cute.arrays import FOUR_BYTES, Array
from mambatile.runtime.cute.fragments import BLOCK, fragment_of, lane, left_operand, multiply, right_operand, words_of
from mambatile.runtime.cute.memory import address_of, itemsize, load_bits
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.backward.cute import block as blocks
from mambatile.ssd.backward.cute import stash
from mambatile.ssd.backward.cute.block import Block, start_of
from mambatile.ssd.backward.cute.call import Item, L, T

BLOCKS = T // BLOCK


# By t's half, a bit for each element of a fragment: t comes after s, in the same sequence.
Pairs = list[Int32]


class Row(NamedTuple):
    """What holds of a token s for all heads."""

    score: Float32  # C[s] . B[s]
    is_last: Any  # in the chunk's last sequence


def dots(left: Any, slot: Any, right: Any, other: Any) -> Any:
    """Start to find each row of one tile dotted with each of another."""
    columns = cute.size(right.shape[0])
    mma = fragments.mma_of(BFloat16, columns, OperandMajorMode.K, warpgroup.OperandSource.SMEM)
    found = cute.make_rmem_tensor(columns // 2, Float32)
    multiply(mma, found, left_operand(mma, left, slot), right_operand(mma, right, other), adds=False)
    return found


def product(total: Any, left: Any, slot: Any, right: Any, other: Any, first: int = 0, adds: bool = True) -> None:
    """Start total (+)= left right. Without a slot the left operand is a fragment."""
    source = warpgroup.OperandSource.RMEM if slot is None else warpgroup.OperandSource.SMEM
    mma = fragments.mma_of(BFloat16, 2 * cute.size(total), OperandMajorMode.MN, source)
    parts = fragments.left_blocks(mma, left) if slot is None else left_operand(mma, left, slot)
    multiply(mma, total, parts, right_operand(mma, fragments.transposed(right), other), first, adds)


def begin(block: Block, item: Item, count: Int32, half: Int32) -> Pairs:
    """Fill the stash with the scores, and with zeros for their gradient."""
    pairs, are_last = _sequences(block, item, half)
    barriers.wait(block, blocks.GROUP_LOADED, count)
    scores = [dots(block.bs, half, block.cs, other) for other in range(2)]
    own = [Float32(0)] * 2
    for j in range(block.config.dstate_tile // BLOCK):
        bs, cs = (fragments.load_block(start_of(each, half), j) for each in (block.bs, block.cs))
        for i in range(8):
            own[fragments.half(i)] += bs[i] * cs[i]
    warpgroup.wait_group(0)
    for other, each in enumerate(scores):
        for j in range(BLOCKS):
            record = stash.record(block, blocks.warp_of(half), other * BLOCKS + j)
            stash.fill(record, [each[8 * j + i] for i in stash.OWN])
    for row, each in enumerate(own):
        ptx.store_shared(_place_of_row(block, half, row), fragments.summed(each, 4), Int32(are_last[row]))
    return pairs


def of_row(block: Block, half: Int32, row: int) -> Row:
    score, is_last = ptx.ptx(
        "ld.shared.v2.b32 {$0, $1}, [$2];", _place_of_row(block, half, row), results=(Float32, Int32)
    )
    return Row(score, is_last != 0)


def _place_of_row(block: Block, half: Int32, row: int) -> Int32:
    return block.sums + blocks.ROWS_OFFSET + 8 * (half * T + fragments.first_row() + 8 * row)


def _sequences(block: Block, item: Item, half: Int32) -> tuple[list[Int32], list[Any]]:
    marks, first = block.arrays.marks, ptx.pinned(2 * (lane() & 3))
    start, rows = address_of(marks, item.row), [half * T + fragments.first_row() + 8 * row for row in range(2)]
    *own, last = (load_bits(marks, start + 4 * token) for token in (*rows, L - 1))
    pairs = [Int32(0)] * 2
    for offset in (8 * eighth + odd for eighth in range(L // 8) for odd in range(2)):
        mark = load_bits(marks, start + 4 * first + 4 * offset)
        for row in range(2):
            bit = offset % T // 8 * 4 + 2 * row + offset % 2
            pairs[offset // T] |= Int32((mark == own[row]) & (first + offset > rows[row])) << bit
    return [*map(ptx.pinned, pairs)], [each == last for each in own]


def end(block: Block, item: Item, count: Int32, half: Int32, pairs: Pairs, dB: Any, dC: Any) -> None:
    half = ptx.pinned(half)
    dscores = [_counted_dscores(block, half, other, pairs) for other in range(2)]
    barriers.arrive(block, blocks.STASH_READ, count)
    barriers.wait(block, blocks.STASH_READ, count)
    for other, each in enumerate(dscores):
        fragments.store_transposed(start_of(block.transposed, 2 * other + half) + fragments.transposing_offset(), each)
    arch.fence_view_async_shared()
    barriers.arrive(block, blocks.TRANSPOSED, count)
    barriers.wait(block, blocks.TRANSPOSED, count)
    for other, each in enumerate(dscores):
        product(dB, each, None, block.cs, other)
        product(dC, block.transposed, 2 * half + other, block.bs, other)
    warpgroup.wait_group(0)
    barriers.arrive(block, blocks.GROUP_READ, count)
    _store(block, item, half, dB, dC)


def _counted_dscores(block: Block, half: Int32, other: int, pairs: Pairs) -> Any:
    warp, apart, values = blocks.warp_of(half), (ptx.pinned(lane()) >> 2) - 2 * (lane() & 3), []
    diagonal = select((apart >> 1 == 0) & (half == other), Int32(0x41) << (apart & 1) + 8 * (warp & 3), Int32(0))
    for j in range(BLOCKS):
        values += stash.load_dscores(stash.record(block, warp, other * BLOCKS + j))
    counts = pairs[other] | diagonal
    return fragment_of(
        [select(ptx.bit_of(counts, i) != 0, each, Float32(0)) for i, each in enumerate(values)], BFloat16
    )


@cute.jit
def _store(block: Block, item: Item, half: Int32, dB: Any, dC: Any) -> None:
    if block.arrays.dB.kind == FOUR_BYTES:
        _store_rows(block, item, half, block.arrays.dB, dB)
        _store_rows(block, item, half, block.arrays.dC, dC)
    else:
        _store_rows(block, item, half, block.arrays.dB, fragments.rounded(dB.load(), BFloat16))
        _store_rows(block, item, half, block.arrays.dC, fragments.rounded(dC.load(), BFloat16))


def _store_rows(block: Block, item: Item, half: Int32, array: Array, fragment: Any) -> None:
    words, size = words_of(fragment), fragment.element_type.width // 16  # of a pair
    for row in range(2):
        token = item.token + half * T + fragments.first_row() + 8 * row
        address = address_of(array, item.batch, token, item.run) + 2 * (lane() & 3) * itemsize(array)
        width = select(token < block.sizes.length, block.sizes.dstate, Int32(0))
        for eighth in range(block.config.dstate_tile // 8):
            ptx.store_if(8 * eighth < width, address + 16 * size * eighth, *words[(2 * eighth + row) * size :][:size])
