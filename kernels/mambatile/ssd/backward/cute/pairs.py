"""What passes through the pairs of tokens s < t of a chunk. With e[s, t] = 2^(g[t] - g[s]):

    dx[s]         += sum over t of e d[s] scores[s, t] dy[t]
    dscores[s, t] += e d[s] (x[s] . dy[t])
    out_of[s]      = sum over t of e      scores[s, t] (x[s] . dy[t])
    into[t]        = sum over s of e d[s] scores[s, t] (x[s] . dy[t])

What belongs to no pair of one sequence is selected away, and never multiplied by zero.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from mambatile.runtime.cute import fragments, ptx
from mambatile.runtime.cute.fragments import BLOCK, column, folded, lane
from mambatile.runtime.cute.ptx import exp2, select
from mambatile.ssd.backward.cute import block as blocks
from mambatile.ssd.backward.cute import groups, stash
from mambatile.ssd.backward.cute.block import INTO_OFFSET, LINE_BYTES, Block, slot_of
from mambatile.ssd.backward.cute.call import T
from mambatile.ssd.backward.cute.groups import Pairs
from mambatile.ssd.steps import LOG_DECAY

QUARTER = T // 2  # tokens t that are taken at once. More do not fit the registers beside the widest dB and dC.
BLOCKS = QUARTER // BLOCK


@cute.jit
def through_pairs(block: Block, turn: Int32, half: Int32, pairs: Pairs, g: Any, d: Any, dx: Any) -> list[Float32]:
    """Add to dx, and return the thread's part of out_of."""
    out_of = [Float32(0), Float32(0)]
    for quarter in cutlass.range(2 * half, 4, unroll=1):
        counted = select(quarter < 2, *pairs) >> (quarter & 1) * (QUARTER // 2)
        out_of = _quarter(block, turn, half, quarter, counted, g, d, dx, out_of)
    warpgroup.wait_group(0)
    return out_of


def _quarter(
    block: Block, turn: Int32, half: Int32, quarter: Int32, pairs: Int32, g: Any, d: Any, dx: Any, so_far: list[Float32]
) -> list[Float32]:
    warp, slot, out_of, into = blocks.warp_of(half), 2 * slot_of(turn, 0) + quarter, [*so_far], []
    dots = groups.dots(block.xs, slot_of(turn, half), block.dy_quarters, slot)
    records = [stash.record(block, warp, quarter * BLOCKS + j) for j in range(BLOCKS)]
    logs = blocks.line(block, turn, LOG_DECAY) + 4 * QUARTER * quarter + 8 * (lane() & 3)

    def later(j: int) -> list[Float32]:
        return [value for part in range(2) for value in ptx.load_shared(logs + 4 * BLOCK * j + 32 * part, Float32, 2)]

    coming = later(0)
    warpgroup.wait_group(0)
    for j, record in enumerate(records):
        now, dscores, sums, weights = coming, stash.load_dscores(record), [Float32(0)] * 4, []
        scores = stash.load_scores(record, dscores)
        for i, score in enumerate(scores):
            row, dot, counts = fragments.half(i), dots[8 * j + i], ptx.bit_of(pairs, 8 * j + i)
            decay = exp2(now[column(i)] - g[row])
            weight, pair = decay * d[row], dot * score
            out_of[row] = ptx.fma_if(counts, pair, decay, out_of[row])
            sums[column(i)] = ptx.fma_if(counts, pair, weight, sums[column(i)])
            dscores[i] += dot * weight
            weights.append(select(counts != 0, score * weight, Float32(0)))
        mix = fragments.fragment_of(weights, BFloat16)
        coming = later(j + 1) if j + 1 < BLOCKS else now  # ahead of the stores, which no load may pass
        stash.store_dscores(record, dscores, scores)
        groups.product(dx, mix, None, block.dy_quarters, slot, first=j)
        into.append(folded(sums[:2], sums[2:], 4))
    token = QUARTER * quarter + 2 * (lane() & 15) + (lane() >> 4)
    even, odd = folded(into[0], into[1], 8)
    (total,) = folded([even], [odd], 16)
    ptx.store_shared(block.sums + INTO_OFFSET + warp * LINE_BYTES + 4 * token, total)
    return out_of
