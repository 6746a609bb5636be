"""The warp that turns a head's sums into the gradient of dt, and the chunk's part in those of A, dt_bias and D.

These are the formulas of `step_gradients`, with four tokens to a thread:

    LATER[t]   = share[t] read[t] - d[t] out_of[t]
    EARLIER[s] = weight[s] written[s]
    DIRECT[r]  = 2^(g[last] - g[r]) written[r] + out_of[r] + (C[r] . B[r]) SKIPPED[r],    SKIPPED[r] = x[r] . dy[r]
    da[r]      = CARRIED  +  sum over t >= r, in r's sequence, of LATER[t] + INTO[t]  +  sum over s < r of EARLIER[s]
    dd[r]      = A da[r] + DIRECT[r]
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute import arch

from mambatile.runtime.cute import barriers, ptx
from mambatile.runtime.cute.activations import clamped, sigmoid, softplus
from mambatile.runtime.cute.fragments import lane, summed
from mambatile.runtime.cute.memory import address_of, as_float, load_bits, load_float, store_float
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.backward.cute import block as blocks
from mambatile.ssd.backward.cute.block import INTO_OFFSET, LINE_BYTES, SUM_BYTES, WARPS, Block
from mambatile.ssd.backward.cute.call import Item, L, count_items
from mambatile.ssd.backward.step_gradients import OF_A, OF_BIAS, OF_D

OWN = range(4)
DISTANCES = (1, 2, 4, 8, 16)


class _Sums(NamedTuple):
    da: list[Float32]
    direct: list[Float32]
    skipped: Float32


@cute.jit
def find_steps(block: Block, low: Float32, high: Float32) -> None:
    turn = Int32(0)
    for number in cutlass.range(blocks.first_item(), count_items(block.sizes), block.sizes.blocks, unroll=1):
        item = blocks.item_of(block, number)
        joins = _joins(block, item)
        for head in cutlass.range(item.first, item.stop, unroll=1):
            sums = _Sums([Float32(0)] * 4, [Float32(0)] * 4, Float32(0))
            for _ in cutlass.range(blocks.first_tile(block, Int32(1)), unroll=1):
                sums = _add_turn(block, turn, joins, sums)
                turn += 1
            _finish(block, item, head, sums, low, high)


def _joins(block: Block, item: Item) -> Int32:
    """Return a bit for each of the thread's tokens: the next one of the chunk is in its sequence."""
    start, tokens = address_of(block.arrays.marks, item.row), [4 * lane() + i for i in range(5)]
    marks = [load_bits(block.arrays.marks, start + 4 * cutlass.min(token, L - 1)) for token in tokens]
    return sum(Int32((marks[i] == marks[i + 1]) & (tokens[i + 1] < L)) << i for i in OWN)


def _tokens(item: Item) -> list[Int32]:
    first = ptx.pinned(item.token + 4 * lane())
    return [first + i for i in OWN]


def _load_dt(block: Block, item: Item, head: Int32) -> list[Int32]:
    tokens = (cutlass.min(token, block.sizes.length - 1) for token in _tokens(item))
    return [load_bits(block.arrays.dt, address_of(block.arrays.dt, item.batch, token, head)) for token in tokens]


def _add_turn(block: Block, turn: Int32, joins: Int32, so_far: _Sums) -> _Sums:
    def at(offset: Any) -> list[Float32]:
        found: list[Float32] = ptx.load_shared(block.sums + offset + 16 * lane(), Float32, 4)
        return found

    barriers.wait(block, blocks.DONE, turn)
    later = _with_into(block, at(blocks.LATER * SUM_BYTES))
    direct = [one + other for one, other in zip(so_far.direct, at(blocks.DIRECT * SUM_BYTES), strict=True)]
    skipped = so_far.skipped + sum(at(blocks.SKIPPED * SUM_BYTES))
    carried, earlier = sum(at(blocks.carried(block, turn) - block.sums)), at(blocks.EARLIER * SUM_BYTES)
    barriers.arrive(block, blocks.SUMS_READ, turn)
    before, after = _sums_before(earlier, summed(carried, 32)), _sums_from(later, joins)
    return _Sums([so_far.da[i] + (before[i] + after[i]) for i in OWN], direct, skipped)


@cute.jit
def _with_into(block: Block, sums: list[Float32]) -> list[Float32]:
    """The later half's warps have no pairs that end in the earlier one."""
    for warp in cutlass.range((1 + (lane() >> 4)) * (WARPS // 2), unroll=1):
        into = ptx.load_shared(block.sums + INTO_OFFSET + warp * LINE_BYTES + 16 * lane(), Float32, 4)
        sums = [sums[0] + into[0], sums[1] + into[1], sums[2] + into[2], sums[3] + into[3]]
    arch.sync_warp()
    return sums


def _sums_before(terms: list[Float32], start: Float32) -> list[Float32]:
    def from_below(value: Float32, distance: int) -> Float32:
        return select(lane() >= distance, arch.shuffle_sync_up(value, distance, mask_and_clamp=0), Float32(0))

    total = sum(terms)
    for distance in DISTANCES:
        total += from_below(total, distance)
    found = [start + from_below(total, 1)]
    for term in terms[:-1]:
        found.append(found[-1] + term)
    return found


def _sums_from(terms: list[Float32], joins: Int32) -> list[Float32]:
    """Return for each token the sum from it to its sequence's end."""

    def within(total: Float32) -> list[Float32]:
        found: list[Float32] = []
        for i in reversed(OWN):
            total = terms[i] + select(ptx.bit_of(joins, i) != 0, total, Float32(0))
            found.insert(0, total)
        return found

    total, goes_on = within(Float32(0))[0], Int32(joins == 15)
    for distance in DISTANCES:
        total += select(goes_on != 0, arch.shuffle_sync_down(total, distance), Float32(0))
        goes_on &= arch.shuffle_sync_down(goes_on, distance)
    return within(arch.shuffle_sync_down(total, 1))


def _finish(block: Block, item: Item, head: Int32, sums: _Sums, low: Float32, high: Float32) -> None:
    arrays, bits, of_A, of_bias = block.arrays, _load_dt(block, item, head), Float32(0), Float32(0)
    rate, bias, has_softplus = load_float(arrays.A, head), load_float(arrays.dt_bias, head), block.sizes.softplus != 0
    for i, token in enumerate(_tokens(item)):
        step = as_float(arrays.dt, bits[i]) + bias
        dd, is_real = rate * sums.da[i] + sums.direct[i], token < block.sizes.length
        dd, step = select(has_softplus, dd * sigmoid(step), dd), select(has_softplus, softplus(step), step)
        dd = select((step < low) | (step > high) | ~is_real, Float32(0), dd)
        store_float(is_real, arrays.ddt, dd, item.batch, token, head)
        of_A, of_bias = ptx.fma_if(is_real, sums.da[i], clamped(step, low, high), of_A), of_bias + dd
    for index, part in ((OF_A, of_A), (OF_BIAS, of_bias), (OF_D, sums.skipped)):
        ptx.store_if(lane() == 0, address_of(arrays.parts, item.row, index, head), summed(part, 32))
