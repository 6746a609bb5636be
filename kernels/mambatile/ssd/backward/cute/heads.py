"""A warpgroup that computes. It takes one half of a chunk's tokens through a run of heads, with dB and dC in registers.

With S the state at the chunk's start and G the gradient of the one at its end, each head gives

    dC[t] += share[t]  * (dy[t] S)          read[t]    = (dy[t] S) . C[t]
    dB[s] += weight[s] * (x[s] G)           written[s] = (G B[s]) . x[s]
    dx[s]  = weight[s] * (G B[s])  +  (D + d[s] C[s] . B[s]) dy[s]

and then what `pairs` adds.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.cute import arch
from cutlass.cute.nvgpu import warpgroup

from mambatile.runtime.cute import barriers, fragments, ptx
from mambatile.runtime.cute.fragments import BLOCK, folded, lane, load_block, thread
from mambatile.runtime.cute.memory import address_of, as_float, load_bits
from mambatile.runtime.cute.ptx import select
from mambatile.ssd.backward.cute import block as blocks
from mambatile.ssd.backward.cute import groups
from mambatile.ssd.backward.cute.block import SUM_BYTES, Block, first_tile, slot_of, start_of
from mambatile.ssd.backward.cute.call import L, P, T, count_items
from mambatile.ssd.backward.cute.groups import Pairs
from mambatile.ssd.backward.cute.pairs import through_pairs
from mambatile.ssd.steps import LOG_DECAY, SHARE, STEP, WEIGHT

S, G = range(2)
ROWS = range(2)  # of a thread


@cute.jit
def find_gradients(block: Block, half: Int32) -> None:
    count, turn = Int32(0), Int32(0)
    for number in cutlass.range(blocks.first_item(), count_items(block.sizes), block.sizes.blocks, unroll=1):
        item = blocks.item_of(block, number)
        pairs, dB, dC = groups.begin(block, item, count, half), _zeros(block), _zeros(block)
        for tile in cutlass.range(first_tile(block, item.first), first_tile(block, item.stop), unroll=1):
            _turn(block, turn, half, blocks.head_and_channel(block, tile)[0], pairs, dB, dC)
            turn += 1
        groups.end(block, item, count, half, pairs, dB, dC)
        count += 1


def _zeros(block: Block) -> Any:
    return fragments.fragment_of([0.0] * (block.config.dstate_tile // 2))


def _turn(block: Block, turn: Int32, half: Int32, head: Int32, pairs: Pairs, dB: Any, dC: Any) -> None:
    slot, place = slot_of(turn, half), 4 * (half * T + fragments.first_row())
    skip = load_bits(block.arrays.D, address_of(block.arrays.D, head))

    def of_rows(index: int) -> list[Float32]:
        return [ptx.load_shared(blocks.line(block, turn, index) + place + 32 * row, Float32) for row in ROWS]

    barriers.wait(block, blocks.LOADED, turn)
    barriers.wait(block, blocks.STATES_LOADED, turn)
    _store_carried(block, turn, half)
    zeros, panels = [Float32(0)] * 2, range(block.config.dstate_tile // P)
    share, later = of_rows(SHARE), Float32(0)
    for panel in panels:
        read = _read(block, half, panel, _add_product(block, block.dys, slot, S, panel, share, dC))
        later += _row_sums([_counted(share[row], read[row]) for row in ROWS], zeros)  # now, which frees the product
    for panel in panels:
        _add_product(block, block.xs, slot, G, panel, of_rows(WEIGHT), dB)
    dx, g, d = groups.dots(block.bs, half, block.states, G), of_rows(LOG_DECAY), of_rows(STEP)
    # A token that `finite` has cleared has a g of NaN, and must not pass for one of zeros.
    lost = [each - each for each in g]
    scores, are_last = zip(*(groups.of_row(block, half, row) for row in ROWS), strict=True)
    direct = [as_float(block.arrays.D, skip) + d[row] * scores[row] + lost[row] for row in ROWS]
    weight = of_rows(WEIGHT)
    last = ptx.load_shared(blocks.line(block, turn, LOG_DECAY) + 4 * (L - 1), Float32)
    left = [select(are_last[row], ptx.exp2(last - g[row]), Float32(0)) for row in ROWS]
    warpgroup.wait_group(0)
    barriers.arrive(block, blocks.STATES_READ, turn)
    for row in ROWS:
        _clear_row(dx, row, left[row] == 0)
    written, own = _begin_dx(block, slot, dx, weight, direct, lost)

    barriers.wait(block, blocks.SUMS_READ, turn - 1)
    earlier = [_counted(weight[row], written[row]) for row in ROWS]
    ptx.store_shared(_place_of_sums(block, half, blocks.EARLIER), _row_sums(earlier, own))
    direct = [_counted(left[row], written[row]) + own[row] * scores[row] for row in ROWS]
    ptx.store_shared(_place_of_sums(block, half, blocks.LATER), later + _row_sums(zeros, direct))

    g, d = of_rows(LOG_DECAY), of_rows(STEP)
    out_of = through_pairs(block, turn, half, pairs, g, d, dx)
    result = fragments.rounded(dx.load(), BFloat16)
    for j in range(P // BLOCK):
        fragments.store_block(start_of(block.xs, slot), j, fragments.part_of(result, 8 * j, 8))
    rest, sums = _row_sums([-d[row] * out_of[row] for row in ROWS], out_of), _place_of_sums(block, half, blocks.LATER)
    ptx.store_shared(sums, ptx.load_shared(sums, Float32) + rest)
    arch.fence_view_async_shared()
    barriers.arrive(block, blocks.DONE, turn)


def _counted(factor: Float32, value: Float32) -> Float32:
    """A factor of zero selects its term away, which may be another sequence's."""
    return select(factor == 0, Float32(0), factor * value)


@cute.jit
def _store_carried(block: Block, turn: Int32, half: Int32) -> None:
    """Each thread has a part of share[last] * (S . G). The later half finds it all, since it has fewer pairs."""
    if half == 1:
        share = ptx.load_shared(blocks.line(block, turn, SHARE) + 4 * (L - 1), Float32)
        ptx.store_shared(blocks.carried(block, turn) + 4 * thread(), _counted(share, _dot_states(block)))


def _dot_states(block: Block) -> Float32:
    sums = [Float32(0)] * 4
    for offset in range(0, 2 * P * block.config.dstate_tile, 128 * 16):
        starts = (start_of(block.states, each) + 16 * thread() + offset for each in (S, G))
        one, other = (fragments.unpacked(ptx.load_shared(start, Int32, 4)) for start in starts)
        for i in range(8):
            sums[i % 4] += one[i] * other[i]
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


def _add_product(block: Block, buffers: Any, slot: Int32, state: int, panel: int, factors: Any, total: Any) -> Any:
    """Add a tile times a panel of a state to `total`, with a factor for each row, and return that product."""
    found = cute.make_rmem_tensor(P // 2, Float32)
    groups.product(found, buffers, slot, block.panels, state * block.config.dstate_tile // P + panel, adds=False)
    warpgroup.wait_group(0)
    for row in ROWS:
        _add_row(fragments.part_of(total, panel * P // 2, P // 2), found, row, factors[row])
    return found


@cute.jit
def _add_row(total: Any, found: Any, row: int, factor: Float32) -> None:
    """Without a branch, ptxas would put these sums off until the next product needs their registers too."""
    if ~(factor == 0):
        for i in cutlass.range_constexpr(cute.size(total)):
            if cutlass.const_expr(fragments.half(i) == row):
                total[i] += found[i] * factor


@cute.jit
def _clear_row(fragment: Any, row: int, is_cleared: Any) -> None:
    if is_cleared:
        for i in cutlass.range_constexpr(cute.size(fragment)):
            if cutlass.const_expr(fragments.half(i) == row):
                fragment[i] = Float32(0)


def _read(block: Block, half: Int32, panel: int, product: Any) -> list[Float32]:
    sums = [Float32(0)] * 4
    for j in range(P // BLOCK):
        for i, value in enumerate(load_block(start_of(block.cs, half), panel * P // BLOCK + j)):
            sums[i % 4] += product[8 * j + i] * value
    return [sums[0] + sums[1], sums[2] + sums[3]]


def _begin_dx(
    block: Block, slot: Int32, dx: Any, weight: list[Float32], direct: list[Float32], lost: list[Float32]
) -> tuple[list[Float32], list[Float32]]:
    """Turn G B into dx without its pairs. Return the thread's parts of `written` and of x . dy."""
    written, own = [Float32(0)] * 2, [*lost]
    for j in range(P // BLOCK):
        x, dy = (load_block(start_of(each, slot), j) for each in (block.xs, block.dys))
        for i in range(8):
            row, value = fragments.half(i), dx[8 * j + i]
            written[row] += value * x[i]
            own[row] += x[i] * dy[i]
            dx[8 * j + i] = value * weight[row] + dy[i] * direct[row]
    return written, own


def _row_sums(parts: list[Float32], others: list[Float32]) -> Float32:
    """Add up the four threads of two rows. Each of them gets one of the four sums."""
    upper, lower = folded(parts, others, 2)
    return folded([upper], [lower], 1)[0]


def _place_of_sums(block: Block, half: Int32, index: int) -> Int32:
    """Return that of the thread's one of `_row_sums`, in this line or the next."""
    token = half * T + fragments.first_row() + 8 * (lane() & 1)
    return block.sums + (index + ((lane() >> 1) & 1)) * SUM_BYTES + 4 * token
